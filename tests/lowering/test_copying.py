"""The private copy is the user's model in eval mode, or the model is refused."""

import copy
import threading
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from pyg_bound import BoundHook, Threat
from tests.lowering.helpers import assert_lowers, batch_of, certify, net, refusal
from tests.support.zoo import Custom

BOXES = pytest.mark.parametrize("blackbox", [False, True])
ORIGINAL = None
ACTIVATIONS = {}


class Dropping(Custom):
    def __getstate__(self):
        return {**super().__getstate__(), "dropped": None}


@BOXES
def test_dropping_what_the_forward_reads_is_refused(blackbox):
    model = Dropping(lambda m, d: (m.dropped or torch.clone)(m.inner(d)), inner=net(), dropped=torch.neg)
    assert "reads 'dropped', which a deep copy does not keep" in str(refusal(model, blackbox=blackbox))


def test_dropping_what_it_does_not_read_is_harmless():
    assert_lowers(Dropping(lambda m, d: m.inner(d), inner=net(), dropped=threading.Lock()))


@BOXES
@pytest.mark.parametrize(
    ("rebuild", "cause"),
    [
        (lambda m: Custom(m.step, inner=m.inner, sign=m.sign), "shares layers or weights"),
        (lambda m: Custom(m.step, inner=net(), sign=m.sign), "other weights"),
        (lambda m: type(m)(m.step, inner=copy.deepcopy(m.inner), sign=1), "reads 'sign'"),
    ],
)
def test_a_deep_copy_that_is_none_is_refused(rebuild, cause, blackbox):
    kind = type("Rebuilt", (Custom,), {"__deepcopy__": lambda self, memo: rebuild(self)})
    model = kind(lambda m, d: m.sign * m.inner(d), inner=net().float(), sign=-1)
    assert cause in str(refusal(model, blackbox=blackbox))
    assert all(weight.dtype == torch.float32 and weight.requires_grad for weight in model.parameters())


def nested(model):
    def inner():
        return model

    return lambda: inner()


@pytest.mark.parametrize("refer", [weakref.ref, lambda m: lambda m=m: m, lambda m: lambda *, m=m: m, nested])
def test_a_reference_to_the_model_leads_to_the_copy(refer):
    model = Custom(lambda m, d: -m.inner(d) if m.itself().training else m.inner(d), inner=net())
    model.itself = refer(model)
    assert_lowers(model.train(), expected=model.inner(batch_of()))


def test_a_model_in_eval_mode_is_taken_as_it_stands():
    class Fusing(Custom):
        def train(self, mode=True):
            self.fused = self.shift.detach().clone()
            return super().train(mode)

    model = Fusing(lambda m, d: m.inner(d) + m.fused, inner=net(), shift=nn.Parameter(torch.zeros(3))).eval()
    model.shift.data += torch.arange(3)
    assert torch.equal(certify(model).clean_margin, certify(model.inner).clean_margin)


def test_a_plain_function_still_equals_itself():
    def leaky(x, slope=0.1):
        return x.maximum(slope * x)

    assert_lowers(Custom(lambda m, d: m.inner(d) if m.act == leaky else -m.inner(d), inner=net(), act=leaky))


@pytest.mark.parametrize("decorate", [torch.no_grad(), partial(torch.compile, backend="eager"), torch.compiler.disable])
def test_a_decorated_stock_forward_runs_on_the_copy(decorate):
    model = net(head=nn.Sequential(nn.Dropout(1.0), nn.Linear(4, 3)))
    expected = certify(model, blackbox=True).clean_margin
    model.head.forward = decorate(model.head.forward)
    assert torch.equal(certify(model.train(), blackbox=True).clean_margin, expected)


def test_reaching_the_original_through_a_global_is_refused(monkeypatch):
    model = Custom(lambda m, d: ORIGINAL.inner(d), inner=net())
    monkeypatch.setitem(globals(), "ORIGINAL", model)
    assert "reads 'step'" in str(refusal(model, blackbox=True))


@pytest.mark.parametrize("kind", [Custom, Dropping])
def test_settings_that_copying_rearranges_are_kept(kind):
    config = {"path": Path("runs") / "a", "set": {3, 11}, "ragged": np.array([[1], [1, 2]], dtype=object), "scale": 2}
    assert str(config["path"])
    assert_lowers(kind(lambda m, d: m.config["scale"] * m.inner(d), inner=net(), config=config))


def test_a_hook_may_collect_activations_by_module():
    model, batch = net(), batch_of((5,))
    model.conv.register_forward_hook(lambda module, _, output: ACTIVATIONS.update({module: 0, "last": output.detach()}))
    hook = BoundHook(model, Threat(), blackbox=True)
    for _ in range(3):
        model(batch)
        hook.update(batch)
    assert hook.compute().num_graphs == 3


@pytest.mark.parametrize("default", [torch.device("cpu"), [0]], ids=str)
def test_a_function_with_any_default_still_equals_itself(default, monkeypatch):
    def act(x, option=default):
        return x

    monkeypatch.setitem(globals(), "ORIGINAL", act)
    assert_lowers(Custom(lambda m, d: m.inner(d) if m.act == ORIGINAL else -m.inner(d), inner=net(), act=act))


@BOXES
def test_a_method_that_names_what_the_copy_replaced_is_refused(blackbox, monkeypatch):
    class ByMode(Custom):
        @torch.no_grad()
        def forward(self, data):
            return -self.inner(data) if ORIGINAL.training else self.inner(data)

    class ByFunction(Custom):
        def forward(self, data):
            return self.inner(data) if self.step == ORIGINAL else -self.inner(data)

    log = []
    by_mode, by_function = ByMode(None, inner=net()), ByFunction(lambda: log, inner=net())
    for model, original in ((by_mode, by_mode), (by_function, by_function.step)):
        monkeypatch.setitem(globals(), "ORIGINAL", original)
        assert "through a global" in str(refusal(model, blackbox=blackbox))


def test_a_method_that_the_forward_never_calls_may_name_the_model(monkeypatch):
    class Fitting(Custom):
        def fit(self):
            ORIGINAL.train()

    monkeypatch.setitem(globals(), "ORIGINAL", Fitting(lambda m, d: m.inner(d), inner=net()))
    assert_lowers(ORIGINAL)


def test_a_hook_that_names_the_model_is_refused(monkeypatch):
    monkeypatch.setitem(globals(), "ORIGINAL", net())
    ORIGINAL.head.register_forward_hook(lambda *values: None if ORIGINAL.training else -values[-1])
    assert "reads '_forward_hooks'" in str(refusal(ORIGINAL, blackbox=True))
