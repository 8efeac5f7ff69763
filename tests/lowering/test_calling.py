"""How models are called, what they may return, and that they are left alone."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn

from pyg_bound import BoundHook, Threat
from tests.lowering.helpers import W, assert_lowers, batch_of, certify, net, refusal
from tests.support.graphs import build


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = gnn.GCNConv(3, W).double(), nn.Linear(W, 3).double()

    def run(self, x, edge_index, batch, size=None):
        return self.head(gnn.global_add_pool(self.conv(x, edge_index).relu(), batch, size))


FORWARDS = {
    "other names": lambda self, h, links, owner: self.run(h, links, owner),
    "other order": lambda self, batch, x, edge_index: self.run(x, edge_index, batch),
    "optional": lambda self, x, edge_index, edge_weight=None, batch=None: self.run(x, edge_index, batch),
    "keyword only": lambda self, x, edge_index, *, batch: self.run(x, edge_index, batch),
    "batch_size": lambda self, x, edge_index, batch, batch_size: self.run(x, edge_index, batch, batch_size),
    "starred": lambda self, *args: self.run(*args),
    "data called batch": lambda self, batch: self.run(batch.x, batch.edge_index, batch.batch, batch.num_graphs),
    "data and options": lambda self, data, batch=None: self.run(data.x, data.edge_index, data.batch),
    "inference mode": torch.inference_mode()(lambda self, d: self.run(d.x, d.edge_index, d.batch).softmax(-1)),
    "auxiliary loss": lambda self, d: (out := self.run(d.x, d.edge_index, d.batch), out.square().mean(), None),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_signatures(name):
    model, batch = type("Model", (Base,), {"forward": FORWARDS[name]})(), batch_of()
    assert_lowers(model, batch, model.run(batch.x, batch.edge_index, batch.batch))


def test_extra_arguments():
    class Tempered(Base):
        def forward(self, x, edge_index, batch, temperature):
            return self.run(x, edge_index, batch) / temperature

    model, batch = Tempered(), batch_of()
    assert "forward_kwargs={'temperature'" in str(refusal(model))
    expected = model(batch.x, batch.edge_index, batch.batch, 4.0)
    assert_lowers(model, batch, expected, forward_kwargs={"temperature": 4.0})


@pytest.mark.parametrize(
    ("classes", "finish"),
    [
        (3, lambda z: z.softmax(1)),
        (3, lambda z: F.log_softmax(z, dim=-1)),
        (3, lambda z: z.log_softmax(-1).exp()),
        (3, lambda z: z.softmax(-1).log()),
        (3, lambda z: z.log_softmax(-1).log_softmax(-1)),
        (3, torch.squeeze),
        (3, lambda z: z.squeeze().log_softmax(dim=1)),
        (1, torch.squeeze),
        (1, lambda z: z.view(-1).sigmoid()),
        (1, lambda z: z.sigmoid().squeeze()),
        (1, lambda z: z.sigmoid().log()),
        (1, F.logsigmoid),
    ],
)
@pytest.mark.parametrize("blackbox", [False, True])
def test_margins_are_those_of_the_logits(classes, finish, blackbox):
    plain, model = net(classes=classes), net(finish=finish, classes=classes)
    model.load_state_dict(plain.state_dict())
    for batch in (batch_of(), batch_of()[0]):
        found = certify(model, batch, Threat(), blackbox=blackbox).certified_margin
        torch.testing.assert_close(found, certify(plain, batch, Threat()).certified_margin)


def test_a_squeeze_in_a_model_that_reads_sizes_works_on_one_graph():
    model = net(lambda m, d: m.conv(d.x, d.edge_index).view(len(d.x), -1), lambda z: z.squeeze().log_softmax(-1))
    torch.testing.assert_close(certify(model, batch_of()[0]).certified_margin, certify(model).certified_margin[:1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_narrow_floats_are_read_as_real_numbers(dtype):
    model, batch = build("residual").to(dtype), batch_of()
    batch.x = batch.x.to(dtype)
    found = certify(model, batch).certified_margin
    batch.x = batch.x.double()
    assert torch.equal(found, certify(copy.deepcopy(model).double(), batch).certified_margin)


def test_compiled_models_and_parts():
    model = build("gcn")
    expected = certify(model).certified_margin
    assert torch.equal(certify(torch.compile(model)).certified_margin, expected)
    model.head = torch.compile(model.head)
    assert torch.equal(certify(model).certified_margin, expected)
    model.forward = torch.compile(model.forward)
    assert torch.equal(certify(model).certified_margin, expected)


def test_everything_made_under_inference_mode():
    expected = certify(build("gin")).certified_margin
    with torch.inference_mode():
        assert torch.equal(certify(build("gin"), batch_of()).certified_margin, expected)


@pytest.mark.parametrize("blackbox", [False, True])
@pytest.mark.parametrize("name", ["residual", "sequential"])
def test_the_model_and_the_global_generators_are_untouched(name, blackbox):
    model, batch = build(name).train(), batch_of()
    expected = certify(copy.deepcopy(model).eval(), batch, blackbox=blackbox).clean_margin
    weights = copy.deepcopy(model.state_dict())
    states = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2], torch.get_rng_state()
    assert torch.equal(certify(model, batch, blackbox=blackbox).clean_margin, expected)
    assert states[:3] == (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2])
    assert torch.equal(states[3], torch.get_rng_state())
    assert all(module.training for module in model.modules())
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("blackbox", [False, True])
def test_a_lambda_that_closes_over_the_model_runs_on_the_copy(blackbox):
    class Closing(Base):
        def __init__(self):
            super().__init__()
            self.norm, self.seen = nn.BatchNorm1d(3).double(), []
            self.last = lambda out: self.norm(out)
            self.conv.register_forward_hook(lambda _, __, out: self.seen.append(out))

        def forward(self, data):
            return self.last(self.run(data.x, data.edge_index, data.batch))

    model = Closing()
    assert certify(model, threat=Threat(), blackbox=blackbox).certified_margin.isfinite().all()
    assert (int(model.norm.num_batches_tracked), model.seen) == (0, [])


def test_an_unchanged_model_is_read_once():
    model = build("stock-gat")
    hook = model.hook = BoundHook(model, Threat(eps=0.1), attacks=[], effort="fast")
    first = hook.read(batch_of())[0]
    hook.update(batch_of())
    model.train()
    assert hook.read(batch_of())[0] is first
