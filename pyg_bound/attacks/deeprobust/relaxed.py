"""DeepRobust's attacks that descend on fractional edges, then sample a graph from the result."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.utils import to_scipy_sparse_matrix

from pyg_bound.attacks.base import register_attack
from pyg_bound.attacks.deeprobust.driver import StructureAttack, unchecked, unnormalised
from pyg_bound.attacks.deeprobust.loader import load
from pyg_bound.attacks.deeprobust.victim import Victim
from pyg_bound.program.program import Program

#: PRBCD draws its block with replacement. This many draws for each pair leave next to none out.
_DRAWS_PER_PAIR = 8


def _descend(kind: str, victim: Victim, budget: int, epochs: int) -> Tensor:
    module = unnormalised("graph.global_attack.topology_attack", epochs)
    attack = unchecked(getattr(module, kind)(victim, victim.nnodes))
    bisect = attack.bisection

    def bisection(low: Tensor, high: Tensor, flips: int, epsilon: float) -> Tensor:
        # It never ends if float32 has no number between two ends that are still `epsilon` apart.
        spacing = torch.finfo(torch.float32).eps * max(abs(low.item()), abs(high.item()))
        with torch.no_grad():
            return bisect(low, high, flips, max(epsilon, 4 * spacing))

    attack.bisection = bisection
    attack.attack(victim.x, victim.dense(), victim.labels, [0], budget)
    return attack.modified_adj


@register_attack
@dataclass
class TopologyPGD(StructureAttack):
    """DeepRobust's ``PGDAttack``, on the cross-entropy: its other loss is wrong for class 0."""

    name = "deeprobust.topology_pgd"
    needs_gradient = True
    epochs: int = 100

    def rewire(self, victim: Victim, budget: int) -> Tensor:
        return _descend("PGDAttack", victim, budget, self.epochs)


class _Trainee(Victim):
    """A victim with its own copy of the weights, for an attack that retrains it."""

    def __init__(self, victim: Victim) -> None:
        super().__init__(victim.subject, victim.graph)
        program = victim.program()
        weights = {name: nn.Parameter(program.weights[name].clone()) for name in program.roles}
        self.blocks = nn.ParameterList(weights.values())
        self.retrained = program.with_weights(weights)

    def program(self) -> Program:
        return self.retrained


@register_attack
@dataclass
class MinMax(StructureAttack):
    """DeepRobust's ``MinMax``, which retrains a copy of the model as it attacks."""

    name = "deeprobust.minmax"
    needs_gradient = True
    epochs: int = 50

    def rewire(self, victim: Victim, budget: int) -> Tensor:
        return _descend("MinMax", _Trainee(victim), budget, self.epochs)


class _EdgeListModel(nn.Module):
    """The victim as a PyG node classifier with edge weights."""

    def __init__(self, victim: Victim) -> None:
        super().__init__()
        self.victim = victim

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        links = edge_index[0] != edge_index[1]
        presence = torch.ones(len(links)) if edge_weight is None else edge_weight
        return self.victim.on_edges(edge_index[:, links], presence[links])

    predict = forward


@register_attack
@dataclass
class PRBCD(StructureAttack):
    """DeepRobust's ``PRBCD``, which relaxes at most ``block`` pairs at a time and so takes graphs of any size."""

    name = "deeprobust.prbcd"
    needs_gradient = True
    max_nodes = None
    epochs: int = 50
    block: int = 50_000

    def rewire(self, victim: Victim, budget: int) -> Any:
        size, links = victim.nnodes, victim.graph.links.cpu()
        # Its budget is a share of the edges, so an edgeless graph is lent a loop that the model never sees.
        edges = links if links.numel() else links.new_zeros(2, 1)
        everyone = torch.ones(size, dtype=torch.bool)
        masks = {f"{split}_mask": everyone for split in ("train", "val", "test")}
        draws = _DRAWS_PER_PAIR * size * (size - 1) // 2
        attack = load("graph.global_attack.prbcd").PRBCD(
            Data(x=victim.x, edge_index=edges, y=victim.labels, **masks),
            _EdgeListModel(victim),
            search_space_size=min(draws, self.block),
            epochs=self.epochs,
            # A block that holds every pair needs no redrawing.
            fine_tune_epochs=self.epochs if draws <= self.block else self.epochs // 4,
            do_synchronize=False,
            device="cpu",
        )
        found, _ = attack.attack(ptb_rate=(2 * min(budget, self.block // 2) + 1) / edges.size(1))
        return to_scipy_sparse_matrix(found, num_nodes=size)
