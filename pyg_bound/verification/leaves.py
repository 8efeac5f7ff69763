"""The two ways to judge a flip set: through the program, or by a black box's forward pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyg_bound.effort import Effort
from pyg_bound.program.composed import ComposedEvaluator
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.local import FlipEvaluator, on_flipped
from pyg_bound.program.program import Program, margins
from pyg_bound.program.segments import chunks, smallest, take
from pyg_bound.verification.features import quick_bounds, tighten
from pyg_bound.verification.flip_relaxation import FlipRelaxation, relax_flips
from pyg_bound.verification.proved import proved
from pyg_bound.verification.twins import NO_TWIN, previous_twins

#: Nodes in one chunk of leaves that are tightened together.
_CHUNK = 2**13


class ForwardLeaves:
    """Enumeration, for ε = 0."""

    def __init__(self, logits: Callable[[Graphs], Tensor], graphs: Graphs) -> None:
        self.logits, self.graphs = logits, graphs
        self.leaf_work = 1 + graphs.sizes.double() / 3
        self.relax_work = torch.ones_like(self.leaf_work)
        self.twins = torch.full_like(graphs.batch, NO_TWIN)

    def bounds(self, owner: Tensor, flips: Tensor) -> Tensor:
        return on_flipped(self.graphs, owner, flips, lambda graphs: proved(margins(self.logits(graphs), graphs.y)))

    def relax(self, owner: Tensor, flips: Tensor, known: Tensor, budget: int) -> FlipRelaxation:
        return FlipRelaxation.trivial(self.graphs.select(owner), budget)


class ProgramLeaves:
    def __init__(self, program: Program, graphs: Graphs, eps: float, threshold: float, effort: Effort) -> None:
        self.program, self.graphs, self.eps, self.threshold, self.effort = program, graphs, eps, threshold, effort
        sizes = graphs.sizes.double()
        self.leaf_work = 1 + sizes * (1 if eps else 1 / 2000)
        self.relax_work = sizes * (6 if eps else 4) + sizes**2 / 50
        self.twins = previous_twins(graphs)
        self._evaluator = None if eps else FlipEvaluator(program, graphs)
        self._composable = ComposedEvaluator.suits(program, graphs.sizes)
        self._composer: tuple[int, ComposedEvaluator] | None = None

    def relax(self, owner: Tensor, flips: Tensor, known: Tensor, budget: int) -> FlipRelaxation:
        if self.program.has_edge_values:
            return FlipRelaxation.trivial(self.graphs.select(owner), budget)
        return relax_flips(self.program, self.graphs.flipped(owner, flips), self.eps, budget, known)

    def bounds(self, owner: Tensor, flips: Tensor) -> Tensor:
        if self._evaluator is not None and flips.size(1) > 1 and self._composable[graph := int(owner[0])]:
            if self._composer is None or self._composer[0] != graph:
                self._composer = graph, ComposedEvaluator(self.program, self.graphs.select(owner[:1]))
            return proved(margins(self._composer[1].logits(flips), take(self.graphs.y, owner)))
        if self._evaluator is not None:
            return proved(margins(self._evaluator.logits(owner, flips), take(self.graphs.y, owner)))
        bounds = on_flipped(
            self.graphs, owner, flips, lambda g: proved(quick_bounds(self.program, g, self.eps)).amin(1)
        )
        # Each graph's worst leaf goes first: if that cannot be proved, the others need not be tried.
        worst = smallest(bounds, owner, 1)
        worst = worst[bounds[worst] <= self.threshold]
        bounds[worst] = self._tightened(owner[worst], flips[worst], bounds[worst])
        failed = owner[worst][bounds[worst] <= self.threshold]
        rest = ((bounds <= self.threshold) & ~torch.isin(owner, failed)).nonzero()[:, 0]
        for part in chunks(take(self.graphs.sizes, owner[rest]), _CHUNK):
            index = rest[part]
            bounds[index] = self._tightened(owner[index], flips[index], bounds[index])
        return bounds

    def _tightened(self, owner: Tensor, flips: Tensor, bounds: Tensor) -> Tensor:
        return tighten(self.program, self.graphs.flipped(owner, flips), self.eps, bounds, self.threshold, self.effort)
