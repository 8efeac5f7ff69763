"""Defenses that change the training loss."""

from dataclasses import dataclass

from torch import nn

from pyg_bound.attacks import Attack
from pyg_bound.defenses.base import Defense, register_defense
from pyg_bound.defenses.losses import AdversarialLoss, CertifiedLoss, DropEdgeLoss, Loss, SpectralLoss
from pyg_bound.models import Certifiable, GraphClassifier
from pyg_bound.program.graphs import Graphs
from pyg_bound.threat import Threat


def squeeze_slack(graphs: Graphs, threat: Threat) -> float:
    """The slack for :class:`~pyg_bound.models.Squeeze`, or 0 unless the features are in [0, 1] and mostly 0 or 1."""
    x = graphs.features
    suits = 0 < threat.eps < 0.4 and bool(((x >= 0) & (x <= 1)).all()) and float((x == x.round()).float().mean()) > 0.5
    return 1.1 * threat.eps if suits else 0.0


@register_defense
@dataclass
class Certified(Defense):
    """Training on the verifier's lower bound.

    Args:
        width, depth, head_width: Of the default architecture. The depth is by default chosen for the threat.
        squeeze: Put :class:`~pyg_bound.models.Squeeze` in front where the features suit it.
    """

    name = "certified"
    anneal: bool = True
    clean_share: float = 0.1
    flips: str = "relaxed"
    bounded: bool = False
    sampled_flips: float = 0.0
    width: int = 32
    depth: int | None = None
    head_width: int = 128
    additive: bool = False
    squeeze: bool = True

    def architecture(self, graphs: Graphs, classes: int, threat: Threat) -> nn.Module:
        slack = squeeze_slack(graphs, threat) if self.squeeze else 0.0
        return Certifiable(
            graphs.features.size(1), classes, self.width, self.depth or 0, self.head_width, slack, self.additive
        )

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
