"""Our attacks on edges, batched over graphs. Each works from forward passes alone if it must."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.attacks.base import Attack, Task, register_attack, worse_of
from pyg_bound.attacks.candidates import distinct_best, flip_scorer, promising
from pyg_bound.attacks.features import PGD
from pyg_bound.attacks.seeding import mix
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.influence import pair_tiles
from pyg_bound.program.segments import smallest, take

#: A larger budget is spent several flips at a time.
_MAX_STEPS = 16
_MAX_FLIPS = 1024
#: Graphs with more nodes are not searched exhaustively.
MAX_EXHAUSTIVE_NODES = 2_000

#: Each candidate's graph, its pair of local nodes, and its exact margin.
Scored = tuple[Tensor, Tensor, Tensor]


@register_attack
@dataclass
class Beam(Attack):
    """Beam search: flips are ranked by their gradient, and the best ``candidates`` rescored exactly.

    A graph is left alone once it is misclassified, unless ``stop_early`` is off.
    """

    name = "beam"
    flips_edges = True
    width: int = 4
    candidates: int = 96
    stop_early: bool = True

    def scored(self, task: Task, states: Graphs, seeds: Tensor, least: int) -> Scored:
        owner, pairs = promising(task.subject, states, seeds, max(self.candidates, least))
        return owner, pairs, flip_scorer(task.subject, states)(owner, pairs) if len(owner) else owner.double()

    def perturb(self, task: Task) -> Graphs:
        return self.search(task, task.clean.with_x(task.worst.x), task.budget)

    def search(self, task: Task, start: Graphs, budget: int) -> Graphs:
        """The worst graphs found within ``budget`` flips of ``start``."""
        best, best_margin = start, task.margins(start)
        states, origin = start, start.indices
        budget = min(budget, _MAX_FLIPS)
        stride = -(-budget // _MAX_STEPS)
        for spent in range(0, budget, max(1, stride)):
            count = min(stride, budget - spent)
            state, pairs, margin = self.scored(task, states, mix(take(task.seeds, origin), spent), count)
            if not len(state):
                break
            if stride > 1:
                states = _with_best_flips(states, state, pairs, margin, count)
                margin = task.margins(states)
            else:
                kept = distinct_best(margin, take(origin, state), self.width if spent + 1 < budget else 1)
                states, origin, margin = (
                    states.flipped(state[kept], pairs[kept, None]),
                    origin[state[kept]],
                    margin[kept],
                )
            first = smallest(margin, origin, 1)
            first = first[margin[first].float() < best_margin[origin[first]].float()]
            best = best.replaced(origin[first], states.select(first))
            best_margin[origin[first]] = margin[first]
            if self.stop_early:
                live = (take(best_margin, origin) > 0).nonzero()[:, 0]
                states, origin = states.select(live), origin[live]
            if not len(origin):
                break
        return best


def _with_best_flips(states: Graphs, state: Tensor, pairs: Tensor, margin: Tensor, count: int) -> Graphs:
    best = smallest(margin, state, count)
    first, second = (pairs[best] + states.ptr[state[best], None]).T
    return states.toggled(first, second)


@register_attack
@dataclass
class Greedy(Beam):
    """The beam search with one state."""

    name = "greedy"
    width: int = 1
    candidates: int = 8


@register_attack
@dataclass
class Exhaustive(Beam):
    """Tries every single flip, and repeats from the best while budget remains. Exact for one flip."""

    name = "exhaustive"
    width: int = 1

    def perturb(self, task: Task) -> Graphs:
        task.fail_where(task.clean.sizes > MAX_EXHAUSTIVE_NODES, f"more than {MAX_EXHAUSTIVE_NODES} nodes")
        return super().perturb(task)

    def scored(self, task: Task, states: Graphs, seeds: Tensor, least: int) -> Scored:
        score = flip_scorer(task.subject, states)
        found = [(seeds[:0], seeds.new_zeros(0, 2), seeds[:0].double())]
        for tile in pair_tiles(
            states, None, ((states.sizes > 1) & (states.sizes <= MAX_EXHAUSTIVE_NODES)).nonzero()[:, 0]
        ):
            position, row, column = tile.costs[:, 0].isfinite().nonzero().T
            owner, pairs = tile.graphs[position], torch.stack([row + tile.first_row, column], 1)
            if len(owner):
                margin = score(owner, pairs)
                best = smallest(margin, owner, max(self.width, least))
                found.append((owner[best], pairs[best], margin[best]))
        owner, pairs, margin = (torch.cat(parts) for parts in zip(*found, strict=True))
        return owner, pairs, margin


@register_attack
@dataclass
class Joint(Attack):
    """Alternates the beam search on edges with PGD on features."""

    name = "joint"
    moves_features = True
    flips_edges = True
    rounds: int = 2

    def perturb(self, task: Task) -> Graphs:
        worst, margin = task.worst, task.margins(task.worst)
        for _ in range(self.rounds):
            found = Beam().perturb(task.starting_from(worst)) if task.budget else worst
            found = PGD().perturb(task.starting_from(found)) if task.eps else found
            worst, margin = worse_of(task, worst, margin, found)
        return worst
