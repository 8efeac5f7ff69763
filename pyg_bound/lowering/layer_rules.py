"""The supported layers. Most need no rule of their own: their forward is recorded as it stands."""

from functools import reduce
from typing import Any

import torch
import torch_geometric.nn as gnn
from torch import Tensor, nn
from torch_geometric.utils import add_self_loops, remove_self_loops, scatter

from pyg_bound.lowering.primitives import attend
from pyg_bound.lowering.registry import LAYERS, LayerEntry, register_rule
from pyg_bound.lowering.symbols import Unsupported

_WEIGHTED = "Edge weights with `flips=0`."
_RECORDED: dict[type[nn.Module], str] = {
    gnn.GCNConv: f"Every option but `cached=True`. {_WEIGHTED}",
    gnn.SAGEConv: "Sum, mean, max, min and median aggregation, and `project`. Not `normalize=True`.",
    gnn.GraphConv: _WEIGHTED,
    gnn.GINConv: "Trained epsilon too.",
    gnn.GINEConv: "With `flips=0`. Only the `holdout` bound applies.",
    gnn.SGConv: f"Not `cached=True`. {_WEIGHTED}",
    gnn.TAGConv: _WEIGHTED,
    gnn.APPNP: f"Not `cached=True`. {_WEIGHTED}",
    gnn.GCN2Conv: f"Not `cached=True`. {_WEIGHTED}",
    gnn.JumpingKnowledge: "`cat` and `max`.",
    gnn.Linear: "",
    **dict.fromkeys(
        (gnn.SumAggregation, gnn.MeanAggregation, gnn.MaxAggregation, gnn.MinAggregation, gnn.MedianAggregation),
        "In a layer or as pooling.",
    ),
    gnn.MultiAggregation: "Of the above, with the modes `cat`, `proj`, `sum` and `mean`.",
    nn.Linear: "",
    nn.Embedding: "On integer node features, with `eps=0`.",
    nn.BatchNorm1d: "With running statistics.",
    **dict.fromkeys((nn.Dropout, nn.Identity, nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU), ""),
    **dict.fromkeys((nn.SELU, nn.CELU, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.ReLU6, nn.Hardtanh), ""),
    nn.Softplus: "With a threshold of 20 or more.",
    **dict.fromkeys((nn.Softmax, nn.LogSoftmax), "As the last step."),
}
LAYERS.update({kind: LayerEntry(None, note) for kind, note in _RECORDED.items()})


@register_rule(gnn.BatchNorm, "With running statistics.")
def _batch_norm(layer: gnn.BatchNorm, x: Tensor) -> Tensor:
    return layer.module(x)


@register_rule(gnn.GATConv, "Any number of heads, and `residual`. Not `edge_dim`.")
def _gat(
    layer: gnn.GATConv,
    x: Tensor,
    edge_index: Tensor,
    edge_attr: Tensor | None = None,
    size: Any = None,
    return_attention_weights: Any = None,
) -> Tensor:
    if layer.lin is None or not isinstance(x, Tensor) or size is not None:
        raise Unsupported("is set up for bipartite graphs")
    if edge_attr is not None and layer.lin_edge is not None:
        raise Unsupported("attends to edge attributes")
    if return_attention_weights or layer.aggr not in ("add", "sum"):
        raise Unsupported("returns its attention weights, or does not sum its messages")
    if layer.training and layer.dropout:
        raise Unsupported("has dropout that is still active in eval mode", "let eval() reach this layer")
    if layer.add_self_loops:
        edge_index = add_self_loops(remove_self_loops(edge_index)[0], num_nodes=x.size(0))[0]
    source, target = edge_index if layer.flow == "source_to_target" else (edge_index[1], edge_index[0])
    out = attend(layer.lin(x), source, target, layer.att_src, layer.att_dst, layer.negative_slope)
    if not layer.concat:
        out = out @ (torch.eye(layer.out_channels, device=x.device).repeat(layer.heads, 1) / layer.heads)
    if layer.res is not None:
        out = out + layer.res(x)
    return out if layer.bias is None else out + layer.bias


@register_rule(gnn.ChebConv, f"`sym` or `rw` normalization, with at most one `lambda_max`. {_WEIGHTED}")
def _cheb(
    layer: gnn.ChebConv,
    x: Tensor,
    edge_index: Tensor,
    edge_weight: Tensor | None = None,
    batch: Tensor | None = None,
    lambda_max: Any = None,
) -> Tensor:
    if layer.normalization is None or layer.aggr not in ("add", "sum"):
        raise Unsupported("has no normalization, or does not sum its messages")
    edge_index, edge_weight = remove_self_loops(edge_index, edge_weight)
    row, col = edge_index
    weight = torch.ones_like(row, dtype=x.dtype) if edge_weight is None else edge_weight
    inverse = scatter(weight, row, dim=0, dim_size=x.size(0)) ** (-0.5 if layer.normalization == "sym" else -1)
    inverse = inverse.masked_fill(inverse == torch.inf, 0)
    weight = inverse[row] * weight * inverse[col] if layer.normalization == "sym" else inverse[row] * weight
    source, target = (row, col) if layer.flow == "source_to_target" else (col, row)
    stretch = 1.0 if lambda_max is None else 2.0 / lambda_max

    def laplacian(h: Tensor) -> Tensor:
        spread = scatter(weight[:, None] * h[source], target, dim=0, dim_size=x.size(0))
        return -spread if lambda_max is None else h * (stretch - 1) - spread * stretch

    basis = [x]
    for order in range(1, len(layer.lins)):
        basis.append(laplacian(x) if order == 1 else 2.0 * laplacian(basis[-1]) - basis[-2])
    out = reduce(torch.add, (lin(term) for lin, term in zip(layer.lins, basis, strict=True)))
    return out if layer.bias is None else out + layer.bias
