"""Defenses, the training loop that they share, and their losses for use in a loop of your own."""

from pyg_bound.defenses import aggregation, baselines, preprocessing, robust, self_certified, voting  # noqa: F401
from pyg_bound.defenses.base import DEFENSES, Defense, defend, register_defense
from pyg_bound.defenses.losses import AdversarialLoss, CertifiedLoss, DropEdgeLoss, Loss, SpectralLoss
from pyg_bound.defenses.r2et import R2ETLoss
from pyg_bound.defenses.weights import load_weights, save_weights

__all__ = [
    "DEFENSES",
    "AdversarialLoss",
    "CertifiedLoss",
    "Defense",
    "DropEdgeLoss",
    "Loss",
    "R2ETLoss",
    "SpectralLoss",
    "defend",
    "load_weights",
    "register_defense",
    "save_weights",
]
