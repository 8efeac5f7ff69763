"""Rules for indexing, gathering and scattering."""

from dataclasses import replace
from typing import Any

import torch_geometric.utils as utils
from torch_geometric.nn import Aggregation, MedianAggregation, QuantileAggregation

from pyg_bound.lowering import primitives
from pyg_bound.lowering.builder import Builder
from pyg_bound.lowering.conversions import Call, as_edge_scalar, as_value, expect, number, wiring_for
from pyg_bound.lowering.counts import Count
from pyg_bound.lowering.registry import function_rule, utility_rule
from pyg_bound.lowering.symbols import (
    Categories,
    Constant,
    DegreeScaled,
    EdgeList,
    EdgeScalar,
    Endpoint,
    Fill,
    GraphCount,
    GraphSizes,
    Membership,
    Messages,
    NodeScalar,
    Unsupported,
    Value,
)
from pyg_bound.program.wiring import Degree, Wiring


def _takes_all(index: Any) -> bool:
    if not isinstance(index, slice):
        return index is None or index is Ellipsis
    return index.start is None and index.step is None and (index.stop is None or isinstance(index.stop, Count))


@function_rule("getitem")
def _getitem(call: Call, input: Any, index: Any) -> Any:
    first, *rest = index if isinstance(index, tuple) else (index,)
    if all(map(_takes_all, rest)):
        if _takes_all(first):
            return replace(input, shape=tuple(call.result.shape)) if isinstance(input, Fill) else input
        if isinstance(first, Endpoint):
            return _gather(call.builder, input, first)
        if isinstance(input, EdgeList) and type(first) is int:
            return Endpoint(input.listing, first % 2)
        if isinstance(input, Membership) and type(first) is int and first == -1:
            return GraphCount()
    elif first is not None and _takes_all(first) and len(rest) == 1 and call.first.dim() == 2:
        columns = rest[0].value.cpu() if isinstance(rest[0], Constant) and not rest[0].trained else rest[0]
        if isinstance(input, Categories) and isinstance(columns, int | slice):
            chosen = input.columns[columns]
            return Categories(chosen if isinstance(chosen, tuple) else (chosen,))
        return call.builder.columns(as_value(call.builder, input), columns)
    raise Unsupported("picks out or reorders rows")


@function_rule("unbind")
def _unbind(call: Call, input: Any, dim: int = 0) -> tuple[Endpoint, ...]:
    if dim != 0:
        raise Unsupported("")
    return tuple(Endpoint(expect(input, EdgeList).listing, side) for side in (0, 1))


@function_rule("index_select")
def _index_select(call: Call, input: Any, dim: int, index: Any) -> Any:
    if dim % call.first.dim():
        raise Unsupported("")
    return _gather(call.builder, input, expect(index, Endpoint))


def _gather(builder: Builder, symbol: Any, endpoint: Endpoint) -> Any:
    def at_endpoint(factor: NodeScalar) -> EdgeScalar:
        ends = ((), factor.degrees) if endpoint.side else (factor.degrees, ())
        return EdgeScalar(endpoint.listing, ends, factor.scale)

    if isinstance(symbol, NodeScalar):
        return at_endpoint(symbol)
    if isinstance(symbol, DegreeScaled):
        return Messages(endpoint, ((symbol.value, at_endpoint(symbol.factor)),))
    return Messages(endpoint, ((as_value(builder, symbol), EdgeScalar(endpoint.listing)),))


def _aggregate(builder: Builder, rows: Any, index: Any, reduce: str) -> Any:
    summed = reduce in ("sum", "add")
    if isinstance(index, Membership):
        if summed and isinstance(rows, Fill) and rows.number == 1 and rows.shape[1:] in ((), (1,)):
            return GraphSizes()
        return builder.aggregate(as_value(builder, rows), Wiring("pool"), reduce)
    target = expect(index, Endpoint)
    edges = replace(target.listing, reverse=target.side == 0)
    weight = as_edge_scalar(builder, rows, target.listing)
    if summed and weight is not None and weight.ends == ((), ()):
        return NodeScalar((Degree(replace(weight.edges, reverse=edges.reverse)),), weight.scale)
    source = replace(target, side=1 - target.side)
    if isinstance(rows, Messages) and rows.endpoint == source and (summed or reduce == "mean" or rows.plain):
        parts = [(builder.aggregate(v, wiring_for("neighbours", w, source.side), reduce), w) for v, w in rows.terms]
        return builder.add([builder.scale(value, w.scale) for value, w in parts])
    return builder.aggregate(as_value(builder, rows), Wiring("scatter", edges), reduce)


@utility_rule(utils.scatter)
def _scatter(call: Call, src: Any, index: Any, dim: int, dim_size: Any, reduce: str) -> Any:
    if dim % call.first.dim():
        raise Unsupported("scatters along the channels")
    return _aggregate(call.builder, src, index, reduce)


@utility_rule(QuantileAggregation.forward)
def _median(call: Call, self: Aggregation, x: Any, index: Any, ptr: Any, dim_size: Any, dim: int) -> Any:
    if type(self) is not MedianAggregation or self.q.tolist() != [[0.5]] or self.fill_value != 0 or dim not in (0, -2):
        raise Unsupported("takes a quantile other than the plain median")
    return _aggregate(call.builder, x, index, "median")


@function_rule("index_add", "scatter_add")
def _index_add(call: Call, input: Any, dim: int, index: Any, source: Any = None, src: Any = None) -> Any:
    if expect(input, Fill).number != 0 or dim % call.first.dim():
        raise Unsupported("")
    return _aggregate(call.builder, source or src, index, "sum")


@function_rule("bincount")
def _bincount(call: Call, input: Any, *, minlength: Any = 0) -> Any:
    return _degree(call, input, minlength, None)


@utility_rule(utils.degree)
def _degree(call: Call, index: Any, num_nodes: Any, dtype: Any) -> Any:
    return _aggregate(call.builder, Fill(1.0, tuple(call.first.shape)), index, "sum")


@utility_rule(primitives.attend)
def _attend(
    call: Call, x: Any, source: Any, target: Any, att_source: Any, att_target: Any, negative_slope: float
) -> Value:
    builder = call.builder
    if expect(source, Endpoint) != replace(expect(target, Endpoint), side=1 - target.side):
        raise Unsupported("")
    values = as_value(builder, x)
    scores = [builder.linear(values, expect(vector, Constant), "heads") for vector in (att_source, att_target)]
    wiring = Wiring("neighbours", replace(source.listing, reverse=source.side == 1))
    return builder.attend(values, scores[0], scores[1], wiring, number(negative_slope))
