"""Graph classifiers: the paper's two models, and plain baselines."""

from pyg_bound.models.baselines import LAYERS, GraphClassifier
from pyg_bound.models.paper import GCN, MPGNN

__all__ = ["GCN", "LAYERS", "MPGNN", "GraphClassifier"]
