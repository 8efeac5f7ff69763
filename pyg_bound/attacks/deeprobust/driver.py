"""What all of DeepRobust's structure attacks share: one graph at a time, within limits, and checked."""

from abc import abstractmethod
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from pyg_bound.attacks.base import Attack, Task
from pyg_bound.attacks.deeprobust.loader import Overlay, adapted, ignore, load, quietly
from pyg_bound.attacks.deeprobust.victim import NO_EDGE_GRADIENT, InapplicableError, Victim
from pyg_bound.program.graphs import Graphs
from pyg_bound.randomness import private_randomness

#: An attack that holds a number for every pair of nodes takes no larger graph.
MAX_DENSE_NODES = 256
MAX_FLIPS = 1024
#: For an attack whose work grows with each flip.
MAX_STEPWISE_FLIPS = 32


@cache
def unnormalised(name: str, epochs: int | None = None) -> ModuleType:
    """A file whose attacks hand the model the plain adjacency, since the model does its own normalising.

    ``epochs`` sets the length of the loops that it wraps in a progress bar, which ``MinMax`` fixes at 200.
    """
    loops = {} if epochs is None else {"tqdm": lambda steps: range(epochs)}
    return adapted(name, utils=Overlay(load("graph.utils"), normalize_adj_tensor=lambda adj: adj), **loops)


def unchecked(attack: Any) -> Any:
    """Drops an attack's own checks of its result, which refuse an edgeless graph. Ours follow."""
    attack.check_adj = attack.check_adj_tensor = ignore
    return attack


def _flips(victim: Victim, result: Any, budget: int) -> Tensor:
    """The pairs ``[2, flips]`` that an attack changed. The diagonal is disregarded."""
    if isinstance(result, Tensor):
        result = result.detach().cpu().to_dense().numpy()
    if getattr(result, "shape", None) != (victim.nnodes, victim.nnodes):
        raise InapplicableError("its result is not an adjacency matrix of the graph's nodes")
    result = sp.csr_matrix(result, dtype=np.float64)
    upper, lower = sp.triu(result, 1), sp.tril(result, -1)
    if not np.isin(upper.data, (0, 1)).all() or (upper != lower.T).nnz:
        raise InapplicableError("its result is not a simple undirected graph")
    pairs = np.stack((upper != sp.triu(victim.adjacency(), 1)).nonzero())
    if pairs.shape[1] > budget:
        raise InapplicableError("its result has more flips than the budget")
    return torch.from_numpy(pairs).to(victim.graph.ptr)


class StructureAttack(Attack):
    """
    Attributes:
        needs_gradient: It follows the model's gradient with respect to the edges.
        max_nodes: A larger graph is reported as a failure.
        max_flips: A larger budget is not spent in full.
    """

    flips_edges = True
    needs_gradient = False
    max_nodes: int | None = MAX_DENSE_NODES
    max_flips = MAX_FLIPS

    @abstractmethod
    def rewire(self, victim: Victim, budget: int) -> Any:
        """The attacked adjacency, dense or sparse. ``budget`` is at least 1 and at most the number of pairs."""

    def perturb(self, task: Task) -> Graphs:
        start, program = task.clean.with_x(task.worst.x), task.subject.program
        if program is not None and not program.reads_edges:
            return start
        found = [start.edge_index[:, :0]]
        for index, size in enumerate(start.sizes.tolist()):
            budget = min(task.budget, self.max_flips, size * (size - 1) // 2)
            if not budget:
                continue
            try:
                victim = Victim(task.subject, start.select(start.indices[index, None]))
                found.append(self._attempt(victim, budget, int(task.seeds[index])) + start.ptr[index])
            except InapplicableError as reason:
                task.fail(index, str(reason))
            except Exception as error:  # One graph's failure must not cost the others their results.
                task.fail(index, f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100]}")
        first, second = torch.cat(found, 1)
        return start.toggled(first, second) if len(first) else start

    def _attempt(self, victim: Victim, budget: int, seed: int) -> Tensor:
        if self.needs_gradient and victim.subject.program is None:
            raise InapplicableError(NO_EDGE_GRADIENT)
        if self.max_nodes is not None and victim.nnodes > self.max_nodes:
            raise InapplicableError(f"more than {self.max_nodes} nodes")
        with quietly(), private_randomness(seed), torch.enable_grad():
            return _flips(victim, self.rewire(victim, budget), budget)
