"""From PyG's ``Explanation`` to one score for each item, and back."""

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.explain import Explanation

from pyg_bound.explain.ranking.arguments import MASKS, require_counts, require_items
from pyg_bound.explain.ranking.items import edge_items, edge_layout, per_edge
from pyg_bound.explain.ranking.top import TopK
from pyg_bound.intake import read_graphs
from pyg_bound.lowering import Replica
from pyg_bound.lowering.calling import parameters_of
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.segments import segment_sum
from pyg_bound.threat import Threat


def items_named(data: Data, over: str | None) -> str:
    """``over``, by default the nodes of an explanation that has only a node mask, and otherwise the edges."""
    if over is None:
        return "nodes" if isinstance(data, Explanation) and "node_mask" in data and "edge_mask" not in data else "edges"
    require_items(over)
    return over


def mask_scores(graphs: Graphs, over: str) -> tuple[Tensor, Graphs]:
    """The size of the mask on each item, summed over an edge's directions or a node's channels, and their layout."""
    mask = (graphs.edge_attrs if over == "edges" else graphs.node_attrs).get(MASKS[over])
    if mask is None or not bool(mask.isfinite().all()):
        raise ValueError(f"ranking the {over} of an Explanation needs a finite {MASKS[over]} with a row for each")
    scores = (mask.flatten(1) if mask.dim() > 1 else mask[:, None]).double().abs().sum(1)
    if over == "nodes":
        return scores, graphs
    ends, item = edge_items(graphs.edge_index, graphs.num_nodes)
    return segment_sum(scores, item, len(ends) + 1)[:-1], edge_layout(graphs, ends, scores.dtype)


def to_explanation(
    data: Data, replica: Replica, graphs: Graphs, over: str, scores: Tensor, point: Tensor | None = None
) -> Explanation:
    """The graph of ``data``, moved to ``point`` if given, with the scores as its mask and its edges in their order."""
    device = next((value.device for _, value in data.items() if isinstance(value, Tensor)), graphs.device)
    edge_index = graphs.edge_index if data.edge_index is None else data.edge_index.view(2, -1)
    own = {"edge_index": edge_index, "batch": graphs.batch, "target": graphs.y}
    if over == "edges":
        item = edge_items(edge_index.to(graphs.device), graphs.num_nodes)[1]
        own["edge_mask"] = per_edge(scores, item, 0.0)
        if point is not None:
            own["edge_scale"] = per_edge(point[:, 0], item, 1.0)
    else:
        own["node_mask"] = scores[:, None]
        if point is not None:
            own["x"] = point.to(data.x.dtype).view(data.x.shape)
    given = {key: value for key, value in data.items() if key not in (*MASKS.values(), "prediction")}
    result = Explanation(
        **{**given, "num_nodes": graphs.num_nodes, **{key: value.to(device) for key, value in own.items()}}
    )
    # PyG's metrics, such as fidelity, pass the model these besides x and edge_index.
    result._model_args = [each.name for each in parameters_of(replica.module)[2:] if each.name in result]
    return result


def precision_at_k(before: Explanation, after: Explanation, k: int, over: str | None = None) -> Tensor:
    """The share of each graph's top ``k`` in ``before`` that ``after`` keeps on top, for masks from any explainer.

    A tie in ``after`` counts as lost. A graph with at most ``k`` items gets NaN.
    """
    require_counts(1, k=k)
    if not (isinstance(before, Data) and isinstance(after, Data)):
        raise TypeError("precision_at_k takes two Explanation objects, which hold the graph as well as its mask")
    over, first = items_named(before, over), read_graphs(before, Threat())
    second = read_graphs(after, Threat(), first.device)
    if not torch.equal(first.ptr, second.ptr) or (over == "edges" and not first.edge_keys.equal(second.edge_keys)):
        raise ValueError(f"the two explanations are not of the same {over}")
    top = TopK.of(*mask_scores(first, over), k)
    return (top.standing(mask_scores(second, over)[0])[0].double() / k).where(top.ranked, torch.nan)
