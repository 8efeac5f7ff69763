"""Lemmas 1 to 3 of Liang, Yi, Wen and Jin (arXiv 2606.06293), measured on one graph."""

from pyg_bound.sensitivity.analysis import BlockSensitivity, Sensitivity, analyse
from pyg_bound.sensitivity.lowrank import LowRank
from pyg_bound.sensitivity.posterior import Posterior

__all__ = ["BlockSensitivity", "LowRank", "Posterior", "Sensitivity", "analyse"]
