"""Models that are not read: what is proved of them, and what they must still be."""

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_dense_batch

from pyg_bound import Threat
from tests.lowering.helpers import W, after_conv, batch_of, certify, net, refusal, with_attribute
from tests.support.graphs import build, labelled_by, margin, random_graph, rewirings
from tests.support.zoo import Custom


def top_k(m, d):
    x, _, _, batch, _, _ = m.pool(m.conv(d.x, d.edge_index), d.edge_index, batch=d.batch)
    return m.head(gnn.global_mean_pool(x, batch))


def set_to_set(m, d):
    return m.head(m.pool(m.conv(d.x, d.edge_index), d.batch))


def normalised(norm):
    return net(lambda m, d: m.norm(m.conv(d.x, d.edge_index), d.batch).relu(), norm=norm)


BLACK_BOXES = {
    "top-k": lambda: Custom(top_k, conv=gnn.GraphConv(3, W), pool=gnn.TopKPooling(W), head=nn.Linear(W, 3)),
    "set2set": lambda: Custom(set_to_set, conv=gnn.GCNConv(3, W), pool=gnn.Set2Set(W, 2), head=nn.Linear(2 * W, 3)),
    "transformer": lambda: net(conv=gnn.TransformerConv(3, W, dropout=0.3)),
    "gatv2": lambda: net(conv=gnn.GATv2Conv(3, W)),
    "layer norm": lambda: normalised(gnn.LayerNorm(W)),
    "graph norm": lambda: normalised(gnn.GraphNorm(W)),
}


@pytest.mark.parametrize("name", BLACK_BOXES)
def test_flips_are_enumerated_and_features_left_unproved(name):
    model = BLACK_BOXES[name]().double().eval()
    batch = labelled_by(model, [random_graph(size, seed) for seed, size in enumerate((4, 1, 5))])
    assert "blackbox=True" in str(refusal(model, batch))
    exact = torch.stack([margin(model, rewirings(graph, 1)).min() for graph in batch.to_data_list()]).detach()
    certified = certify(model, batch, Threat(flips=1), blackbox=True, effort="default").certified_margin
    assert (certified <= exact + 1e-9).all() and torch.equal(certified > 0, exact > 0)
    out = certify(model, batch, blackbox=True, attacks=["pgd"])
    assert (out.certified_margin == -torch.inf).all() and (out.attacked_margin < out.clean_margin).any()


@pytest.mark.parametrize(
    "first",
    [lambda s: s.sort(descending=True).indices[0], lambda s: (-s).argsort()[0], lambda s: torch.topk(s, 1)[1][0]],
)
def test_scores_that_differ_only_by_rounding_tie_and_the_first_node_wins(first):
    def step(m, d):
        # Stands for rounding that varies with a row's place in the batch.
        scores = 1 + 1e-15 * (torch.arange(d.num_nodes) % 3).double()
        parts = zip(*(values.split(d.ptr.diff().tolist()) for values in (d.x, scores)), strict=True)
        return m.head(torch.stack([x[first(own)] for x, own in parts]))

    model, batch = Custom(step, head=nn.Linear(3, 3)).double(), batch_of()
    plain = Custom(lambda m, d: m.head(d.x[d.ptr[:-1]]), head=model.head)
    found = certify(model, batch, Threat(), blackbox=True).certified_margin
    torch.testing.assert_close(found, margin(plain, batch).detach())


def test_a_scripted_model_is_a_black_box():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.lin = nn.Linear(3, 3).double()

        def forward(self, x: torch.Tensor, edge_index: torch.Tensor, batch: torch.Tensor):
            return gnn.global_add_pool(self.lin(x), batch)

    model = Plain()
    scripted = torch.jit.script(model)
    assert "before scripting" in str(refusal(scripted))
    found = certify(scripted, threat=Threat(), blackbox=True).certified_margin
    torch.testing.assert_close(found, certify(model, threat=Threat()).certified_margin)


@pytest.mark.parametrize("sizes", [(6,), (3, 6), (6, 6)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: net(lambda m, d: m.norm(m.conv(d.x, d.edge_index)).relu(), norm=gnn.LayerNorm(W)),
        lambda: after_conv(lambda x: x / x.abs().max()),
        lambda: net(pool=lambda x, batch: to_dense_batch(x, batch)[0].mean(1)),
    ],
    ids=["statistics", "largest entry", "padding"],
)
def test_dependence_on_the_rest_of_the_batch_is_refused(make, sizes):
    assert "in another batch" in str(refusal(make(), batch_of(sizes), Threat(flips=1), blackbox=True))


def test_a_model_that_follows_the_edge_order_is_unproved_even_on_an_edgeless_graph():
    def body(m, d):
        last = {target: source for source, target in d.edge_index.T.tolist()}
        return m.lin(d.x + d.x[[last.get(node, node) for node in range(d.num_nodes)]])

    model = net(body, lin=nn.Linear(3, W))
    model.head.bias.data[0] = 100
    graph = Data(x=torch.randn(4, 3, dtype=torch.float64), edge_index=torch.zeros(2, 0).long(), y=torch.tensor([0]))
    out = certify(model, Batch.from_data_list([graph]), Threat(flips=2), blackbox=True, effort="default")
    assert out.clean_margin > 0 and out.certified_margin == -torch.inf


def test_cached_adjacency_and_edge_weights_under_flips_are_refused():
    assert "cached=False" in str(refusal(net(conv=gnn.GCNConv(3, W, cached=True)), blackbox=True))
    model = net(lambda m, d: m.conv(d.x, d.edge_index, d.edge_weight))
    batch = with_attribute(batch_of(), "edge_weight", "num_edges")
    assert "inserted edge" in str(refusal(model, batch, Threat(flips=1), blackbox=True))


def test_a_black_box_has_the_margins_of_the_lowered_model():
    model = build("median")
    found = certify(model, threat=Threat(), blackbox=True).certified_margin
    torch.testing.assert_close(found, certify(model, threat=Threat()).certified_margin)
