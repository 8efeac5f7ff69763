"""What cannot be read soundly is refused, with every cause, its place and the way forward."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import HeteroData

from pyg_bound import Threat
from tests.lowering.helpers import W, after_conv, assert_lowers, batch_of, net, refusal


class Doubling(gnn.GCNConv):
    def message(self, x_j, edge_weight):
        return 2 * super().message(x_j, edge_weight)


class Gate(nn.Module):
    def forward(self, x):
        return x if x.mean() > -1e9 else -x


class Noisy(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5)


def test_one_error_lists_every_cause():
    def body(m, d):
        x = m.kept(m.own(m.conv(d.x, d.edge_index), d.edge_index), d.edge_index)
        return m.gate(m.stats(m.noisy(m.odd(m.hooked(x), d.edge_index))))

    layers = {"own": Doubling(W, W), "kept": gnn.GCNConv(W, W, cached=True), "hooked": nn.Linear(W, W)}
    layers |= {"odd": gnn.TransformerConv(W, W), "noisy": Noisy(), "gate": Gate()}
    model = net(body, stats=nn.BatchNorm1d(W, track_running_stats=False), **layers)
    model.hooked.register_forward_hook(lambda _, __, out: out + 1)
    error = refusal(model)
    for path, cause, advice in [
        ("own (Doubling)", "overrides message of GCNConv", "register_rule"),
        ("kept (GCNConv)", "cached=True", "cached=False"),
        ("hooked (Linear)", "hook that changes values", "remove the hook"),
        ("odd (TransformerConv)", "", "blackbox=True"),
        ("noisy (Noisy)", "dropout", "training=self.training"),
        ("stats (BatchNorm1d)", "batch statistics", "track_running_stats=True"),
        ("gate (Gate)", "may branch", "blackbox=True"),
    ]:
        assert any(f.path == path and cause in f.cause and advice in f.advice for f in error.faults), (path, error)
        assert path in str(error)


@pytest.mark.parametrize("blackbox", [False, True])
@pytest.mark.parametrize("classes", [1, 3])
def test_node_level_outputs(blackbox, classes):
    model = net(pool=lambda x, _: x, finish=torch.squeeze, classes=classes)
    for batch in (batch_of(), batch_of()[0], batch_of((1, 1))):
        (fault,) = refusal(model, batch, blackbox=blackbox).faults
        assert "node-level" in fault.cause and "global_mean_pool" in fault.advice


def test_heterogeneous_graphs():
    graph = HeteroData()
    graph["atom"].x = torch.ones(2, 3)
    assert "to_homogeneous" in str(refusal(net(), graph))


@pytest.mark.parametrize("blackbox", [False, True])
@pytest.mark.parametrize(
    ("finish", "cause"),
    [(lambda z: (z, 2 * z), "logits alone"), (lambda z: {"z": z}, "logits alone"), (lambda z: z.argmax(1), "margin")],
)
def test_outputs_that_would_need_a_guess(finish, cause, blackbox):
    assert cause in str(refusal(net(finish=finish), blackbox=blackbox))


@pytest.mark.parametrize("blackbox", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        lambda x: x + 1e-12 * torch.randn_like(x),
        lambda x: x if torch.rand(()) > 1e-9 else -x,
        lambda x: x if random.random() > 1e-9 else -x,
        lambda x: x if np.random.rand() > 1e-9 else -x,
    ],
)
def test_randomness_that_seldom_shows(step, blackbox):
    assert "deterministic" in str(error := refusal(after_conv(step), blackbox=blackbox)) or "random" in str(error)


def test_attention_dropout_that_eval_does_not_reach():
    model = net(conv=gnn.GATConv(3, W, dropout=0.5))
    model.conv.train = lambda mode=True: None
    assert "conv (GATConv): has dropout" in str(refusal(model))


@pytest.mark.parametrize(
    "attach",
    [
        lambda conv: conv.register_forward_hook(lambda _, __, out: out.clamp(max=1e9)),
        lambda conv: conv.register_forward_hook(lambda _, __, out: out.clamp_(max=1e9).shape and None),
        lambda conv: conv.register_forward_pre_hook(lambda _, args: (args[0].clamp(max=1e9), args[1])),
        lambda conv: conv.register_message_forward_hook(lambda _, __, out: out.clamp(max=1e9)),
    ],
)
def test_hooks_that_change_values(attach):
    model = net(conv=gnn.GATConv(3, W))
    attach(model.conv)
    assert "hook" in str(refusal(model))


def test_a_hook_that_only_watches_and_a_subclass_that_only_configures_are_read():
    class Narrow(gnn.GCNConv):
        def __init__(self):
            super().__init__(3, W, improved=True)

    model, seen = net(conv=Narrow()), {}
    model.conv.register_forward_hook(lambda _, __, out: seen.update(conv=out.detach()))
    assert_lowers(model)


def test_the_edge_count_is_refused_only_under_flips():
    model = net(lambda m, d: m.conv(d.x, d.edge_index) * (1 if len(d.edge_index[0]) < 10**6 else -1))
    assert_lowers(model)
    assert "number of edges" in str(refusal(model, threat=Threat(flips=1)))
