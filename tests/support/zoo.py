"""Small models that between them use every rule. Each builder takes (features, classes)."""

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.utils import add_self_loops, degree

from pyg_bound.models import GCN, MPGNN

W = 6


class Net(nn.Module):
    """Layers with an activation after each, then pooling and a head."""

    def __init__(self, convs, classes, act=F.relu, pool=gnn.global_mean_pool, width=W, finish=None):
        super().__init__()
        self.convs, self.act, self.pool, self.finish = nn.ModuleList(convs), act, pool, finish
        self.head = nn.Linear(width, classes)

    def forward(self, x, edge_index, batch):
        for conv in self.convs:
            x = self.act(conv(x, edge_index))
        out = self.head(self.pool(x, batch))
        return out if self.finish is None else self.finish(out)


class Custom(nn.Module):
    """``step(self, data)`` with the given submodules."""

    def __init__(self, step, **modules):
        super().__init__()
        self.step = step
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, data):
        return self.step(self, data)


class TutorialConv(gnn.MessagePassing):
    """Degree normalisation written out by hand."""

    def __init__(self, before, after):
        super().__init__(aggr="add")
        self.lin = nn.Linear(before, after, bias=False)
        self.bias = nn.Parameter(torch.randn(after))

    def forward(self, x, edge_index):
        edge_index, _ = add_self_loops(edge_index, num_nodes=x.size(0))
        x = self.lin(x)
        row, col = edge_index
        root = degree(col, x.size(0), dtype=x.dtype).pow(-0.5)
        root[root == float("inf")] = 0
        return self.propagate(edge_index, x=x, norm=root[row] * root[col]) + self.bias

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


class AffineConv(gnn.MessagePassing):
    """An affine message, with its bias added after an optional division by the sender's degree."""

    def __init__(self, before, after, aggr="add", normalise=False, flow="source_to_target"):
        super().__init__(aggr=aggr, flow=flow)
        self.lin, self.root, self.normalise = nn.Linear(before, after), nn.Linear(before, after), normalise

    def forward(self, x, edge_index):
        share = (1 / degree(edge_index[0], x.size(0), x.dtype).clamp(min=1))[edge_index[0]] if self.normalise else None
        return self.propagate(edge_index, x=x, share=share) + self.root(x)

    def message(self, x_j, share):
        return self.lin(x_j if share is None else share.unsqueeze(-1) * x_j)


def two(layer, act=F.relu, pool=gnn.global_mean_pool, **options):
    return lambda f, k: Net([layer(f, W, **options), layer(W, W, **options)], k, act, pool)


def mlp(before, after):
    return nn.Sequential(
        nn.Linear(before, after), nn.BatchNorm1d(after), nn.ReLU(inplace=True), nn.Linear(after, after)
    )


def gin(before, after, **options):
    return gnn.GINConv(mlp(before, after), **options)


def stock(kind, **options):
    def step(m, d):
        return m.head(gnn.global_add_pool(m.body(d.x, d.edge_index), d.batch))

    return lambda f, k: Custom(step, body=kind(f, W, 2, W, **options), head=gnn.MLP([W, W, k], dropout=0.5))


def appnp(f, k):
    def step(m, d):
        return m.head(gnn.global_mean_pool(m.spread(m.lin(d.x).relu(), d.edge_index), d.batch))

    return Custom(step, lin=nn.Linear(f, W), spread=gnn.APPNP(3, 0.2, dropout=0.5), head=nn.Linear(W, k))


def gcn2(f, k):
    def step(m, d):
        first = m.lin(d.x).relu()
        x = m.b(m.a(first, first, d.edge_index).relu(), first, d.edge_index)
        return m.head(gnn.global_mean_pool(x.relu_(), d.batch))

    convs = {"a": gnn.GCN2Conv(W, 0.1, 0.5, 1), "b": gnn.GCN2Conv(W, 0.3, 0.5, 2, shared_weights=False)}
    return Custom(step, lin=nn.Linear(f, W), head=nn.Linear(W, k), **convs)


def residual(f, k):
    def step(m, d):
        x = F.dropout(m.a(d.x, d.edge_index).tanh(), 0.5, m.training)
        x = x + F.elu(m.norm(m.b(x, d.edge_index)))
        x += 0.5 * (x.sigmoid() @ m.square)
        pools = (gnn.global_mean_pool, gnn.global_max_pool, gnn.global_add_pool)
        return F.log_softmax(m.head(torch.cat([pool(x, d.batch) for pool in pools], dim=1)), dim=-1)

    layers = {"a": gnn.GCNConv(f, W), "b": gnn.GraphConv(W, W), "norm": gnn.BatchNorm(W, allow_single_element=True)}
    return Custom(step, square=nn.Parameter(torch.randn(W, W) / W), head=nn.Linear(3 * W, k), **layers)


def by_hand(f, k):
    def step(m, d):
        row, col = d.edge_index
        x = m.lin(d.x.to(m.lin.weight.dtype))
        root = (degree(col, d.num_nodes, x.dtype) + 1).rsqrt().unsqueeze(1)
        x = torch.zeros_like(x).index_add_(0, col, (root * x)[row]) * root
        gate, rest = x.chunk(2, dim=1)
        x = torch.cat([torch.maximum(gate, -rest), x[:, 1:4].clamp(-0.2, 0.4).abs()], -1) - 1
        total = gnn.global_add_pool(x, d.batch, int(d.batch.max()) + 1)
        return m.head(total / torch.bincount(d.batch).view(-1, 1)) / 2

    return Custom(step, lin=nn.Linear(f, W), head=nn.Linear(W, k))


