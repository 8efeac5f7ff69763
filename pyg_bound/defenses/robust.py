"""Defenses that change the training loss."""

from dataclasses import dataclass

from torch import nn

from pyg_bound.attacks import Attack
from pyg_bound.defenses.base import Defense, register_defense
from pyg_bound.defenses.losses import AdversarialLoss, CertifiedLoss, DropEdgeLoss, Loss, SpectralLoss
from pyg_bound.models import Certifiable, GraphClassifier
from pyg_bound.program.graphs import Graphs
from pyg_bound.threat import Threat

#: A default architecture depends on the graphs only through which of these describes their features.
FEATURE_KINDS = ("one-hot", "mostly binary", "other")
#: Beyond this ε, squeezing would leave too little of the range between 0 and 1.
_MAX_SQUEEZED_EPS = 0.4


def feature_kind(graphs: Graphs) -> str:
    x = graphs.features
    binary = (x == 0) | (x == 1)
    if bool(binary.all()) and bool((x.sum(1) <= 1).all()):
        return "one-hot"
    return "mostly binary" if bool(((x >= 0) & (x <= 1)).all()) and float(binary.float().mean()) > 0.5 else "other"


@register_defense
@dataclass
class Certified(Defense):
    """Training on the verifier's lower bound.

    Args:
        clean_share, flips, bounded, sampled_flips: As in :class:`CertifiedLoss`.
        width, depth, head_width, additive, smoothing: Of :class:`~pyg_bound.models.Certifiable`. By default it passes
            messages only where neither the edges nor the squeezed features can move.
        squeeze: Put :class:`~pyg_bound.models.Squeeze` in front where the features suit it.
    """

    name = "certified"
    learning_rate: float = 0.007
    batch_size: int = 64
    anneal: bool = True
    warm_up: tuple[float, float] = (0.7, 0.85)
    clean_share: float = 0.1
    flips: str = "relaxed"
    bounded: bool = False
    sampled_flips: float = 0.0
    width: int | None = None
    depth: int | None = None
    head_width: int = 128
    additive: bool = False
    smoothing: float = 0.0
    squeeze: bool = True

    def architecture(self, graphs: Graphs, classes: int, threat: Threat) -> nn.Module:
        kind = feature_kind(graphs)
        slack = 1.1 * threat.eps if self.squeeze and kind != "other" and threat.eps < _MAX_SQUEEZED_EPS else 0.0
        unmoved = not threat.flips and (not threat.eps or (slack > 0 and kind == "one-hot"))
        depth = 3 * unmoved if self.depth is None else self.depth
        # On one-hot rows a node-wise layer computes nothing that the counts do not hold.
        width = (32 if depth else 0 if kind == "one-hot" else 64) if self.width is None else self.width
        shape = (width, depth, self.head_width, slack, self.additive, self.smoothing)
        return Certifiable(graphs.features.size(1), classes, *shape)

    def loss(self, model: nn.Module, threat: Threat, num_graphs: int) -> Loss:
        return CertifiedLoss(model, threat, self.clean_share, self.flips, self.bounded, self.sampled_flips)


@register_defense
@dataclass
class Adversarial(Defense):
    """Training on attacked graphs (Madry et al. 2018). The default attacks suit the threat."""

    name = "adversarial"
    anneal: bool = True
    attacks: tuple[str | Attack, ...] | None = None
    clean_share: float = 0.2

    def loss(self, model: nn.Module, threat: Threat, num_graphs: int) -> Loss:
        return AdversarialLoss(model, threat, self.attacks, self.clean_share)


@register_defense
@dataclass
class Spectral(Defense):
    """The paper's design advice: a penalty on the bound's own complexity term, on a narrow model."""

    name = "spectral"
    anneal: bool = True
    weight: float = 0.1

    def architecture(self, graphs: Graphs, classes: int, threat: Threat) -> nn.Module:
        return GraphClassifier(graphs.features.size(1), classes, width=8)

    def loss(self, model: nn.Module, threat: Threat, num_graphs: int) -> Loss:
        return SpectralLoss(model, threat, num_graphs, self.weight)


@register_defense
@dataclass
class DropEdge(Defense):
    """Training with edges dropped at random."""

    name = "dropedge"
    ignores_threat = True
    rate: float = 0.2

    def loss(self, model: nn.Module, threat: Threat, num_graphs: int) -> Loss:
        return DropEdgeLoss(model, self.rate)
