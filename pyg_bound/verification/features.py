"""Lower bounds on the margin when features move and the edges stay."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pyg_bound.effort import Effort
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import Program
from pyg_bound.program.segments import chunks, take
from pyg_bound.program.wiring import row_owner
from pyg_bound.verification.backward import rival_leads
from pyg_bound.verification.coupling import TunableBound
from pyg_bound.verification.relaxation import Override, Relaxation
from pyg_bound.verification.substitution import back_substitute

#: Nodes whose slopes are tuned together.
_TUNED_NODES = 2048


def radii(eps: Tensor | float, program: Program, graphs: Graphs) -> Tensor | None:
    """One radius per graph, or None if nothing moves."""
    if not isinstance(eps, Tensor):
        return torch.full((len(graphs),), eps, dtype=program.dtype, device=graphs.device) if eps else None
    return eps.to(program.dtype)


def proved(bounds: Tensor) -> Tensor:
    """Reads NaN and overflow as no bound at all."""
    return bounds.nan_to_num(-torch.inf, -torch.inf, -torch.inf)


def rival_bounds(relaxation: Relaxation) -> Tensor:
    """``[graphs, rivals]``: how far the true class is proved to lead each other class."""
    program = relaxation.program

    def lines(index: int, coefficient: Tensor) -> tuple[Tensor, Tensor]:
        op = program.ops[index]
        return op.function(program.weights).pull_back(coefficient, relaxation.span(op.inputs[0]), None)  # type: ignore[attr-defined]

    return rival_leads(relaxation, lines)[0]


def quick_bounds(program: Program, graphs: Graphs, eps: Tensor | float) -> Tensor:
    """:func:`rival_bounds` from one differentiable pass."""
    return rival_bounds(Relaxation(program, graphs, radii(eps, program, graphs)))


def ignores_noise(program: Program, graphs: Graphs, eps: float) -> Tensor:
    """The graphs on which nothing that meets the edges can move, so that ε changes no output under any flips."""
    relaxation, moves = Relaxation(program, graphs, radii(eps, program, graphs)), torch.zeros_like(graphs.y)
    follows = program.follows_edges
    for index in {source for at, op in enumerate(program.ops) if follows[at] for source in op.inputs}:
        if not follows[index] and relaxation.noise[index]:
            moved = (relaxation.noise[index].radius != 0).any(1).long()
            moves.index_add_(0, row_owner(program.levels[index], graphs), moved)
    return moves == 0


def tighten(
    program: Program,
    graphs: Graphs,
    eps: Tensor | float,
    bounds: Tensor,
    threshold: float,
    effort: Effort,
    override: Callable[[Graphs], Override] | None = None,
) -> Tensor:
    """Raises each graph's bound by back-substitution, then by tuning until it passes ``threshold``."""
    refine = partial(back_substitute, cone_rows=effort.cone_rows) if effort.cone_rows else None

    def relax(index: Tensor) -> Relaxation:
        chosen = graphs.select(index)
        radius = radii(take(eps, index) if isinstance(eps, Tensor) else eps, program, chosen)
        return Relaxation(program, chosen, radius, refine, override and override(chosen))

    if refine is not None and len(graphs):
        bounds = bounds.maximum(proved(rival_bounds(relax(graphs.indices))).amin(1))
    undecided = (bounds <= threshold).nonzero()[:, 0]
    for part in chunks(take(graphs.sizes, undecided), _TUNED_NODES) if effort.slope_steps else ():
        index = undecided[part]
        tuned = _tune(TunableBound(relax(index), effort.cone_rows), bounds[index], threshold, effort.slope_steps)
        bounds = bounds.index_copy(0, index, tuned)
    return bounds


def _tune(bound: TunableBound, known: Tensor, threshold: float, steps: int) -> Tensor:
    """Ascends by the sign of a smoothed gradient, which treats every parameter of every graph on its own."""
    parameters, best = bound.parameters, known[:, None]
    momenta = [torch.zeros_like(parameter) for parameter in parameters.values()]
    for step in range(steps if parameters else 0):
        undecided = best.amin(1, keepdim=True) <= threshold
        if not bool(undecided.any()):
            break
        with torch.enable_grad():
            leaves = [parameter.requires_grad_() for parameter in parameters.values()]
            found = bound()
            if not found.requires_grad:  # Every activation lies behind a box or a median.
                return torch.maximum(best, proved(found)).amin(1)
            gradients = torch.autograd.grad(found.sum(), leaves, materialize_grads=True)
        # A proved graph keeps its bound, which would otherwise depend on how long its batch-mates take.
        best = torch.maximum(best, proved(found.detach())).where(undecided, best)
        rate = 0.3 * (1 - step / steps) ** 2
        for key, momentum, gradient in zip(parameters, momenta, gradients, strict=True):
            parameters[key] = (parameters[key].detach() + rate * momentum.lerp_(gradient, 0.7).sign()).clamp(0, 1)
    return best.amin(1)


def feature_bound(program: Program, graphs: Graphs, eps: Tensor | float, threshold: float, effort: Effort) -> Tensor:
    """A proved bound on each graph's robust margin, with effort spent only where one pass is not enough."""
    bounds = proved(quick_bounds(program, graphs, eps)).amin(1)
    undecided = (bounds <= threshold).nonzero()[:, 0]
    eps = take(eps, undecided) if isinstance(eps, Tensor) else eps
    tightened = tighten(program, graphs.select(undecided), eps, bounds[undecided], threshold, effort)
    return bounds.index_copy(0, undecided, tightened)
