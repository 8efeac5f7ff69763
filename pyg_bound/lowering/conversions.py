"""Helpers that the rules share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypeVar

from torch import Tensor

from pyg_bound.lowering.builder import Builder
from pyg_bound.lowering.counts import Count
from pyg_bound.lowering.symbols import (
    Categories,
    Constant,
    DegreeScaled,
    EdgeScalar,
    Fill,
    Messages,
    NodeScalar,
    Unsupported,
    Value,
)
from pyg_bound.program.ops import Input
from pyg_bound.program.wiring import Degree, Edges, Wiring

S = TypeVar("S")


@dataclass(frozen=True)
class Call:
    """One recorded call: the program so far, and the real first argument and result."""

    builder: Builder
    first: Any
    result: Any

    def is_last_dim(self, dim: Any, rank: int) -> bool:
        return rank > 1 and dim in (-1, rank - 1)


def expect(symbol: Any, kind: type[S]) -> S:
    if not isinstance(symbol, kind):
        raise Unsupported("")
    return symbol


def as_number(symbol: Any) -> float | None:
    if isinstance(symbol, Count):
        raise Unsupported("computes with the number of nodes, edges or graphs")
    if isinstance(symbol, Fill):
        return symbol.number
    if isinstance(symbol, Constant) and not symbol.trained and symbol.key.startswith("constant"):
        return float(symbol.value) if symbol.value.numel() == 1 else None
    return float(symbol) if isinstance(symbol, Real) else None


def number(symbol: Any) -> float:
    return expect(as_number(symbol), float)


def as_factor(symbol: Any) -> Constant | float | None:
    """The symbol as something that no graph influences."""
    plain = as_number(symbol)
    return symbol if plain is None and isinstance(symbol, Constant) else plain


def filled(fill: float, tensor: Tensor) -> Fill:
    return Fill(fill if tensor.is_floating_point() else float(tensor.new_tensor(fill)), tuple(tensor.shape))


def ones(builder: Builder) -> Value:
    return builder.source(Input((), "ones"), 1, "node")


def wiring_for(kind: Any, weight: EdgeScalar, source_side: int) -> Wiring:
    edges = replace(weight.edges, reverse=source_side == 1)
    return Wiring(kind, edges, weight.ends[source_side], weight.ends[1 - source_side])


def as_value(builder: Builder, symbol: Any) -> Value:
    """The symbol as a value of the program, emitting whatever it had put off."""
    match symbol:
        case Value():
            return symbol
        case Messages(endpoint, terms):
            gathered = [(builder.aggregate(v, wiring_for("gather", w, endpoint.side)), w.scale) for v, w in terms]
            return builder.add([builder.scale(value, scale) for value, scale in gathered])
        case Categories(columns):
            width = builder.graphs.features.size(1)
            x = builder.source(Input((), "x"), width, "node")
            return x if columns == tuple(range(width)) else builder.columns(x, list(columns))
        case Fill(fill, (rows, *rest)) if rows == builder.rows("node") and len(rest) <= 1:
            column = ones(builder)
            return builder.scale(builder.concat([column] * rest[0]) if rest and rest[0] > 1 else column, fill)
        case NodeScalar((Degree(edges, power=1.0, shift=shift, at_zero=0.0),), scale):
            degree = builder.aggregate(ones(builder), Wiring("neighbours", edges))
            return builder.scale(builder.shift(degree, shift), scale)
        case EdgeScalar():
            return builder.scale(builder.aggregate(ones(builder), wiring_for("gather", symbol, 0)), symbol.scale)
    raise Unsupported("")


def as_edge_scalar(builder: Builder, symbol: Any, listing: Edges) -> EdgeScalar | None:
    """The symbol as one weight per edge of ``listing``, if it is that."""
    if isinstance(symbol, Fill) and symbol.shape[:1] == (builder.rows(listing),):
        return EdgeScalar(listing, scale=symbol.number) if all(size == 1 for size in symbol.shape[1:]) else None
    if isinstance(symbol, Value) and builder.width(symbol) == 1:
        op = builder.op(symbol)
        symbol = EdgeScalar(Edges(weight=op.name)) if isinstance(op, Input) and op.kind == "edge" else None
    return symbol if isinstance(symbol, EdgeScalar) and symbol.edges.listing == listing else None


def rowwise(builder: Builder, symbol: Any, step: Callable[[Value], Value], linear: bool = False) -> Any:
    """Applies a step to each row. On messages it runs once per node, not per edge, where that is the same."""
    if isinstance(symbol, Messages) and (linear or symbol.plain):
        return replace(symbol, terms=tuple((step(value), weight) for value, weight in symbol.terms))
    if isinstance(symbol, DegreeScaled) and linear:
        return replace(symbol, value=step(symbol.value))
    return step(as_value(builder, symbol))


def shifted(builder: Builder, symbol: Any, offset: Constant | float | None) -> Any:
    if offset is None:
        return symbol
    if isinstance(symbol, Messages) and not symbol.plain:
        constant = builder.shift(builder.scale(symbol.terms[0][0], 0), offset)
        return replace(symbol, terms=(*symbol.terms, (constant, EdgeScalar(symbol.endpoint.listing))))
    return rowwise(builder, symbol, lambda value: builder.shift(value, offset))


def single_degree(symbol: Any) -> Degree:
    scalar = expect(symbol, NodeScalar)
    if len(scalar.degrees) != 1 or scalar.scale != 1:
        raise Unsupported("")
    return scalar.degrees[0]
