"""DeepRobust's image attacks on node features: each node is one image, in its own ℓ2 ball."""

from abc import abstractmethod
from collections import deque
from dataclasses import dataclass
from functools import cache
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyg_bound.attacks.base import Attack, Task, project, register_attack
from pyg_bound.attacks.deeprobust.loader import Overlay, adapted, ignore, quietly
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.segments import take
from pyg_bound.randomness import private_randomness

#: An image is grey plus its node's perturbation, scaled so that the ball lies within the range [0, 1].
_GREY, _RADIUS = 0.5, 0.25


class _NoGradientError(Exception):
    pass


def _lengths(images: Tensor) -> Tensor:
    lengths = torch.linalg.vector_norm(images, dim=tuple(range(1, images.dim())), keepdim=True)
    return lengths.clamp(min=torch.finfo(images.dtype).tiny)


@cache
def _pgd() -> ModuleType:
    # Its ℓ2 step takes one norm over the whole batch, which would put all nodes in one ball.
    return adapted("image.attack.pgd", torch=Overlay(torch, norm=_lengths))


@cache
def _fgsm() -> ModuleType:
    # It builds an optimiser that it never steps, and building one imports torch's compiler.
    unused = SimpleNamespace(SGD=lambda *args, **kwargs: SimpleNamespace(zero_grad=ignore))
    return adapted("image.attack.fgsm", optim=unused)


class _Classifier(nn.Module):
    """Puts an image in class 0 while its graph is classified correctly, with the gradient of that margin."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        # PGD asks about each point three times.
        self.recent: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=2)

    def graphs(self, images: Tensor) -> Graphs:
        origin, eps = self.task.clean.features, self.task.eps
        # FGSM gives NaN for a node without gradient.
        delta = (images.detach().flatten(1).to(origin) - _GREY).nan_to_num(0, 0, 0) * (eps / _RADIUS)
        return self.task.worst.with_x(origin + project(delta, eps))

    def _linearised(self, images: Tensor) -> tuple[Tensor, Tensor]:
        for seen, margin, slope in self.recent:
            if torch.equal(seen, images):
                return margin, slope
        graphs = self.graphs(images)
        x = graphs.features.requires_grad_()
        margin = self.task.margins(graphs)
        if not margin.requires_grad:
            raise _NoGradientError
        slope = torch.autograd.grad(margin.sum(), x, materialize_grads=True)[0].nan_to_num(0, 0, 0)
        # Only the sign is passed on, since a wide margin would saturate the cross-entropy.
        self.recent.append((images.clone(), take(margin.detach().sign(), graphs.batch).cpu(), slope.cpu()))
        return self.recent[-1][1:]

    def forward(self, images: Tensor) -> Tensor:
        side, slope = self._linearised(images.detach())
        rows = images.flatten(1).double()
        # The loss is a mean, so without this the batch's size would show in the float32 rounding.
        rows.register_hook(lambda gradient: gradient / _lengths(gradient))
        return F.pad((side + ((rows - rows.detach()) * slope).sum(1))[:, None], (0, 1))


class _ImageAttack(Attack):
    moves_features = True

    @abstractmethod
    def generate(self, classifier: nn.Module, images: Tensor, labels: Tensor) -> Tensor: ...

    def perturb(self, task: Task) -> Graphs:
        nodes, width = task.clean.features.shape
        classifier = _Classifier(task)
        images = torch.full((nodes, 1, 1, width), _GREY, dtype=torch.float32)
        try:
            # PGD draws a random start, though its ℓ2 mode makes no use of it.
            with quietly(), private_randomness(0), torch.enable_grad():
                found = self.generate(classifier, images, torch.zeros(nodes, dtype=torch.long))
        except _NoGradientError:
            task.fail_where(task.clean.sizes > 0, "the model has no gradient with respect to its features")
            return task.worst
        return classifier.graphs(found)


@register_attack
@dataclass
class ImagePGD(_ImageAttack):
    """DeepRobust's ℓ2 ``PGD``. ``step_size`` is in units of ε."""

    name = "deeprobust.pgd"
    steps: int = 5
    step_size: float = 1.0

    def generate(self, classifier: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        settings = {"epsilon": _RADIUS, "num_steps": self.steps, "step_size": self.step_size * _RADIUS}
        return _pgd().PGD(classifier, device="cpu").generate(images, labels, bound="l2", **settings)


@register_attack
@dataclass
class ImageFGSM(_ImageAttack):
    """DeepRobust's ℓ2 ``FGSM``."""

    name = "deeprobust.fgsm"

    def generate(self, classifier: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return _fgsm().FGSM(classifier, device="cpu").generate(images, labels, epsilon=_RADIUS, order=2)
