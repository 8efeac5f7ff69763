"""The verifier as the hook sees it: one cheap pass at first, and more effort on request."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pyg_bound.effort import Effort
from pyg_bound.lowering import Replica, Subject
from pyg_bound.lowering.blackbox import ignores_edge_order
from pyg_bound.lowering.lower import subject_or_black_box
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.parts import parts
from pyg_bound.program.program import margins
from pyg_bound.threat import Threat
from pyg_bound.verification.features import ignores_noise, quick_bounds, tighten
from pyg_bound.verification.own_proof import BringsProof
from pyg_bound.verification.proved import clear_of_rounding, proved
from pyg_bound.verification.structure import structure_bound

#: The readings of the models inside wrappers. The keys belong to private copies, which never change.
_PARTS: WeakKeyDictionary[nn.Module, dict[Threat, Subject]] = WeakKeyDictionary()


class Verifier:
    """``bounds`` is at all times a proved lower bound on each graph's robust margin."""

    def __init__(
        self, subject: Subject, graphs: Graphs, logits: Tensor, eps: float, budget: int, effort: Effort
    ) -> None:
        self.subject, self.graphs, self.logits, self.eps, self.effort = subject, graphs, logits, eps, effort
        program = subject.program
        self.budget = budget if program is None or program.reads_edges else 0
        #: A bound for the edges as they are.
        self._unflipped = proved(margins(logits, graphs.y))
        if eps:
            unknown = torch.full_like(self._unflipped, -torch.inf)
            self._unflipped = unknown if program is None else proved(quick_bounds(program, graphs, eps)).amin(1)
        self.bounds = self._unflipped.where((graphs.sizes == 1) | (self.budget == 0), -torch.inf)

    def raise_bounds(self, threshold: float, hopeful: Tensor) -> Graphs:
        """Works on the hopeful graphs until their bounds pass ``threshold``. Returns the least safe flips met."""
        program, graphs = self.subject.program, self.graphs
        if program is not None and self.eps:
            index = (hopeful & (self._unflipped <= threshold)).nonzero()[:, 0]
            tightened = tighten(program, graphs.select(index), self.eps, self._unflipped[index], threshold, self.effort)
            self._unflipped = self._unflipped.index_copy(0, index, tightened)
        if not self.budget:
            self.bounds = self.bounds.maximum(self._unflipped)
        module = self.subject.replica.module
        if isinstance(module, BringsProof) and (self.eps or self.budget):
            index = (hopeful & (self.bounds <= threshold)).nonzero()[:, 0]
            if len(index):
                own = module.prove_margins(graphs.select(index), self.eps, self.budget, self._verify_part)
                self.bounds = self.bounds.index_copy(0, index, proved(own.double()).maximum(self.bounds[index]))
            hopeful = hopeful & module.enumerable
        open_ = hopeful & (self.bounds <= threshold)
        if not self.budget or not bool(open_.any()):
            return graphs
        if program is None and (self.eps or not ignores_edge_order(self.subject.replica, graphs, self.logits)):
            return graphs
        still = ignores_noise(program, graphs, self.eps) if program is not None and self.eps else open_
        changes = [
            self._search(mask.nonzero()[:, 0], eps, threshold)
            for mask, eps in ((open_ & still, 0.0), (open_ & ~still, self.eps))
            if bool(mask.any())
        ]
        return graphs.replaced_all(changes)

    def _verify_part(self, module: nn.Module, graphs: Graphs, eps: float, budget: int) -> Tensor:
        threat = Threat(eps, min(budget, 1))
        known = _PARTS.setdefault(module, {})
        if threat not in known:
            known[threat] = subject_or_black_box(Replica(module), graphs, threat)
        subject, bounds = known[threat], graphs.y.double()
        subject.require_fit(graphs)
        for index, _ in parts(graphs, graphs.y * 0, Threat(), subject.program):
            part = graphs.select(index)
            logits = subject.checked_logits(part, threat)
            verifier = Verifier(subject, part, logits, eps, budget, self.effort)
            verifier.raise_bounds(0.0, hopeful=margins(logits, part.y) > 0)
            bounds[index] = clear_of_rounding(verifier.bounds, logits)
        return bounds

    def _search(self, index: Tensor, eps: float, threshold: float) -> tuple[Tensor, Graphs]:
        model = self.subject.program or self.subject.replica.logits
        proof = structure_bound(
            model, self.graphs.select(index), eps, self.budget, self._unflipped[index], threshold, self.effort
        )
        self.bounds = self.bounds.index_copy(0, index, proof.bounds.maximum(self.bounds[index]))
        return index, proof.suspects
