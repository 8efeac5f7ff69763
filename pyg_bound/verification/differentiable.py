"""The verifier's one-pass bounds under any threat, for training on."""

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.parts import budgets
from pyg_bound.program.program import Program
from pyg_bound.threat import Threat
from pyg_bound.verification.any_adjacency import any_adjacency_bounds
from pyg_bound.verification.features import quick_bounds
from pyg_bound.verification.flip_relaxation import relax_flips


def training_bounds(program: Program, graphs: Graphs, threat: Threat) -> Tensor:
    """``[graphs, rivals]``: how far the true class is proved to lead each other class."""
    allowed = budgets(graphs, threat)
    if not program.reads_edges or not bool(allowed.any()):
        return quick_bounds(program, graphs, threat.eps)
    if threat.flips == "any":
        return any_adjacency_bounds(program, graphs, threat.eps)
    relaxed = relax_flips(program, graphs, threat.eps, int(allowed.max()))
    within_budget = torch.arange(relaxed.budget, device=graphs.device) < allowed[:, None, None]
    return relaxed.base + (relaxed.worst_costs() * within_budget).sum(2)
