"""Why a prediction changed, and how stable an explanation is."""

from pyg_bound.explain.change import ChangeExplanation, EdgeSelection, explain_change
from pyg_bound.explain.ranking import RankingThickness, Stability, precision_at_k, ranking_thickness, saliency

__all__ = [
    "ChangeExplanation",
    "EdgeSelection",
    "RankingThickness",
    "Stability",
    "explain_change",
    "precision_at_k",
    "ranking_thickness",
    "saliency",
]
