import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn

import pyg_bound.testing
from pyg_bound import register_rule
from pyg_bound.lowering import propagate
from pyg_bound.lowering.registry import LAYERS
from pyg_bound.testing import check_rule
from tests.lowering.helpers import assert_lowers, batch_of, net, refusal, with_attribute


class DenseConv(nn.Module):
    def __init__(self, limit=None):
        super().__init__()
        self.lin, self.limit = nn.Linear(3, 4), limit

    def forward(self, x, edge_index):
        adjacency = x.new_zeros(len(x), len(x)).index_put_(tuple(edge_index), x.new_ones(()), accumulate=True)
        out = self.lin(x + adjacency.T @ x)
        return out if self.limit is None else out.clamp(max=self.limit)


def right(layer, x, edge_index):
    return layer.lin(x + propagate(x, edge_index))


@pytest.fixture(autouse=True)
def forget_the_rule():
    yield
    LAYERS.pop(DenseConv, None)


def test_a_right_rule_passes_and_makes_the_layer_readable():
    assert refusal(net(conv=DenseConv())).faults[0].path == "conv (DenseConv)"
    register_rule(DenseConv)(right)
    layer, example = DenseConv(), batch_of()
    weight, state = layer.lin.weight.clone(), torch.get_rng_state()
    check_rule(layer, example)
    assert torch.equal(layer.lin.weight, weight) and torch.equal(torch.get_rng_state(), state)
    assert_lowers(net(conv=layer))


@pytest.mark.parametrize(
    "rule",
    [
        lambda layer, x, edge_index: layer.lin(x + propagate(x, edge_index, "mean")),
        # Right on graphs without self-loops.
        lambda layer, x, edge_index: layer.lin(propagate(x, edge_index, self_loops=True)),
    ],
)
def test_a_wrong_rule_fails(rule):
    register_rule(DenseConv)(rule)
    with pytest.raises(AssertionError, match="DenseConv: the program does not equal the layer"):
        check_rule(DenseConv(), batch_of())


def test_a_rule_that_is_wrong_only_on_large_features_fails():
    register_rule(DenseConv)(right)
    with pytest.raises(AssertionError, match="on features of size 10000"):
        check_rule(DenseConv(limit=5e3), batch_of())


def test_a_rule_does_not_reach_subclasses():
    register_rule(DenseConv)(right)
    assert refusal(net(conv=type("Child", (DenseConv,), {})())).faults[0].path == "conv (Child)"


def test_too_small_a_drift_fails(monkeypatch):
    drift = pyg_bound.testing.Drift.__call__
    monkeypatch.setattr(pyg_bound.testing.Drift, "__call__", lambda self, radii: drift(self, radii) / 1e4)
    with pytest.raises(AssertionError, match="the drift is exceeded"):
        check_rule(gnn.GCNConv(3, 4), batch_of())


def test_too_high_a_margin_fails(monkeypatch):
    bounds = pyg_bound.testing.quick_bounds
    monkeypatch.setattr(pyg_bound.testing, "quick_bounds", lambda program, graphs, eps: bounds(program, graphs, 0.0))
    with pytest.raises(AssertionError, match="an attack beats the certified margin"):
        check_rule(gnn.GCNConv(3, 4), batch_of())


@pytest.mark.parametrize(
    "make",
    [
        lambda: gnn.GATConv(3, 2, heads=2),
        lambda: gnn.ChebConv(3, 4, K=3),
        lambda: gnn.BatchNorm(3),
        lambda: gnn.GINEConv(nn.Linear(3, 4), edge_dim=2),
        gnn.MaxAggregation,
    ],
)
def test_built_in_layers_pass(make):
    check_rule(make(), with_attribute(batch_of(), "edge_attr", "num_edges", 2), trials=1)
