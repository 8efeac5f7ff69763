"""How well a top-k saliency survives perturbation."""

from pyg_bound.explain.ranking.explanations import precision_at_k
from pyg_bound.explain.ranking.result import RankingThickness, Stability
from pyg_bound.explain.ranking.thickness import ranking_thickness, saliency

__all__ = ["RankingThickness", "Stability", "precision_at_k", "ranking_thickness", "saliency"]
