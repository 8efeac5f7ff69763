"""Trains a GIN with and without r2et, and attacks the four edges that best explain each prediction."""

from functools import partial

from torch import nn
from torch_geometric.data import Batch

from pyg_bound import Threat
from pyg_bound.datasets import load_dataset
from pyg_bound.defenses import DEFENSES, defend
from pyg_bound.explain import ranking_thickness
from pyg_bound.models import GraphClassifier

digits = load_dataset("digits")
zeros_and_ones = [graph for graph in digits.graphs if graph.y < 2]
train, test = zeros_and_ones[:32], Batch.from_data_list(zeros_and_ones[32:48])
build = partial(GraphClassifier, digits.num_features, 2, "gin", width=16, activation=nn.Softplus(beta=5))

for name in ("none", "r2et"):
    model = defend(DEFENSES[name](epochs=60, learning_rate=0.02, anneal=True), train, Threat(), build)
    result = ranking_thickness(model, test, k=4, eps=0.3, steps=10, restarts=0)
    print(f"{name}: accuracy {(result.explanation.target == test.y).float().mean():.0%}\n{result}\n")
