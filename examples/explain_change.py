"""Attacks a graph classifier with up to eight edge flips, and asks which three of them carry the change."""

from pyg_bound import Threat
from pyg_bound.attacks import attack
from pyg_bound.datasets import load_dataset
from pyg_bound.defenses import Defense, defend
from pyg_bound.explain import explain_change

train, test = load_dataset("digits").split()
model = defend(Defense(epochs=8), train.graphs, Threat())

clean = test.graphs[0]
attacked = attack(model, clean, Threat(flips=8), "greedy")

explanation = explain_change(model, clean, attacked, size=3)
print(explanation)
explanation.plot().savefig("change.png")
