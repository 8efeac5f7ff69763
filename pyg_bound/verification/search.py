"""Branch and bound over flip sets."""

import math
from typing import Protocol

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.influence import Tile, pair_tiles
from pyg_bound.program.segments import segment_min, smallest, take
from pyg_bound.verification.flip_relaxation import FlipRelaxation
from pyg_bound.verification.proved import proved
from pyg_bound.verification.twins import is_canonical

#: Pairs in the graphs of one block of branches, and children that are settled together.
_BLOCK_PAIRS = 2**19
#: About this many sets are extended first, to learn whether relaxing pays and whether the work will suffice.
_SAMPLE = 12
#: A search whose pace would take this many times its allowance is given up at once.
_HOPELESS = 1.2


class Leaves(Protocol):
    """What the search needs to know about a model."""

    #: The work of one call of ``bounds`` and of ``relax`` on one flip set, for each graph.
    leaf_work: Tensor
    relax_work: Tensor
    twins: Tensor

    def bounds(self, owner: Tensor, flips: Tensor) -> Tensor:
        """A proved bound on each graph's margin with exactly these flips. Sets of several share one graph."""

    def relax(self, owner: Tensor, flips: Tensor, known: Tensor, budget: int) -> FlipRelaxation:
        """A bound for up to ``budget`` further flips."""


