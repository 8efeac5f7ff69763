"""DeepRobust's random baselines. They never ask the model, and take graphs of any size."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from pyg_bound.attacks.base import register_attack
from pyg_bound.attacks.deeprobust.driver import StructureAttack, unchecked
from pyg_bound.attacks.deeprobust.loader import load
from pyg_bound.attacks.deeprobust.victim import InapplicableError, Victim


@register_attack
@dataclass
class RandomFlips(StructureAttack):
    """DeepRobust's ``Random``, which flips pairs drawn uniformly."""

    name = "deeprobust.random"
    max_nodes = None

    def rewire(self, victim: Victim, budget: int) -> sp.spmatrix:
        attack = unchecked(load("graph.global_attack.random_attack").Random())
        attack.attack(victim.adjacency(), budget, type="flip")
        return attack.modified_adj


def _openings(labels: np.ndarray, adjacency: sp.spmatrix) -> int:
    """The number of pairs of unlike nodes that have no edge."""
    source, target = adjacency.nonzero()
    return int(len(labels) ** 2 - (np.bincount(labels) ** 2).sum() - (labels[source] != labels[target]).sum()) // 2


@register_attack
@dataclass
class DICE(StructureAttack):
    """DeepRobust's ``DICE``, which cuts edges between like nodes and joins unlike ones.

    A node's label is its largest feature. If that leaves nothing to join, the labels are two random halves.
    """

    name = "deeprobust.dice"
    max_nodes = None

    def rewire(self, victim: Victim, budget: int) -> sp.spmatrix:
        adjacency, labels = victim.adjacency().tolil(), victim.x.argmax(1).numpy()
        if not _openings(labels, adjacency):
            labels = np.random.permutation(victim.nnodes) % 2
        # It draws pairs until it has joined enough, and so for ever if there are too few.
        budget = min(budget, _openings(labels, adjacency))
        if not budget:
            raise InapplicableError("no unlike nodes are left to join")
        source, target = adjacency.nonzero()
        if not (labels[source] == labels[target]).any():
            # It crashes with nothing to cut, so it is lent a loop.
            adjacency[0, 0] = 1
        attack = unchecked(load("graph.global_attack.dice").DICE())
        attack.attack(adjacency, labels, budget)
        return attack.modified_adj
