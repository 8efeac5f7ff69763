"""The shape that each symbol implies. A rule's reading stands only if the real tensor has that shape."""

from torch import Tensor

from pyg_bound.lowering import symbols as s
from pyg_bound.lowering.builder import Builder
from pyg_bound.program.wiring import Edges, Level


def _layout(builder: Builder, symbol: s.Symbol) -> tuple[Level, int] | None:
    """What the rows stand for, and the number of columns."""
    match symbol:
        case s.Value():
            return builder.level(symbol), builder.width(symbol)
        case s.Head(value) | s.DegreeScaled(value):
            return _layout(builder, value)
        case s.Messages(endpoint, terms):
            return endpoint.listing, builder.width(terms[0][0])
        case s.Categories(columns):
            return "node", len(columns)
        case s.NodeScalar() | s.IsolatedMask() | s.Membership():
            return "node", 1
        case s.EdgeScalar(edges) | s.Endpoint(edges) | s.EdgeList(edges):
            return edges.listing, 1
        case s.GraphSizes():
            return "graph", 1
    return None


def fits(builder: Builder, symbol: s.Symbol, tensor: Tensor) -> bool:
    layout = _layout(builder, symbol)
    if layout is None:
        return True
    rows, width = builder.rows(layout[0]), layout[1]
    if isinstance(symbol, s.EdgeList):
        return tensor.shape == (2, rows)
    if isinstance(symbol, s.Endpoint | s.Membership):
        return tensor.shape[:1] == (rows,)
    return tensor.shape[:1] == (rows,) and tensor.numel() == rows * width and width in (1, tensor.size(-1))


def varying_dims(symbol: s.Symbol, tensor: Tensor) -> tuple[int, ...]:
    """The dimensions whose size depends on the batch."""
    if isinstance(symbol, s.Constant) or tensor.dim() == 0:
        return ()
    if isinstance(symbol, s.Unknown):
        return tuple(range(tensor.dim()))
    return (1,) if isinstance(symbol, s.EdgeList) or (isinstance(symbol, s.Stack) and symbol.dim == 0) else (0,)


def level_of(builder: Builder, symbol: s.Symbol, tensor: Tensor) -> Level | None:
    if isinstance(symbol, s.Fill) and tensor.dim():
        levels: tuple[Level, ...] = ("node", "graph", Edges())
        return next((level for level in levels if builder.rows(level) == len(tensor)), Edges())
    layout = _layout(builder, symbol.values[0] if isinstance(symbol, s.Stack) else symbol)
    return None if layout is None else layout[0]
