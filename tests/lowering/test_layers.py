"""What the docs promise to read is read, and equals the model."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import degree, scatter

from pyg_bound import InvalidGraphError, Threat
from tests.lowering.helpers import W, after_conv, assert_lowers, batch_of, certify, net, refusal, with_attribute
from tests.support.graphs import build, logits, pgd, random_graph
from tests.support.zoo import ZOO


@pytest.mark.parametrize("name", ZOO)
def test_a_zoo_model_equals_its_program(name):
    model, batch = build(name), batch_of((6, 1, 9, 2), simple=False)
    out = certify(model, batch, Threat())
    expected = logits(model, batch).detach()
    rivals = expected.scatter(1, batch.y[:, None], -torch.inf).amax(1)
    torch.testing.assert_close(out.certified_margin, expected.gather(1, batch.y[:, None])[:, 0] - rivals)


def weighted(conv):
    return net(lambda m, d: m.conv(d.x, d.edge_index, d.edge_weight), conv=conv)


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        *(
            {"improved": improved, "add_self_loops": loops, "flow": flow}
            for improved, loops, flow in product([False, True], [False, True], ["source_to_target", "target_to_source"])
        ),
        {"normalize": False, "bias": False},
        {"aggr": "mean"},
        {"aggr": "max"},
    ],
    ids=str,
)
def test_gcn_options(options, weights):
    batch = batch_of((6, 1, 9), simple=False)
    batch = with_attribute(batch, "edge_weight", "num_edges") if weights else batch
    assert_lowers(weighted(gnn.GCNConv(3, W, **options)), batch)


WEIGHTED = {
    "graphconv": lambda: weighted(gnn.GraphConv(3, W, aggr="mean")),
    "sgc": lambda: weighted(gnn.SGConv(3, W, K=2)),
    "tag": lambda: weighted(gnn.TAGConv(3, W, K=2)),
    "cheb": lambda: weighted(gnn.ChebConv(3, W, K=3)),
    "appnp": lambda: net(lambda m, d: m.a(m.conv(d.x, d.edge_index), d.edge_index, d.edge_weight), a=gnn.APPNP(2, 0.1)),
    "gine": lambda: net(
        lambda m, d: m.conv(d.x, d.edge_index, d.edge_attr), conv=gnn.GINEConv(nn.Linear(3, W), edge_dim=2)
    ),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_edge_weights_and_attributes_are_read_but_refused_under_flips(name):
    batch = with_attribute(with_attribute(batch_of(), "edge_weight", "num_edges"), "edge_attr", "num_edges", 2)
    model = WEIGHTED[name]()
    assert_lowers(model, batch)
    assert (certify(model, batch).certified_margin <= pgd(model, batch, 0.05, steps=5, restarts=1) + 1e-9).all()
    assert "inserted edge" in str(refusal(model, batch, Threat(flips=1)))


def test_unread_edge_attributes_do_not_prevent_flips():
    batch = with_attribute(batch_of(), "edge_attr", "num_edges", 2)
    assert certify(net(), batch, Threat(flips=1)).clean_margin.isfinite().all()


@pytest.mark.parametrize(
    ("features", "read"),
    [
        (lambda n: torch.randint(5, (n,)), lambda x: x),
        (lambda n: torch.randint(5, (n, 1)), lambda x: x.squeeze()),
        (lambda n: torch.randint(5, (n, 2)), lambda x: x[:, 1]),
        (lambda n: torch.randint(5, (n, 1)).double(), lambda x: x.long().view(-1)),
        (lambda n: torch.randint(5, (n, 2)).double(), lambda x: x[:, 1].long()),
    ],
)
def test_embeddings_need_eps_zero(features, read):
    batch = batch_of()
    batch.x = features(batch.num_nodes)
    model = net(lambda m, d: m.conv(m.table(read(d.x)), d.edge_index), table=nn.Embedding(5, 3))
    assert_lowers(model, batch)
    with pytest.raises(ValueError, match="eps"):
        certify(model, batch)


@pytest.mark.parametrize(
    "features",
    [
        lambda m, d: torch.ones(d.num_nodes, 3, dtype=torch.float64),
        lambda m, d: m.lift(torch.ones((d.batch.size(0), 1), dtype=torch.float64)),
        lambda m, d: m.lift(degree(d.edge_index[0], d.num_nodes, torch.float64).view(-1, 1)),
    ],
)
def test_graphs_without_x(features):
    graphs = [Data(edge_index=g.edge_index, num_nodes=g.num_nodes, y=g.y) for g in batch_of().to_data_list()]
    batch = Batch.from_data_list(graphs)
    model = net(lambda m, d: m.conv(features(m, d), d.edge_index), lift=nn.Linear(1, 3))
    assert_lowers(model, batch)
    out = certify(model, graphs[0], Threat(flips=1), effort="default")
    assert out.certified_margin <= out.clean_margin
    with pytest.raises(InvalidGraphError, match="no node features"):
        certify(model, batch)


def test_lazy_layers_are_read_once_they_have_weights():
    model = net(conv=gnn.SAGEConv(-1, W), head=nn.LazyLinear(3))
    assert {"conv.lin_l.weight", "head.weight"} <= {fault.path for fault in refusal(model).faults}
    model(batch_of())
    assert_lowers(model)


ACTIVATIONS = {
    **{repr(m): m for m in (nn.ReLU(True), nn.LeakyReLU(-0.3), nn.ELU(0.7, True), nn.SiLU(True), nn.GELU())},
    **{repr(m): m for m in (nn.Sigmoid(), nn.Tanh(), nn.Softplus(3), nn.ReLU6(True), nn.Hardtanh(-0.2, 0.3))},
    **{repr(m): m for m in (nn.SELU(True), nn.CELU(0.5), nn.LogSigmoid(), nn.ELU(-0.5), nn.Softplus(-2))},
    **{f"F.{n}": getattr(F, n) for n in ("relu", "relu_", "leaky_relu", "leaky_relu_", "elu", "elu_", "gelu", "silu")},
    **{f"F.{n}": getattr(F, n) for n in ("sigmoid", "tanh", "softplus")},
    **{f"torch.{n}": getattr(torch, n) for n in ("relu", "relu_", "sigmoid", "sigmoid_", "tanh", "tanh_", "abs")},
    **{f"x.{n}": getattr(torch.Tensor, n) for n in ("relu", "relu_", "sigmoid", "sigmoid_", "tanh", "tanh_")},
    "prelu": lambda x: F.prelu(x, torch.tensor([0.1, -2, 3, 1], dtype=x.dtype)),
    "expit": torch.special.expit,
    "maximum": lambda x: torch.max(x, torch.zeros_like(x)),
    "result unused": lambda x: (F.relu(x, inplace=True), x)[1],
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    model, batch = after_conv(lambda x: ACTIVATIONS[name](x.clone())), batch_of()
    out = certify(model, batch, Threat(eps=0.5))
    least = pgd(model, batch, 0.5, steps=6, restarts=1)
    assert (out.certified_margin.isfinite() & (out.certified_margin <= least + 1e-9)).all()


@pytest.mark.parametrize(
    "pool",
    [
        gnn.SumAggregation(),
        gnn.MaxAggregation(),
        gnn.MultiAggregation(["mean", "max"], mode="sum"),
        lambda x, batch: scatter(x, batch, dim=0, reduce="mean"),
        lambda x, batch: gnn.global_add_pool(x, batch, size=int(batch.max()) + 1),
    ],
)
def test_pooling(pool):
    assert_lowers(net(pool=pool))


@pytest.mark.parametrize("kind", [gnn.GCN, gnn.GraphSAGE, gnn.GIN, gnn.GAT])
def test_a_stock_model_inside_a_sequential(kind):
    steps = [(kind(3, W, 2, norm="batch_norm", dropout=0.5, act="leaky_relu"), "x, edge_index -> x")]
    steps += [(gnn.global_add_pool, "x, batch -> x"), (lambda x: x / 2, "x -> x"), gnn.MLP([W, W, 3])]
    model, batch = gnn.Sequential("x, edge_index, batch", steps).double().eval(), batch_of()
    assert_lowers(model, batch, model(batch.x, batch.edge_index, batch.batch))


@pytest.mark.parametrize(
    "wrap",
    [nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.orthogonal],
)
def test_reparametrised_weights(wrap):
    model, batch = net(head=wrap(nn.Linear(W, 3))).eval(), batch_of()
    assert_lowers(model, batch, model(batch))


def test_a_normalised_weight_is_not_mistaken_for_a_random_draw():
    def body(m, d):
        return m.conv(d.x, d.edge_index) @ F.normalize(m.square, dim=0)

    assert_lowers(net(body, square=nn.Parameter(torch.randn(W, W))))


@pytest.mark.parametrize("name", ["gcn", "gin", "gat", "tutorial", "by-hand", "affine-normalised", "binary"])
def test_lone_edgeless_and_single_node_graphs(name):
    model = build(name)
    edgeless = Data(x=torch.randn(4, 3, dtype=torch.float64), edge_index=torch.zeros(2, 0).long(), y=torch.tensor([1]))
    graphs = [random_graph(1, 1), edgeless, random_graph(5, 4)]
    alone = torch.cat([certify(model, graph).certified_margin for graph in graphs])
    torch.testing.assert_close(alone, certify(model, Batch.from_data_list(graphs)).certified_margin)
