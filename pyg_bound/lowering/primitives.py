"""Steps for writing rules. Each is an ordinary function that the recorder reads as one op."""

import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, remove_self_loops, scatter, softmax


def propagate(
    x: Tensor, edge_index: Tensor, aggr: str = "sum", self_loops: bool = False, normalize: bool = False
) -> Tensor:
    """Aggregates at each node the rows of ``x`` that its incoming edges bring.

    Args:
        aggr: ``sum``, ``mean``, ``max`` or ``min``.
        self_loops: Give every node exactly one self-loop first.
        normalize: Weigh the edge (i, j) by 1 / √(degree(i) · degree(j)).
    """
    if self_loops:
        edge_index = add_self_loops(remove_self_loops(edge_index)[0], num_nodes=x.size(0))[0]
    messages = x[edge_index[0]]
    if normalize:
        messages = messages * gcn_norm(edge_index, None, x.size(0), add_self_loops=False, dtype=x.dtype)[1][:, None]
    return scatter(messages, edge_index[1], dim=0, dim_size=x.size(0), reduce=aggr)


def attend(
    x: Tensor, source: Tensor, target: Tensor, att_source: Tensor, att_target: Tensor, negative_slope: float
) -> Tensor:
    """GAT's attention over the edges ``source → target``.

    Args:
        x: ``[nodes, heads · channels]``, and so is the result.
        att_source, att_target: ``[heads, channels]``, or that with leading ones.
    """
    values = x.view(len(x), *att_source.shape[-2:])
    scores = (values * att_source).sum(-1)[source] + (values * att_target).sum(-1)[target]
    shares = softmax(F.leaky_relu(scores, negative_slope), target, num_nodes=len(x))
    return scatter(shares[..., None] * values[source], target, dim=0, dim_size=len(x)).flatten(1)
