"""What a model remembers between passes, and settings that change after it was read."""

from argparse import Namespace
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Data

from pyg_bound import BoundHook, Threat
from tests.lowering.helpers import W, assert_lowers, batch_of, certify, net, refusal
from tests.support.zoo import Custom

#: Never reached by the graphs on which a model is compared with its program.
FAR = 1e6
OPTIONS = Namespace(limit=FAR)
CONFIG = ModuleType("config")


class Config:
    limit = FAR


@dataclass(slots=True)
class Slotted:
    limit: float = FAR


def centre_once(m, d):
    if m.memory is None:
        m.memory = d.x.mean(0)
    return m.conv(d.x - m.memory, d.edge_index)


def warm_up(m, d):
    m.memory += 1
    return m.conv(d.x if m.memory < 1000 else -d.x, d.edge_index)


def cache_by_size(m, d):
    return m.conv(d.x, m.memory.setdefault(d.x.shape, d.edge_index))


def cache_if_absent(m, d):
    if not hasattr(m, "centre"):
        m.centre = d.x.mean(0)
    return m.conv(d.x - m.centre, d.edge_index)


@pytest.mark.parametrize("blackbox", [False, True])
@pytest.mark.parametrize(
    ("body", "memory"), [(centre_once, None), (warm_up, 0), (cache_by_size, {}), (cache_if_absent, None)]
)
def test_state_that_a_later_pass_reads_is_refused(body, memory, blackbox):
    assert "from one forward pass to the next" in str(refusal(net(body, memory=memory), blackbox=blackbox))


def test_state_that_is_only_written_is_harmless():
    def body(m, d):
        m.calls += 1
        m.last = m.named["conv"] = m.conv(d.x, d.edge_index)
        m.log.append(m.last.norm())
        return m.last

    assert_lowers(net(body, calls=0, last=None, named={}, log=[]))


def test_a_layer_may_keep_its_messages():
    class Keeping(gnn.MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)

        def message(self, x_j):
            self.sent = 2 * x_j
            return self.sent

    assert_lowers(net(lambda m, d: m.keeping(m.conv(d.x, d.edge_index), d.edge_index), keeping=Keeping()))


@pytest.mark.parametrize(
    ("limit", "change"),
    [
        (lambda m: m.config["limit"], lambda m: m.config.update(limit=3.0)),
        (lambda m: m.args.limit, lambda m: setattr(m.args, "limit", 3.0)),
        (lambda m: m.array[0], lambda m: m.array.fill(3.0)),
        (lambda m: OPTIONS.limit, lambda m: setattr(OPTIONS, "limit", 3.0)),
        (lambda m: CONFIG.limit, lambda m: setattr(CONFIG, "limit", 3.0)),
        (lambda m: Config.limit, lambda m: setattr(Config, "limit", 3.0)),
        (lambda m: m.instance.limit, lambda m: setattr(Config, "limit", 3.0)),
        (lambda m: m.slotted.limit, lambda m: setattr(m.slotted, "limit", 3.0)),
        (lambda m: m.data.limit, lambda m: setattr(m.data, "limit", 3.0)),
    ],
)
def test_a_changed_setting_is_followed(limit, change, monkeypatch):
    for holder in (OPTIONS, CONFIG, Config):
        monkeypatch.setattr(holder, "limit", FAR, raising=False)
    held = {"config": {"limit": FAR}, "args": Namespace(limit=FAR), "array": np.array([FAR])}
    held |= {"instance": Config(), "slotted": Slotted(), "data": Data(limit=FAR)}
    model = net(lambda m, d: m.conv(d.x.clamp(max=limit(m)), d.edge_index), **held)
    hook = BoundHook(model, Threat(eps=5.0), attacks=[], effort="fast")
    before = hook(batch_of()).certified_margin
    change(model)
    after = hook(batch_of()).certified_margin
    assert torch.equal(after, certify(model, threat=hook.threat).certified_margin)
    assert not torch.equal(after, before)


@pytest.mark.parametrize("changed", ["instance", "class", "global"])
def test_a_black_box_may_not_change_within_an_accumulation(changed, monkeypatch):
    class Clipped(Custom):
        shared = FAR

        def forward(self, data):
            self.calls += 1
            self.last = self.inner(data)
            return self.last.clamp(max=min(self.own, self.shared, OPTIONS.limit))

        def log(self):
            logs.append(self.outputs.append(self.last))

    logs = []
    monkeypatch.setattr(OPTIONS, "limit", FAR)
    model = Clipped(None, inner=net(), own=FAR, calls=0, outputs=[])
    hook = BoundHook(model, Threat(), blackbox=True)
    for _ in range(2):
        hook.update(batch_of())
        model(batch_of())
        model.log()
    assert hook.compute().num_graphs == 6
    setattr(*{"instance": (model, "own"), "class": (Clipped, "shared"), "global": (OPTIONS, "limit")}[changed], FAR / 2)
    with pytest.raises(RuntimeError, match="in the middle of an accumulation"):
        hook.compute()


def two_heads():
    torch.manual_seed(0)
    heads = nn.ModuleList([nn.Linear(W, W), nn.Linear(W, W)])
    model = net(lambda m, d: m.finish(m, m.conv(d.x, d.edge_index)), heads=heads, chosen=heads[0])
    model.own, model.tail = nn.Linear(W, W).double(), nn.Sequential(*heads)
    model.own.bias, model.listed, model.method = heads[0].bias, [heads[0]], heads[0].forward
    model.hidden = [nn.Sequential(nn.LeakyReLU(0.5))]
    return model


@pytest.mark.parametrize(
    ("finish", "change"),
    [
        (lambda m, x: m.chosen(x), lambda m: setattr(m, "chosen", m.heads[1])),
        (lambda m, x: m.own(x), lambda m: setattr(m.own, "bias", m.heads[1].bias)),
        (lambda m, x: m.tail(x), lambda m: m.tail.append(m.heads[0])),
        (lambda m, x: m.listed[0](x), lambda m: m.listed.insert(0, m.heads[1]) or m.listed.pop()),
        (lambda m, x: m.method(x), lambda m: setattr(m, "method", m.heads[1].forward)),
        (lambda m, x: m.hidden[0](x), lambda m: setattr(m.hidden[0][0], "negative_slope", 0.1)),
        (lambda m, x: m.hidden[0](x), lambda m: m.hidden[0].register_forward_hook(lambda *values: -values[-1])),
    ],
    ids=["layer", "weight", "repeat", "list", "method", "unregistered", "its hook"],
)
def test_a_name_that_points_elsewhere_is_followed(finish, change):
    model = two_heads()
    model.finish = finish
    hook = BoundHook(model, Threat(eps=0.05), attacks=[], effort="fast")
    before = hook(batch_of()).clean_margin
    change(model)
    after = hook(batch_of()).clean_margin
    assert torch.equal(after, certify(model).clean_margin) and not torch.equal(after, before)


def test_the_hooks_name_tells_which_head_is_chosen():
    hook = BoundHook(model := two_heads(), Threat())
    before, model.chosen = repr(hook), model.heads[1]
    assert repr(hook) != before


def test_forward_kwargs_stay_as_they_were_given():
    class Scaled(Custom):
        def forward(self, data, scale):
            return scale * self.inner(data)

    model, given = Scaled(None, inner=net()), {"scale": 1.0}
    hook = BoundHook(model, Threat(), forward_kwargs=given)
    given["scale"] = -1.0
    assert torch.equal(hook(batch_of()).clean_margin, certify(model.inner).clean_margin)
