"""From PyG's ``Data`` and ``Batch`` to our ``Graphs``, refusing malformed input by name."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_bound.errors import Fault, InvalidGraphError, UnsupportedModelError
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.segments import offsets, take
from pyg_bound.threat import Threat

_OWN_KEYS = {"x", "edge_index", "y", "batch", "ptr", "num_nodes"}
_RESULT_KEYS = {"clean_margin", "attacked_margin", "certified_margin", "adv_x", "adv_edge_index"}
#: Stands in ``Graphs.y`` for the labels of unlabelled graphs.
UNLABELLED = -1


def refuse_graphs(bad: Tensor, cause: str, owner: Tensor | None = None) -> None:
    """Raises for the first graph that has a ``bad`` row. ``owner`` maps rows to graphs."""
    if bool(bad.any()):
        row = int(bad.reshape(len(bad), -1).any(1).nonzero()[0])
        _refuse(cause, row if owner is None else int(owner[row]))


def _refuse(cause: str, graph: int = 0) -> NoReturn:
    raise InvalidGraphError(f"graph {graph} of this batch {cause}")


def _plain(value: Tensor, dtype: torch.dtype) -> Tensor:
    # A clone, since tensors made under inference mode cannot enter autograd.
    value = value.as_tensor() if hasattr(value, "as_tensor") else value
    value = value.detach() if value.layout == torch.strided else value.detach().to_dense()
    return value.to(dtype if value.is_floating_point() else value.dtype, copy=True)


def read_graphs(
    data: Any, threat: Threat, device: torch.device | None = None, dtype: torch.dtype = torch.float64
) -> Graphs:
    """A checked copy of a ``Data`` or ``Batch``."""
    if isinstance(data, HeteroData):
        advice = "convert them with to_homogeneous() and use a model for homogeneous graphs"
        raise UnsupportedModelError([Fault("model", "heterogeneous graphs are not supported", advice)])
    if not isinstance(data, Data):
        raise TypeError(f"expected a torch_geometric Data or Batch, not {type(data).__name__}")
    if "adj_t" in data and data.edge_index is None:
        _refuse("has adj_t but no edge_index; leave out the ToSparseTensor transform")
    tensors = {key: _plain(value, dtype).to(device) for key, value in data.items() if isinstance(value, Tensor)}
    device = device or next((value.device for value in tensors.values()), torch.device("cpu"))
    ptr = _read_ptr(data, tensors).to(device)
    refuse_graphs(ptr.diff() == 0, "has no nodes")
    batch = torch.repeat_interleave(ptr.diff())
    slices = getattr(data, "_slice_dict", {})
    edge_index, order = _read_edges(tensors.get("edge_index"), ptr, batch, slices.get("edge_index"))
    attrs = _sort_attributes(tensors, ptr, order, slices)
    carried = _OWN_KEYS | _RESULT_KEYS | {name for named in attrs.values() for name in named}
    x = tensors.get("x")
    graphs = Graphs(
        x=_read_features(x, batch, threat),
        edge_index=edge_index,
        ptr=ptr,
        edge_ptr=offsets(torch.bincount(take(batch, edge_index[0]), minlength=len(ptr) - 1)),
        y=_read_labels(data.y, ptr),
        node_attrs=attrs["node"],
        edge_attrs=attrs["edge"],
        graph_attrs=attrs["graph"],
        flat_x=x is not None and x.dim() == 1,
        withheld=tuple(sorted(set(data.keys()) - carried)),
        structure_cache={"batch": batch},
    )
    if threat.flips:
        _require_simple(graphs)
    return graphs


def _read_ptr(data: Data, tensors: Mapping[str, Tensor]) -> Tensor:
    if "ptr" in tensors:
        return tensors["ptr"]
    if "batch" in tensors and len(tensors["batch"]):
        if bool((tensors["batch"].diff() < 0).any()):
            raise InvalidGraphError("the batch vector is not sorted; build batches with Batch.from_data_list")
        return offsets(torch.bincount(tensors["batch"]))
    return torch.tensor([0, data.num_nodes or 0])


def _read_features(x: Tensor | None, batch: Tensor, threat: Threat) -> Tensor | None:
    if threat.eps and (x is None or not x.is_floating_point()):
        found = "no node features (x is None)" if x is None else f"integer features ({x.dtype})"
        _refuse(f"has {found}, which eps > 0 cannot move; use eps=0 or floating-point features")
    if x is None:
        return None
    if x.dim() not in (1, 2) or len(x) != len(batch):
        raise InvalidGraphError(f"x has shape {tuple(x.shape)}, not one row for each of {len(batch)} nodes")
    if not bool(x.sum().isfinite()):
        refuse_graphs(~x.isfinite(), "has NaN or infinite features in x", batch)
    return x.view(len(x), -1)


def _read_edges(edges: Tensor | None, ptr: Tensor, batch: Tensor, slices: Tensor | None) -> tuple[Tensor, Tensor]:
    """The edges grouped by graph, and the order that groups them."""
    if edges is None or not edges.numel():
        return ptr.new_zeros(2, 0), ptr.new_zeros(0)
    if edges.dim() != 2 or len(edges) != 2 or edges.is_floating_point():
        raise InvalidGraphError(
            f"edge_index must be integers of shape [2, edges], not {edges.dtype} {list(edges.shape)}"
        )
    edges = edges.long()
    owner = take(batch, edges[0].clamp(0, len(batch) - 1))
    outside = ((edges < take(ptr, owner)) | (edges >= take(ptr, owner + 1))).any(0)
    grouped = bool((owner.diff() >= 0).all())
    if slices is not None and int(slices[-1]) == len(owner) and (not grouped or bool(outside.any())):
        # Collation shifts a stray edge into another graph's nodes, where only its position betrays it.
        stated = torch.repeat_interleave(slices.to(ptr.device).diff())
        if bool(outside.any()) or not torch.equal(stated, owner.sort().values):
            outside, owner = outside | (stated != owner), stated
    refuse_graphs(outside, "has an edge_index entry out of range for its nodes", owner)
    if grouped:
        return edges, torch.arange(len(owner), device=owner.device)
    order = owner.argsort(stable=True)
    return edges[:, order], order


def _read_labels(labels: Any, ptr: Tensor) -> Tensor:
    count = len(ptr) - 1
    if labels is None:
        return ptr.new_full((count,), UNLABELLED)
    y = torch.as_tensor(labels).detach().to(ptr.device).reshape(-1)
    if len(y) != count:
        raise InvalidGraphError(
            f"y has {len(y)} labels for {count} graph(s); each graph needs one class index "
            "(node-level and multi-label tasks are not supported)"
        )
    if y.is_floating_point():
        refuse_graphs(~y.isfinite() | (y != y.round()), "has a label y that is missing (NaN) or not a class index")
    refuse_graphs(y < 0, "has a negative label y, which is out of range")
    return y.to(torch.long, copy=True)


def _sort_attributes(
    tensors: Mapping[str, Tensor], ptr: Tensor, edge_order: Tensor, slices: Mapping[str, Any]
) -> dict[str, dict[str, Tensor]]:
    """The other tensors, by what their rows stand for. Where counts coincide, slices and then names decide."""
    attrs: dict[str, dict[str, Tensor]] = {"node": {}, "edge": {}, "graph": {}}
    counts = {"node": int(ptr[-1]), "edge": len(edge_order), "graph": len(ptr) - 1}
    for key, value in tensors.items():
        if key in _OWN_KEYS or key in _RESULT_KEYS or "index" in key or key.endswith(("_batch", "_ptr")):
            continue
        value = value.view(1) if value.dim() == 0 else value
        levels = ["edge", "node", "graph"] if "edge" in key or "weight" in key else ["node", "edge", "graph"]
        levels = [level for level in levels if counts[level] == len(value)]
        if len(levels) > 1 and isinstance(slices.get(key), Tensor):
            cuts = {"node": ptr.cpu(), "edge": slices.get("edge_index", ptr[:0].cpu()), "graph": torch.arange(len(ptr))}
            levels = [each for each in levels if torch.equal(cuts[each], slices[key])] or levels
        level = next(iter(levels), None)
        if level is not None:
            attrs[level][key] = take(value, edge_order) if level == "edge" else value
    return attrs


def _require_simple(graphs: Graphs) -> None:
    keys, size = graphs.edge_keys, graphs.num_nodes
    owner = take(graphs.batch, keys // size)
    mend = "edge flips need simple undirected graphs; apply torch_geometric."
    refuse_graphs(keys.diff() == 0, f"has repeated edges: {mend}transforms.RemoveDuplicatedEdges()", owner)
    one_way = ~graphs.has_edge(keys % size, keys // size)
    refuse_graphs(one_way, f"has directed edges: {mend}transforms.ToUndirected()", owner)


def with_targets(graphs: Graphs, logits: Tensor, positions: Tensor) -> Graphs:
    """Checks the labels against the model's classes, and gives unlabelled graphs their predicted class."""
    classes = logits.size(1)
    refuse_graphs(graphs.y >= classes, f"has a label y out of range for a model with {classes} classes", positions)
    return graphs.with_y(graphs.y.where(graphs.y != UNLABELLED, logits.argmax(1)))


def graphs_from_tensors(x: Tensor | None, edge_index: Tensor | None, batch: Tensor | None) -> Graphs:
    """The arguments of a forward pass as they are, with their gradients."""
    if edge_index is None or (x is None and batch is None):
        raise TypeError("expected a Data, or (x, edge_index, batch)")
    batch = edge_index.new_zeros(0 if x is None else len(x)) if batch is None else batch
    ptr = offsets(torch.bincount(batch))
    rows = None if x is None else x.view(len(x), -1)
    nodes = Graphs(rows, edge_index[:, :0], ptr, ptr * 0, ptr[1:] * 0, flat_x=x is not None and x.dim() == 1)
    return nodes.with_edges(edge_index[:, take(batch, edge_index[0]).argsort(stable=True)])
