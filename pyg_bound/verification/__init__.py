"""Proved lower bounds on each graph's robust margin."""

from pyg_bound.verification.features import feature_bound, quick_bounds, tighten
from pyg_bound.verification.verifier import Verifier

__all__ = ["Verifier", "feature_bound", "quick_bounds", "tighten"]
