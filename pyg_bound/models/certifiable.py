"""An architecture chosen for tight certificates."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch_geometric.nn import GraphConv, SimpleConv, global_add_pool, global_mean_pool

#: Sums over nodes are divided by this, to keep them near the size of means.
_TYPICAL_COUNT = 10


class Squeeze(nn.Module):
    """Stretches ``[slack, 1 − slack]`` to ``[0, 1]`` and clips the rest (feature squeezing, Xu et al. 2018).

    A feature that is 0 or 1 comes out unchanged however it is moved within ``slack``, and the verifier
    proves that like any other fact about a model.
    """

    def __init__(self, slack: float) -> None:
        super().__init__()
        if not 0 < slack < 0.5:
            raise ValueError(f"slack must lie strictly between 0 and 0.5, not {slack!r}")
        self.slack = slack

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.slack) / (1 - 2 * self.slack)).clamp(0, 1)


class Certifiable(nn.Module):
    """An MLP on the sums and means of the features and on the sums of each layer's output.

    Sums let it count nodes, and a flip moves them by a bounded amount whatever the graph's size.

    Args:
        width: Of the layers on nodes. With 0 there are none.
        depth: Message-passing layers. With 0 it has one node-wise layer in their place.
        head_width: The MLP's hidden width. With 0 the head is linear.
        slack: If not 0, the features first pass through :class:`Squeeze`.
        additive: The layers' sums bypass the MLP, so that no flip's effect is amplified after pooling.
        smoothing: Each node first adds this multiple of its neighbours' features, as in GIN with a large epsilon.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        width: int = 32,
        depth: int = 1,
        head_width: int = 128,
        slack: float = 0.0,
        additive: bool = False,
        smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.squeeze = Squeeze(slack) if slack else nn.Identity()
        self.smoothing, self.neighbours = smoothing, SimpleConv() if smoothing else None
        self.convs = nn.ModuleList(GraphConv(*sides) for sides in pairwise([in_channels, *[width] * depth]))
        self.nodewise = nn.Linear(in_channels, width) if width and not depth else None
        learned = max(1, depth) * width
        self.bypass = nn.Linear(learned, out_channels, bias=False) if additive and width else None
        pooled = 2 * in_channels + (0 if additive else learned)
        hidden = [nn.BatchNorm1d(pooled, eps=1e-3), nn.Linear(pooled, head_width), nn.ReLU()] if head_width else []
        self.head = nn.Sequential(*hidden, nn.Linear(head_width or pooled, out_channels))

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None) -> Tensor:
        values = [self.squeeze(x)]
        if self.neighbours is not None:
            values[0] = values[0] + self.smoothing * self.neighbours(values[0], edge_index)
        for conv in self.convs:
            values.append(conv(values[-1], edge_index).relu())
        if self.nodewise is not None:
            values.append(self.nodewise(values[0]).relu())
        counts, *learned = (global_add_pool(value, batch) / _TYPICAL_COUNT for value in values)
        plain = [global_mean_pool(values[0], batch), counts]
        if self.bypass is None:
            return self.head(torch.cat([*plain, *learned], dim=1))
        return self.head(torch.cat(plain, dim=1)) + self.bypass(torch.cat(learned, dim=1))
