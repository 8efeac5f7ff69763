"""Small seeded models and graphs for the tests of the lowering."""

import copy

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Batch

from pyg_bound import BoundHook, Threat, UnsupportedModelError
from pyg_bound.intake import read_graphs
from pyg_bound.lowering import lower
from tests.support.graphs import random_graph
from tests.support.zoo import Custom

W = 4


def batch_of(sizes=(5, 1, 7), **options):
    return Batch.from_data_list([random_graph(size, 3 * seed + 1, **options) for seed, size in enumerate(sizes)])


def with_attribute(batch, name, rows, *shape):
    graphs = batch.to_data_list()
    for graph in graphs:
        graph[name] = 0.5 + torch.rand(getattr(graph, rows), *shape, dtype=torch.float64)
    return Batch.from_data_list(graphs)


def net(body=None, finish=None, pool=gnn.global_mean_pool, classes=3, **modules):
    """``finish(head(pool(body(model, data))))``, where the body is by default one GCNConv."""

    def step(m, d):
        x = m.conv(d.x, d.edge_index) if body is None else body(m, d)
        out = m.head(pool(x, d.batch))
        return out if finish is None else finish(out)

    return Custom(step, **{"conv": gnn.GCNConv(3, W), "head": nn.Linear(W, classes), **modules}).double()


def after_conv(step, **options):
    """A model with ``step(x)`` between its convolution and its pooling."""
    return net(lambda m, d: step(m.conv(d.x, d.edge_index)), **options)


def certify(model, batch=None, threat=None, **options):
    hook = BoundHook(model, threat or Threat(eps=0.05), **{"attacks": [], "effort": "fast", **options})
    return hook(batch_of() if batch is None else batch)


def refusal(model, batch=None, threat=None, **options):
    with pytest.raises(UnsupportedModelError) as caught:
        certify(model, batch, threat, **options)
    return caught.value


def assert_lowers(model, batch=None, expected=None, **options):
    """The program gives the logits ``expected``, by default those of calling the model on the batch."""
    batch = batch_of() if batch is None else batch
    found = lower(model, batch, **options).logits(read_graphs(batch, Threat()))
    if expected is None:
        expected = copy.deepcopy(model).eval()(batch.clone())
    torch.testing.assert_close(found, expected.detach(), rtol=1e-9, atol=1e-9)
