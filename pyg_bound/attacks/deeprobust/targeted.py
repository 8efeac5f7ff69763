"""DeepRobust's gradient attacks on the edges of one node, run from several nodes in turn."""

from abc import abstractmethod
from dataclasses import dataclass

import scipy.sparse as sp
import torch

from pyg_bound.attacks.base import register_attack
from pyg_bound.attacks.deeprobust.driver import MAX_STEPWISE_FLIPS, StructureAttack, unchecked, unnormalised
from pyg_bound.attacks.deeprobust.victim import Victim
from pyg_bound.program.program import margins


def _most_exposed(victim: Victim, budget: int, count: int) -> list[int]:
    """The nodes whose ``budget`` best flips lower the margin most, to first order."""
    adj = victim.dense().requires_grad_()
    gradient = torch.autograd.grad(margins(victim(victim.x, adj), victim.labels)[0], adj)[0]
    harm = (gradient * (2 * adj.detach() - 1)).topk(budget).values.sum(1)
    return harm.argsort(descending=True, stable=True)[:count].tolist()


class _Targeted(StructureAttack):
    needs_gradient = True
    max_flips = MAX_STEPWISE_FLIPS
    targets: int

    @abstractmethod
    def from_node(self, victim: Victim, target: int, budget: int) -> sp.spmatrix: ...

    def rewire(self, victim: Victim, budget: int) -> sp.spmatrix:
        budget = min(budget, victim.nnodes - 1)
        found = (self.from_node(victim, target, budget) for target in _most_exposed(victim, budget, self.targets))
        return min(found, key=victim.margin)


@register_attack
@dataclass
class FGA(_Targeted):
    """DeepRobust's ``FGA`` from each of the ``targets`` most exposed nodes, keeping the worst result."""

    name = "deeprobust.fga"
    targets: int = 16

    def from_node(self, victim: Victim, target: int, budget: int) -> sp.spmatrix:
        attack = unchecked(unnormalised("graph.targeted_attack.fga").FGA(victim, victim.nnodes))
        attack.attack(sp.csr_matrix(victim.x.numpy()), victim.adjacency(), victim.labels, [target], target, budget)
        return attack.modified_adj


@register_attack
@dataclass
class IntegratedGradients(_Targeted):
    """DeepRobust's ``IGAttack`` on edges. For each target it takes ``steps + 1`` gradients per node."""

    name = "deeprobust.ig"
    max_nodes = 128
    targets: int = 1
    steps: int = 4

    def from_node(self, victim: Victim, target: int, budget: int) -> sp.spmatrix:
        module = unnormalised("graph.targeted_attack.ig_attack")
        attack = unchecked(module.IGAttack(victim, victim.nnodes, attack_features=False))
        attack.target_node, attack.pseudo_labels = target, victim.labels
        scores = attack.calc_importance_edge(victim.x, victim.dense(), victim.labels, self.steps)
        # Once the harmful flips run out it raises or undoes them, so they are scored first and counted.
        attack.calc_importance_edge = lambda *args: scores
        budget = min(budget, int((scores > 0).sum()))
        attack.attack(sp.csr_matrix(victim.x.numpy()), victim.adjacency(), victim.labels, [target], target, budget)
        return attack.modified_adj
