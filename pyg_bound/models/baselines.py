"""A plain stack of PyG layers, pooling and a linear head."""

from collections.abc import Callable
from itertools import pairwise

import torch_geometric.nn as gnn
from torch import Tensor, nn

from pyg_bound.errors import unknown_name


def _gin(before: int, after: int) -> nn.Module:
    return gnn.GINConv(
        nn.Sequential(nn.Linear(before, after), nn.BatchNorm1d(after), nn.ReLU(), nn.Linear(after, after))
    )


LAYERS: dict[str, Callable[[int, int], nn.Module]] = {
    "gcn": gnn.GCNConv,
    "gin": _gin,
    "sage": gnn.SAGEConv,
    "gat": lambda before, after: gnn.GATConv(before, after // 4, heads=4),
}


class GraphClassifier(nn.Module):
    """``depth`` layers of one kind in ``LAYERS``, each followed by ReLU, then ``pool`` and a linear head.

    Args:
        activation: Takes the place of every ReLU.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        layer: str = "gcn",
        width: int = 32,
        depth: int = 2,
        pool: str = "mean",
        activation: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if layer not in LAYERS:
            raise unknown_name("layer", layer, LAYERS)
        self.convs = nn.ModuleList(LAYERS[layer](*sides) for sides in pairwise([in_channels, *[width] * depth]))
        self.activation = Tensor.relu if activation is None else activation
        if activation is not None and layer == "gin":
            for conv in self.convs:
                conv.get_submodule("nn").add_module("2", activation)
        self.pool = gnn.resolver.aggregation_resolver(pool)
        self.head = nn.Linear(width, out_channels)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None) -> Tensor:
        for conv in self.convs:
            x = self.activation(conv(x, edge_index))
        return self.head(self.pool(x, batch))
