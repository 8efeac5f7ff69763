"""Keeps the worst graph that any attack has found, checked against the threat and scored on the model."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from pyg_bound.attacks.base import Attack, Task, project
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import margins
from pyg_bound.program.segments import segment_sum, take

NOT_ATTACKED = "none"


class Ensemble:
    """
    Attributes:
        margin: The least margin of each graph so far, on the model itself.
        finder: The attack that found it.
        failures: How many graphs each (attack, reason) failed on.
    """

    def __init__(self, task: Task, clean_margin: Tensor, dtype: torch.dtype) -> None:
        self.task, self.margin, self.dtype = task, clean_margin.clone(), dtype
        self.finder = [NOT_ATTACKED] * len(clean_margin)
        self.failures: Counter[tuple[str, str]] = Counter()

    def run(self, attack: Attack, mask: Tensor) -> None:
        """Attacks the graphs in ``mask`` that are still classified correctly."""
        index = (mask & (self.margin > 0)).nonzero()[:, 0]
        if len(index) and attack.applies(self.task.eps, self.task.budget > 0):
            self._attempt(attack, index)

    def _attempt(self, attack: Attack, index: Tensor) -> None:
        task = self.task.select(index)
        try:
            found = attack.perturb(task)
            if not isinstance(found, Graphs) or not torch.equal(found.ptr, task.clean.ptr):
                raise TypeError("perturb must return the task's graphs, with the same nodes")
        except Exception as error:  # A failed attack is reported, and is never read as robustness.
            if len(index) == 1:
                self.failures[attack.name, f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"] += 1
            else:
                for half in index.tensor_split(2):
                    self._attempt(attack, half)
            return
        self.failures.update((attack.name, reason) for _, reason in set(task.failures))
        self.offer(attack.name, index, found, task.clean)

    def offer(self, name: str, index: Tensor, found: Graphs, clean: Graphs) -> None:
        """Takes the versions in ``found`` of the graphs ``index`` that are allowed and worse."""
        allowed = self._features_allowed(clean, found) & self._edges_allowed(clean, found)
        if not bool(allowed.all()):
            self.failures[name, "its result lies outside the threat"] += int((~allowed).sum())
            kept = allowed.nonzero()[:, 0]
            index, clean, found = index[kept], clean.select(kept), found.select(kept)
        if not len(index):
            return
        # Only features and edges are taken from the attack, whatever else it changed.
        checked = clean.with_edges(found.edge_index) if self.task.budget else clean
        checked = checked.with_x(self._representable(clean.features, found.features)) if self.task.eps else checked
        margin = margins(self.task.subject.replica.logits(checked), clean.y)
        # Rounding, which varies with the batch, must not decide between two equally good attacks.
        current = self.margin[index]
        worse = (~(margin.float() >= current.float()) & ~current.isnan()).nonzero()[:, 0]
        self.task = replace(self.task, worst=self.task.worst.replaced(index[worse], checked.select(worse)))
        self.margin[index[worse]] = margin[worse]
        for graph in index[worse].tolist():
            self.finder[graph] = name

    def _features_allowed(self, clean: Graphs, found: Graphs) -> Tensor:
        if clean.x is None or found.x is None or clean.x.shape != found.x.shape:
            return torch.full_like(clean.y, clean.x is found.x, dtype=torch.bool)
        distance = torch.linalg.vector_norm(found.x.double() - clean.x, dim=1)
        slack = 1e-6 * self.task.eps + 1e-12 * float(clean.x.abs().max()) if self.task.eps else 0
        return segment_sum((~(distance <= self.task.eps + slack)).long(), clean.batch, len(clean)) == 0

    def _edges_allowed(self, clean: Graphs, found: Graphs) -> Tensor:
        if found.edge_index is clean.edge_index:
            return torch.ones_like(clean.y, dtype=torch.bool)
        size, batch = clean.num_nodes, clean.batch
        keys = found.edge_keys
        if not self.task.budget:
            return torch.full_like(clean.y, torch.equal(keys, clean.edge_keys), dtype=torch.bool)
        source, target = take(batch, keys // size), take(batch, keys % size)
        faults = segment_sum((source != target).long(), source, len(clean))
        faults.index_add_(0, batch, (found.loops != clean.loops).long())
        flips = torch.bincount(take(batch, clean.differences(found)[0]), minlength=len(clean))
        return found.is_simple & (faults == 0) & (flips <= self.task.budget)

    def _representable(self, origin: Tensor, x: Tensor) -> Tensor:
        """Features inside the ball that the user's dtype can hold, so that the reported graph is the scored one."""
        delta = project(x.detach() - origin, self.task.eps)
        rounded = (origin + delta).to(self.dtype)
        overshoot = ((rounded.to(origin.dtype) - origin).abs() > delta.abs()).to(self.dtype)
        inward = rounded.nextafter(origin.to(self.dtype))
        return (rounded + overshoot * (inward - rounded)).to(origin.dtype)
