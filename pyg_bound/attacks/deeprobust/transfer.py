"""DeepRobust's attacks on a node GCN of their own, whose flips are then tried on the model."""

from dataclasses import dataclass
from functools import cache
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from pyg_bound.attacks.base import register_attack
from pyg_bound.attacks.deeprobust.driver import MAX_STEPWISE_FLIPS, StructureAttack
from pyg_bound.attacks.deeprobust.loader import adapted, load
from pyg_bound.attacks.deeprobust.victim import InapplicableError, Victim

#: Forward passes spent on fitting Nettack's linear model.
_PROBES = 32


@register_attack
@dataclass
class Metattack(StructureAttack):
    """DeepRobust's ``Metattack``. For each flip it trains its GCN for ``steps`` steps on every other node."""

    name = "deeprobust.metattack"
    max_flips = MAX_STEPWISE_FLIPS
    steps: int = 50

    def rewire(self, victim: Victim, budget: int) -> Tensor:
        attack = load("graph.global_attack.mettack").Metattack(victim, victim.nnodes, train_iters=self.steps)
        nodes = torch.arange(victim.nnodes)
        # Its test of the degree distribution crashes, and is no part of the threat.
        attack.attack(victim.x, victim.dense(), victim.labels, nodes[::2], nodes[1::2], budget, ll_constraint=False)
        return attack.modified_adj


@cache
def _nettack() -> ModuleType:
    # On a small graph its test of the degree distribution rejects every flip, or gives NaN.
    return adapted("graph.targeted_attack.nettack", filter_chisquare=lambda ratios, cutoff: np.ones(len(ratios), bool))


def _linear_fit(victim: Victim) -> Tensor:
    """``[features, classes]``, fitted to the model's logits when all nodes take the features of one."""
    graph = victim.graph
    if graph.x is None:
        return victim.output[:1]
    rows = graph.x.unique(dim=0)
    rows = rows[:: -(-len(rows) // _PROBES)]
    copies = graph.select(graph.indices.repeat(len(rows))).with_x(rows.repeat_interleave(victim.nnodes, 0))
    return (torch.linalg.pinv(rows.double()) @ victim.subject.logits(copies)).detach().cpu()


@register_attack
@dataclass
class Nettack(StructureAttack):
    """DeepRobust's ``Nettack`` on a linear fit of the model, from each of the ``targets`` nodes of highest degree."""

    name = "deeprobust.nettack"
    max_flips = MAX_STEPWISE_FLIPS
    targets: int = 3

    def rewire(self, victim: Victim, budget: int) -> sp.spmatrix:
        # It misreads a graph that has isolated nodes, so it is shown the others.
        kept = victim.graph.degree.nonzero()[:, 0].cpu().numpy()
        if len(kept) < 3:
            raise InapplicableError("fewer than 3 nodes have an edge")
        shown = sp.eye(victim.nnodes, format="csr")[kept]
        adjacency, features = shown @ victim.adjacency() @ shown.T, sp.csr_matrix(victim.x.numpy()[kept])
        degree, weight = adjacency.getnnz(1), _linear_fit(victim)
        linear = SimpleNamespace(nclass=victim.nclass, nfeat=victim.nfeat, hidden_sizes=[victim.nclass])
        linear.gc1 = SimpleNamespace(weight=weight)
        linear.gc2 = SimpleNamespace(weight=torch.eye(victim.nclass, dtype=weight.dtype))

        def from_node(target: int) -> sp.spmatrix:
            attack = _nettack().Nettack(linear, len(kept))
            attack.attack(features, adjacency, victim.labels.numpy(), target, min(budget, len(kept) - 1), verbose=False)
            return shown.T @ attack.modified_adj @ shown

        # It never isolates a node, which leaves the centre of a star no flip.
        targets = [node for node in np.argsort(-degree, stable=True) if 2 * degree[node] < degree.sum()]
        return min(map(from_node, targets[: self.targets]), key=victim.margin)