class FlipSearch:
    """Proves that no set of at most ``budget`` flips takes a graph's margin to ``threshold``.

    Sets grow in lexicographic order. Work is charged to each graph alone, and below the first level each
    graph is searched alone, so its result does not depend on the rest of the batch.

    Attributes:
        least: The least bound over a graph's leaves and pruned branches so far.
        stopped: A leaf failed or the work ran out, so ``least`` does not cover the threat.
        worst_flips: The leaf with the least bound, padded with −1.
    """

    def __init__(self, leaves: Leaves, graphs: Graphs, budget: int, threshold: float, allowance: int) -> None:
        self.leaves, self.graphs, self.budget = leaves, graphs, budget
        self.threshold, self.allowance = threshold, allowance
        self.least = torch.full((len(graphs),), torch.inf, dtype=torch.float64, device=graphs.device)
        self.work, self._worst_leaf = torch.zeros_like(self.least), self.least.clone()
        self.stopped = torch.zeros_like(self.least, dtype=torch.bool)
        self._pruned = 0
        self.worst_flips = graphs.ptr.new_full((len(graphs), budget, 2), -1)

    def run(self, known: Tensor) -> Tensor:
        """The proved bounds, given those without flips."""
        owner, none = self.graphs.indices, self.worst_flips[:, :0]
        relaxed = self.leaves.relax(owner, none, known, self.budget)
        worst = relaxed.worst_costs()
        root = proved(relaxed.base + worst.sum(2)).amin(1).minimum(known)
        self.stopped |= (root > self.threshold) | (known <= self.threshold) | (self.allowance == 0)
        self.least = known.clone()
        self._branch(owner, none, relaxed, worst[..., :-1].sum(2))
        return root.where(self.stopped, self.least.maximum(root))

    def _charge(self, owner: Tensor, work: Tensor) -> None:
        self.work.index_add_(0, owner, take(work, owner))
        self.stopped |= self.work > self.allowance

    def _branch(self, owner: Tensor, flips: Tensor, relaxed: FlipRelaxation, later: Tensor) -> None:
        """Settles every extension of the given sets. ``later`` bounds the cost of all flips after the next."""
        live = (~take(self.stopped, owner)).nonzero()[:, 0]
        children, pending = [], 0
        for tile in pair_tiles(relaxed.graphs, relaxed.costs, live):
            if not bool(self.stopped[owner[tile.graphs]].all()):
                children.append(self._screen(tile, owner, flips, relaxed.base + later))
                pending += len(children[-1][0])
            if pending > _BLOCK_PAIRS:
                self._settle(children)
                children, pending = [], 0
        self._settle(children)

    def _screen(self, tile: Tile, owner: Tensor, flips: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """The children in a tile that the relaxation does not prune."""
        owner, flips = take(owner, tile.graphs), take(flips, tile.graphs)
        rows, size = tile.costs.shape[2:]
        is_pair = tile.costs[:, 0] < torch.inf
        if flips.size(1):
            order = torch.arange(tile.first_row * size, (tile.first_row + rows) * size, device=owner.device)
            is_pair &= order.view(rows, size) > (flips[:, -1, 0] * size + flips[:, -1, 1])[:, None, None]
        bounds = proved(take(offset, tile.graphs)[..., None, None] + tile.costs).amin(1)
        pruned = bounds > self.threshold
        self._pruned += int((pruned & is_pair).sum())
        floor = bounds.masked_fill(~(pruned & is_pair), torch.inf).flatten(1).amin(1)
        self.least = self.least.minimum(segment_min(floor, owner, len(self.graphs)))
        parent, row, column = (is_pair & ~pruned).nonzero().T
        owner = take(owner, parent)
        flips = torch.cat([take(flips, parent), torch.stack([row + tile.first_row, column], 1)[:, None]], 1)
        needed = is_canonical(self.leaves.twins, take(self.graphs.ptr, owner), flips)
        needed = needed.nonzero()[:, 0]
        self._charge(take(owner, needed), self.leaves.leaf_work)
        return take(owner, needed), take(flips, needed)

    def _settle(self, children: list[tuple[Tensor, Tensor]]) -> None:
        if not children:
            return
        owner, flips = (torch.cat(parts) for parts in zip(*children, strict=True))
        live = (~take(self.stopped, owner)).nonzero()[:, 0]
        owner, flips = take(owner, live), take(flips, live)
        if not len(owner):
            return
        bounds = self.leaves.bounds(owner, flips)
        self._record(owner, flips, bounds)
        if flips.size(1) < self.budget:
            for graph in owner.unique().tolist():
                mine = owner == graph
                self._descend(graph, flips[mine], bounds[mine])

    def _record(self, owner: Tensor, flips: Tensor, bounds: Tensor) -> None:
        least = segment_min(bounds, owner, len(self.graphs))
        self.least = self.least.minimum(least)
        self.stopped |= self.least <= self.threshold
        worst = (bounds.float() == take(least, owner).float()).nonzero()[:, 0]
        worst = worst[smallest(bounds[worst], owner[worst], 1)]
        worst = worst[bounds[worst] < self._worst_leaf[owner[worst]]]
        self._worst_leaf[owner[worst]] = bounds[worst]
        self.worst_flips[owner[worst]] = -1
        self.worst_flips[owner[worst], : flips.size(1)] = flips[worst]

    def _descend(self, graph: int, flips: Tensor, known: Tensor) -> None:
        """Extends the sets of one graph: a small sample first, then blocks that each span the whole list."""
        remaining, size = self.budget - flips.size(1), int(self.graphs.sizes[graph])
        position = torch.arange(len(flips), device=flips.device)
        stride = max(2, len(flips) // _SAMPLE)
        sampled = (position % stride == stride // 2) & (len(flips) * size**2 > _BLOCK_PAIRS // 8)
        sample, rest = position[sampled], position[~sampled]
        count = min(len(rest), -(-len(rest) * size**2 // _BLOCK_PAIRS))
        spent, done = float(self.work[graph]), 0
        # In a small graph a relaxation costs more than the leaves that it could save.
        below = math.comb(size * (size - 1) // 2, remaining) / 2 * float(self.leaves.leaf_work[graph])
        worth_relaxing = below > 2 * float(self.leaves.relax_work[graph])
        for block in filter(len, [sample, *(rest[start::count] for start in range(count))]):
            owner, pruned = torch.full_like(block, graph), self._pruned
            if worth_relaxing:
                self._charge(owner, self.leaves.relax_work)
            if self.stopped[graph]:
                return
            if worth_relaxing:
                relaxed = self.leaves.relax(owner, flips[block], known[block], remaining)
            else:
                relaxed = FlipRelaxation.trivial(self.graphs.select(owner), remaining)
            later = relaxed.worst_costs()[..., :-1].sum(2) if remaining > 1 else torch.zeros_like(relaxed.base)
            self._branch(owner, flips[block], relaxed, later)
            # About half of the pruned leaves would have been skipped as twins.
            saved = (self._pruned - pruned) * float(self.leaves.leaf_work[graph]) / 2
            worth_relaxing &= remaining > 1 or saved > len(block) * float(self.leaves.relax_work[graph])
            done += len(block)
            if (float(self.work[graph]) - spent) * len(flips) / done > _HOPELESS * self.allowance:
                self.stopped[graph] = True
