"""Rules for PyG's utilities that add or drop self-loops and normalise edges."""

from dataclasses import replace
from typing import Any

import torch_geometric.utils as utils
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from pyg_bound.lowering.builder import Builder
from pyg_bound.lowering.conversions import Call, as_edge_scalar, expect, number
from pyg_bound.lowering.registry import utility_rule
from pyg_bound.lowering.symbols import (
    EdgeList,
    EdgeScalar,
    Unsupported,
)
from pyg_bound.program.wiring import Degree, Edges


def _rewire(builder: Builder, edge_index: Any, weights: Any, drop: bool, fill: Any = None) -> tuple[EdgeList, Any]:
    """Drops the self-loops if asked, then appends one per node with the weight ``fill`` unless that is None."""
    old = expect(edge_index, EdgeList).listing
    new = Edges(old.keep_loops and not drop, old.added_loops * (not drop) + (fill is not None))
    if weights is None:
        return EdgeList(new), None
    weight = as_edge_scalar(builder, weights, old)
    if weight is None or weight != EdgeScalar(weight.edges):
        raise Unsupported("changes the self-loops of edges that carry attributes or computed weights")
    loop_weight = 1.0 if fill is None else number(fill)
    if weight.edges.weight is None and loop_weight == 1:
        return EdgeList(new), EdgeScalar(new)
    if weight.edges.weight is None or old.added_loops:
        raise Unsupported("adds self-loops to weighted edges twice, or with a weight of their own")
    inherit = drop and fill is not None and old.keep_loops
    return EdgeList(new), EdgeScalar(replace(new, weight=weight.edges.weight, loop_weight=loop_weight, inherit=inherit))


def _require_node_count(call: Call, num_nodes: Any) -> None:
    if not isinstance(num_nodes, int) or int(num_nodes) != call.builder.rows("node"):
        raise Unsupported("infers the number of nodes from the edges", "pass num_nodes=x.size(0)")


@utility_rule(utils.remove_self_loops)
def _remove_self_loops(call: Call, edge_index: Any, edge_attr: Any) -> Any:
    return _rewire(call.builder, edge_index, edge_attr, drop=True)


@utility_rule(utils.add_self_loops)
def _add_self_loops(
    call: Call, edge_index: Any, edge_attr: Any, fill_value: Any, num_nodes: Any, drop: bool = False
) -> Any:
    _require_node_count(call, num_nodes)
    return _rewire(call.builder, edge_index, edge_attr, drop, 1.0 if fill_value is None else fill_value)


@utility_rule(utils.add_remaining_self_loops)
def _add_remaining_self_loops(call: Call, **arguments: Any) -> Any:
    return _add_self_loops(call, **arguments, drop=True)


@utility_rule(gcn_norm)
def _gcn_norm(
    call: Call,
    edge_index: Any,
    edge_weight: Any,
    num_nodes: Any,
    improved: bool,
    add_self_loops: bool,
    flow: str,
    dtype: Any,
) -> tuple[EdgeList, EdgeScalar]:
    _require_node_count(call, num_nodes)
    fill = (2.0 if improved else 1.0) if add_self_loops else None
    edge_list, weight = _rewire(call.builder, edge_index, edge_weight, add_self_loops, fill)
    edges = edge_list.listing if weight is None else weight.edges
    root = (Degree(replace(edges, reverse=flow != "source_to_target"), power=-0.5),)
    return edge_list, EdgeScalar(edges, (root, root))
