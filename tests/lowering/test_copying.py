"""The private copy is the user's model in eval mode, or the model is refused."""

import copy
import threading
import weakref

import pytest
import torch
from torch import nn

from tests.lowering.helpers import assert_lowers, batch_of, certify, net, refusal
from tests.support.zoo import Custom

BOXES = pytest.mark.parametrize("blackbox", [False, True])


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
