"""The verifier as the hook sees it: one cheap pass at first, and more effort on request."""

import torch
from torch import Tensor

from pyg_bound.effort import Effort
from pyg_bound.lowering import Subject
from pyg_bound.lowering.blackbox import ignores_edge_order
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import margins
from pyg_bound.verification.features import proved, quick_bounds, tighten
from pyg_bound.verification.structure import structure_bound


class Verifier:
    """``bounds`` is at all times a proved lower bound on each graph's robust margin."""

    def __init__(
        self, subject: Subject, graphs: Graphs, logits: Tensor, eps: float, budget: int, effort: Effort
    ) -> None:
        self.subject, self.graphs, self.eps, self.effort = subject, graphs, eps, effort
        program = subject.program
        self.budget = budget if program is None or program.reads_edges else 0
        #: A bound for the edges as they are.
        self._unflipped = proved(margins(logits, graphs.y))
        if eps:
            unknown = torch.full_like(self._unflipped, -torch.inf)
            self._unflipped = unknown if program is None else proved(quick_bounds(program, graphs, eps)).amin(1)
        self._searchable = program is not None or not (
            eps or (budget and not ignores_edge_order(subject.replica, graphs, logits))
        )
        self.bounds = self._unflipped.where((graphs.sizes == 1) | (self.budget == 0), -torch.inf)

    def raise_bounds(self, threshold: float, hopeful: Tensor) -> Graphs:
        """Works on the hopeful graphs until their bounds pass ``threshold``, and returns the least safe flips met."""
        program, graphs = self.subject.program, self.graphs
        if program is not None and self.eps:
            index = (hopeful & (self._unflipped <= threshold)).nonzero()[:, 0]
            tightened = tighten(program, graphs.select(index), self.eps, self._unflipped[index], threshold, self.effort)
            self._unflipped = self._unflipped.index_copy(0, index, tightened)
        if not self.budget:
            self.bounds = self._unflipped
        index = (hopeful & (self.bounds <= threshold)).nonzero()[:, 0]
        if not (self.budget and self._searchable and len(index)):
            return graphs
        model = self.subject.replica.logits if program is None else program
        proof = structure_bound(
            model, graphs.select(index), self.eps, self.budget, self._unflipped[index], threshold, self.effort
        )
        self.bounds = self.bounds.index_copy(0, index, proof.bounds.maximum(self.bounds[index]))
        return graphs.replaced(index, proof.suspects)
