"""Which changed edges carry a change in prediction."""

from pyg_bound.explain.change.explaining import explain_change
from pyg_bound.explain.change.explanation import ChangeExplanation
from pyg_bound.explain.change.selection import EdgeSelection

__all__ = ["ChangeExplanation", "EdgeSelection", "explain_change"]
