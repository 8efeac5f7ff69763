"""Architectures drawn at random from the supported layers, which meet in ways that the zoo does not list."""

from functools import partial

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn

from tests.support.zoo import AffineConv, TutorialConv, gin, mlp


class MedianConv(nn.Module):
    """With self-loops, since PyG's median fails where the last node has no edge."""

    def __init__(self, before, after):
        super().__init__()
        self.lin, self.median = nn.Linear(before, after), gnn.SimpleConv(gnn.MedianAggregation(), "self_loop")

    def forward(self, x, edge_index):
        return self.median(self.lin(x), edge_index)


LAYERS = [
    gnn.GCNConv,
    partial(gnn.GCNConv, add_self_loops=False),
    partial(gnn.GCNConv, improved=True, bias=False),
    partial(gnn.GCNConv, normalize=False),
    *(partial(gnn.SAGEConv, aggr=aggr) for aggr in ("mean", "max", "min", ["sum", "max"])),
    *(partial(gnn.GraphConv, aggr=aggr) for aggr in ("add", "mean")),
    MedianConv,
    partial(gin, train_eps=True),
    partial(gnn.SGConv, K=2),
    partial(gnn.TAGConv, K=2),
    partial(gnn.ChebConv, K=2),
    partial(gnn.GATConv, heads=2, concat=False),
    partial(gnn.GATConv, add_self_loops=False),
    TutorialConv,
    partial(AffineConv, normalise=True, flow="target_to_source"),
    lambda before, after: gnn.EdgeConv(mlp(2 * before, after)),
]
ACTIVATIONS = [*[nn.ReLU] * 6, nn.LeakyReLU, nn.PReLU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus]
ACTIVATIONS += [nn.Hardtanh, nn.Identity]
POOLS = [gnn.global_mean_pool, gnn.global_add_pool, gnn.global_max_pool]


class RandomNet(nn.Module):
    """``draw`` is a ``random.Random`` that picks the architecture. Weights come from torch's generator."""

    def __init__(self, draw, features, classes):
        super().__init__()
        width, depth = draw.choice([1, 2, 4, 8, 12]), draw.choice([1, 1, 2, 2, 2, 3, 4])
        self.convs = nn.ModuleList(draw.choice(LAYERS)(width if at else features, width) for at in range(depth))
        self.norms = nn.ModuleList(draw.choice([nn.Identity, nn.Identity, nn.BatchNorm1d])(width) for _ in range(depth))
        self.acts = nn.ModuleList(draw.choice(ACTIVATIONS)() for _ in range(depth))
        self.skips = [at > 0 and draw.random() < 0.3 for at in range(depth)]
        self.pools, self.jumps = draw.sample(POOLS, draw.choice([1, 1, 2])), draw.random() < 0.2
        pooled = width * len(self.pools) * (depth if self.jumps else 1)
        self.hidden = nn.Linear(pooled, pooled) if draw.random() < 0.3 else None
        self.head = nn.Linear(pooled, classes)

    def forward(self, x, edge_index, batch):
        layers = []
        for conv, norm, act, skip in zip(self.convs, self.norms, self.acts, self.skips, strict=True):
            update = act(norm(conv(x, edge_index)))
            x = x + update if skip else update
            layers.append(x)
        x = torch.cat(layers, 1) if self.jumps else x
        x = torch.cat([pool(x, batch) for pool in self.pools], 1)
        return self.head(x if self.hidden is None else F.relu(self.hidden(x)))
