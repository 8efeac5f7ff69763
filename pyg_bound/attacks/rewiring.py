"""The search for the threat ``flips="any"``."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.attacks.base import Attack, Task, register_attack, worse_of
from pyg_bound.attacks.structure import Greedy
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.segments import chunks, expand, smallest, take

#: Larger graphs are not tried as complete graphs.
MAX_COMPLETE_NODES = 500
_CHUNK_EDGES = 2**18


def _rebuilt(graphs: Graphs, first: Tensor, second: Tensor) -> Graphs:
    """The graphs with their self-loops and just these pairs."""
    return graphs.with_edges(graphs.edge_index[:, graphs.edge_index[0] == graphs.edge_index[1]]).toggled(first, second)


def _complete(graphs: Graphs) -> Graphs:
    nodes = (take(graphs.sizes, graphs.batch) <= MAX_COMPLETE_NODES).nonzero()[:, 0]
    second, position, _ = expand(graphs.ptr, take(graphs.batch, nodes))
    first = take(nodes, position)
    return _rebuilt(graphs, first[first < second], second[first < second])


def _stars(graphs: Graphs, count: int) -> Iterator[Graphs]:
    """Stars around the nodes with the most unusual features, then around others that differ from those."""
    nodes = torch.arange(graphs.num_nodes, device=graphs.device)
    x = graphs.degree[:, None].double() if graphs.x is None else graphs.x.double()
    distance = (x - take(x, take(graphs.ptr, graphs.batch))).norm(dim=1)
    for _ in range(count):
        centre = take(smallest(-distance, graphs.batch, 1), graphs.batch)
        yield _rebuilt(graphs, centre[centre != nodes], nodes[centre != nodes])
        distance = distance.minimum((x - take(x, centre)).norm(dim=1))


@register_attack
@dataclass
class Rewire(Attack):
    """Tries the empty graph, the complete graph and stars, then improves the worst of them greedily.

    Where the budget does not allow every pair to be flipped it is the greedy attack.
    """

    name = "rewire"
    flips_edges = True
    stars: int = 8
    flips: int = 48

    def perturb(self, task: Task) -> Graphs:
        sizes = task.clean.sizes
        if task.budget < int((sizes * (sizes - 1) // 2).max()):
            return Greedy().perturb(task)
        result = task.worst
        for part in chunks(sizes.clamp(max=MAX_COMPLETE_NODES) * sizes, _CHUNK_EDGES):
            index = task.clean.indices[part]
            result = result.replaced(index, self._search(task.select(index)))
        return result

    def _search(self, task: Task) -> Graphs:
        graphs = worst = task.worst
        margin, none = task.margins(worst), graphs.ptr[:0]
        for seed in (_rebuilt(graphs, none, none), _complete(graphs), *_stars(graphs, self.stars)):
            worst, margin = worse_of(task, worst, margin, seed)
        live = (margin > 0).nonzero()[:, 0]
        if not len(live):
            return worst
        return worst.replaced(live, Greedy().search(task.select(live), worst.select(live), self.flips))
