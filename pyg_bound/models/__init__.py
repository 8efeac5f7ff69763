"""Graph classifiers: the paper's two models, plain baselines, and one built for certificates."""

from collections.abc import Callable
from functools import partial

from torch import nn

from pyg_bound.models.baselines import LAYERS, GraphClassifier
from pyg_bound.models.certifiable import Certifiable, Squeeze
from pyg_bound.models.paper import GCN, MPGNN

#: Built-in models by name, as functions of the numbers of features and classes.
MODELS: dict[str, Callable[[int, int], nn.Module]] = {
    **{layer: partial(GraphClassifier, layer=layer) for layer in LAYERS},
    "mpgnn": lambda features, classes: MPGNN(features, 32, classes, 3),
    "paper-gcn": lambda features, classes: GCN(features, 32, classes, 3),
}

__all__ = ["GCN", "MODELS", "MPGNN", "Certifiable", "GraphClassifier", "Squeeze"]