def guarded_mean(f, k):
    """An isolated node's factor is 1e16, which multiplies nothing."""

    def step(m, d):
        total = m.gather(m.lin(d.x), d.edge_index)
        mean = total / (degree(d.edge_index[1], d.x.size(0), d.x.dtype) + 1e-16).view(-1, 1)
        return m.head(gnn.global_add_pool(mean, d.batch))

    return Custom(step, lin=nn.Linear(f, W), gather=gnn.SimpleConv(), head=nn.Linear(W, k))


def sequential(f, k):
    steps = [(gnn.GCNConv(f, W), "x, edge_index -> x"), nn.ReLU(inplace=True), nn.Dropout(), nn.Identity()]
    steps += [(gnn.MeanAggregation(), "x, batch -> x"), gnn.Linear(W, k), nn.Softmax(dim=1)]
    return gnn.Sequential("x, edge_index, batch", steps)


ZOO = {
    "gcn": two(gnn.GCNConv),
    "gcn-no-loops": two(gnn.GCNConv, add_self_loops=False, improved=True, bias=False),
    "gcn-unnormalised": two(gnn.GCNConv, normalize=False, pool=gnn.global_add_pool),
    "gcn-reversed": two(gnn.GCNConv, flow="target_to_source", act=torch.tanh),
    "gcn-deep": lambda f, k: Net([gnn.GCNConv(f, W), *(gnn.GCNConv(W, W) for _ in range(3))], k),
    "sage": two(gnn.SAGEConv, act=nn.LeakyReLU(0.2)),
    "sage-max": two(gnn.SAGEConv, aggr="max", pool=gnn.MaxAggregation()),
    "sage-min": two(gnn.SAGEConv, aggr="min", project=True, pool=gnn.MinAggregation()),
    "sage-multi": two(gnn.SAGEConv, aggr=["sum", "max"], pool=gnn.SumAggregation()),
    "median": lambda f, k: Net([gnn.SimpleConv(gnn.MedianAggregation(), "self_loop"), gnn.GCNConv(f, W)], k),
    "graphconv": lambda f, k: two(gnn.GraphConv, act=nn.PReLU(W))(f, k),
    "gin": two(gin, pool=gnn.global_add_pool),
    "gin-eps": two(gin, train_eps=True, eps=0.3, act=nn.SiLU()),
    "sgc": two(gnn.SGConv, K=2, act=nn.GELU()),
    "tag": two(gnn.TAGConv, K=2, act=nn.Softplus(beta=2)),
    "cheb": two(gnn.ChebConv, K=3, act=nn.ELU(0.5)),
    "cheb-rw": two(gnn.ChebConv, K=2, normalization="rw", act=nn.Sigmoid()),
    "appnp": appnp,
    "gcn2": gcn2,
    "gat": lambda f, k: Net([gnn.GATConv(f, 2, heads=3), gnn.GATConv(W, W, heads=2, concat=False)], k, F.elu),
    "gat-bare": two(gnn.GATConv, add_self_loops=False, residual=True, act=nn.GELU("tanh")),
    "clamps": lambda f, k: Net(
        [gnn.GCNConv(f, W)], k, nn.Sequential(nn.SELU(), nn.Hardtanh(), nn.CELU(), nn.ReLU6()), finish=nn.LogSoftmax(1)
    ),
    "tutorial": two(TutorialConv, act=nn.Tanh()),
    "affine": two(AffineConv, aggr="mean"),
    "affine-normalised": two(AffineConv, normalise=True, flow="target_to_source"),
    "edge-values": lambda f, k: Net([gnn.EdgeConv(mlp(2 * f, W))], k),
    "guarded-mean": guarded_mean,
    "linear-last": lambda f, k: Custom(
        lambda m, d: gnn.global_mean_pool(m.b(m.a(d.x, d.edge_index).relu(), d.edge_index), d.batch),
        a=gnn.GCNConv(f, W),
        b=gnn.GCNConv(W, k),
    ),
    "residual": residual,
    "by-hand": by_hand,
    "sequential": sequential,
    "stock-gcn": stock(gnn.GCN, jk="cat", norm="batch_norm"),
    "stock-sage": stock(gnn.GraphSAGE, jk="max"),
    "stock-gin": stock(gnn.GIN),
    "stock-gat": stock(gnn.GAT, heads=2),
    "binary": lambda f, k: Net([gnn.GCNConv(f, W)], 1, finish=lambda out: out.squeeze(-1)),
    "binary-probability": lambda f, k: Net([gnn.GCNConv(f, W)], 1, finish=torch.sigmoid),
    "mpgnn": lambda f, k: MPGNN(f, W, k, 4, rho="tanh", psi="tanh"),
    "mpgnn-tied": lambda f, k: MPGNN(f, W, k, 4, tied=True),
    "paper-gcn": lambda f, k: GCN(f, W, k, 3),
}
