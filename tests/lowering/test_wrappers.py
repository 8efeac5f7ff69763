"""Leaving out a wrapper never leaves out a step of the model."""

import copy
from functools import partial, wraps

import pytest
import torch
from torch import nn

from pyg_bound import BoundHook, Threat
from tests.lowering.helpers import assert_lowers, batch_of, certify, net, refusal
from tests.support.zoo import Custom

compiled = partial(torch.compile, backend="eager")


def negated(function):
    return wraps(function)(lambda *args, **kwargs: -function(*args, **kwargs))


@pytest.mark.parametrize("blackbox", [False, True])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
@pytest.mark.parametrize("wrap", [compiled, nn.DataParallel])
def test_a_hook_on_a_wrapper_is_refused(wrap, register, blackbox):
    model = wrap(net())
    getattr(model, register)(lambda *values: -values[-1])
    assert "wrapper with a forward hook" in str(refusal(model, blackbox=blackbox))


def test_a_hook_on_a_compiled_layer_is_refused():
    model = net()
    model.head = compiled(model.head)
    model.head.register_forward_hook(lambda *values: -values[-1])
    assert "head (OptimizedModule): is a wrapper" in str(refusal(model))


def test_a_wrappers_own_forward_is_refused():
    class Shifted(nn.DataParallel):
        @torch.no_grad()
        def forward(self, data):
            return super().forward(data) - 1

    class Called(nn.DataParallel):
        __call__ = negated(nn.DataParallel.__call__)

    class Compiled(nn.DataParallel):
        forward = compiled(lambda self, data: -self.module(data))

    class Switching(nn.DataParallel):
        def train(self, mode=True):
            self.module.head.bias.data.neg_()

    patched, recompiled = compiled(net()), compiled(net())
    patched.forward, recompiled.forward = negated(patched.forward), compiled(lambda data: -patched(data))
    for model in (patched, recompiled, *(kind(net()) for kind in (Shifted, Called, Compiled, Switching))):
        assert "of its own" in str(refusal(model))


@pytest.mark.parametrize("wrap", [nn.DataParallel, type("Own", (nn.DataParallel,), {})])
def test_a_wrappers_module_is_followed(wrap):
    model, other = wrap(net()), net()
    hook = BoundHook(model, Threat(), example=batch_of())
    model.module = other
    for each in (hook, copy.deepcopy(hook)):
        assert torch.equal(each(batch_of()).clean_margin, certify(other).clean_margin)


@pytest.mark.parametrize(("decorate", "sign"), [(lambda forward: forward, 1), (negated, -1), (torch.no_grad(), 1)])
def test_a_decorator_around_a_compiled_forward_stays(decorate, sign):
    class Decorated(Custom):
        @decorate
        @compiled
        def forward(self, data):
            return self.inner(data)

    model = Decorated(None, inner=net())
    assert_lowers(model, expected=sign * model.inner(batch_of()))


def test_a_compiled_forward_keeps_its_owner():
    model = net(other=net())
    model.forward = compiled(model.other.forward)
    assert_lowers(model, expected=model.other(batch_of()))


def test_a_model_may_call_a_compiled_function():
    model, halved = net(), compiled(lambda logits: logits / 2)
    assert_lowers(Custom(lambda m, d: halved(m.inner(d)), inner=model), expected=model(batch_of()) / 2)
    assert torch._dynamo.eval_frame._stance.stance == "default"


def test_a_compiled_step_may_call_the_hook():
    hook, batch = BoundHook(net(), Threat(0.05), held_out=True), batch_of()

    def step():
        hook.reset()
        hook.update(batch)
        return hook.compute().certified_margin, hook(batch).certified_margin

    assert all(map(torch.equal, compiled(step)(), step()))
