"""Defenses, the training loop that they share, and their losses for use in a loop of your own."""

from pyg_bound.defenses import baselines, robust  # noqa: F401  (fill the registry)
from pyg_bound.defenses.base import DEFENSES, Defense, defend, register_defense
from pyg_bound.defenses.losses import AdversarialLoss, CertifiedLoss, DropEdgeLoss, Loss, SpectralLoss

__all__ = [
    "DEFENSES",
    "AdversarialLoss",
    "CertifiedLoss",
    "Defense",
    "DropEdgeLoss",
    "Loss",
    "SpectralLoss",
    "defend",
    "register_defense",
]
