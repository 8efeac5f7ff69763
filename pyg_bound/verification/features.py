"""Lower bounds on the margin when features move and the edges stay."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from pyg_bound.effort import Effort
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.ops import Activate
from pyg_bound.program.program import Program, rival_directions
from pyg_bound.program.segments import take
from pyg_bound.verification.backward import Rows, largest_drop
from pyg_bound.verification.relaxation import Override, Relaxation
from pyg_bound.verification.substitution import back_substitute


def radii(eps: Tensor | float, program: Program, graphs: Graphs) -> Tensor | None:
    """One radius per graph, or None if nothing moves."""
    if not isinstance(eps, Tensor):
        return torch.full((len(graphs),), eps, dtype=program.dtype, device=graphs.device) if eps else None
    return eps.to(program.dtype)


def proved(bounds: Tensor) -> Tensor:
    """Reads NaN and overflow as no bound at all."""
    return bounds.nan_to_num(-torch.inf, -torch.inf, -torch.inf)


def rival_bounds(relaxation: Relaxation, tunings: Mapping[int, Tensor] | None = None) -> Tensor:
    """``[graphs, rivals]``: how far the true class is proved to lead each other class."""
    program, graphs = relaxation.program, relaxation.graphs
    directions = rival_directions(graphs.y, program.widths[-1], program.dtype)
    drop = largest_drop(relaxation, len(program.ops) - 1, Rows(directions), len(graphs), tunings)
    return (directions * relaxation.centres[-1][:, None]).sum(2) - drop


def quick_bounds(program: Program, graphs: Graphs, eps: Tensor | float) -> Tensor:
    """:func:`rival_bounds` from one differentiable pass."""
    return rival_bounds(Relaxation(program, graphs, radii(eps, program, graphs)), {})


def tighten(
    program: Program,
    graphs: Graphs,
    eps: Tensor | float,
    bounds: Tensor,
    threshold: float,
    effort: Effort,
    override: Override | None = None,
) -> Tensor:
    """Raises each graph's bound by back-substitution, then by tuning slopes until it passes ``threshold``."""
    if not len(graphs) or not (effort.cone_rows or effort.slope_steps):
        return bounds
    refine = partial(back_substitute, cone_rows=effort.cone_rows) if effort.cone_rows else None
    relaxation = Relaxation(program, graphs, radii(eps, program, graphs), refine, override)
    best = torch.maximum(proved(rival_bounds(relaxation, {})), bounds[:, None])
    tunings = {
        index: op.function(program.weights)
        .default_tuning(relaxation.span(op.inputs[0]))[:, None]
        .repeat(1, best.size(1), 1)
        for index, op in enumerate(program.ops)
        if isinstance(op, Activate) and index in relaxation.steps
    }
    momenta = [torch.zeros_like(tuning) for tuning in tunings.values()]
    for step in range(effort.slope_steps if tunings else 0):
        undecided = best.amin(1, keepdim=True) <= threshold
        if not bool(undecided.any()):
            break
        with torch.enable_grad():
            found = rival_bounds(relaxation, {index: tuning.requires_grad_() for index, tuning in tunings.items()})
            gradients = torch.autograd.grad(found.sum(), list(tunings.values()), materialize_grads=True)
        # A proved graph keeps its bound, which would otherwise depend on how long its batch-mates take.
        best = torch.maximum(best, proved(found.detach())).where(undecided, best)
        rate = 0.5 * (1 - step / effort.slope_steps) ** 2
        for (index, tuning), momentum, gradient in zip(tunings.items(), momenta, gradients, strict=True):
            tunings[index] = (tuning.detach() + rate * momentum.lerp_(gradient, 0.7).sign()).clamp(0, 1)
    return best.amin(1)


def feature_bound(program: Program, graphs: Graphs, eps: Tensor | float, threshold: float, effort: Effort) -> Tensor:
    """A proved bound on each graph's robust margin, with effort spent only where one pass is not enough."""
    bounds = proved(quick_bounds(program, graphs, eps)).amin(1)
    undecided = (bounds <= threshold).nonzero()[:, 0]
    eps = take(eps, undecided) if isinstance(eps, Tensor) else eps
    tightened = tighten(program, graphs.select(undecided), eps, bounds[undecided], threshold, effort)
    return bounds.index_copy(0, undecided, tightened)
