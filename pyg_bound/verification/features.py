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
from pyg_bound.verification.enclosure import Enclosure
from pyg_bound.verification.proved import proved
from pyg_bound.verification.relaxation import Override, Relaxation
from pyg_bound.verification.substitution import back_substitute
from pyg_bound.verification.tuning import tune

#: Nodes whose slopes are tuned together.
_TUNED_NODES = 2048
#: Tuning keeps about ten numbers for each node, rival and channel of the program. A graph with more is not tuned.
MAX_TUNED_NUMBERS = 2**25
#: Numbers in the coefficients of the rivals that go backward together.
_COEFFICIENTS = 2**22


def radii(eps: Tensor | float, program: Program, graphs: Graphs) -> Tensor | None:
    """One radius per graph, or None if nothing moves."""
    if not isinstance(eps, Tensor):
        return torch.full((len(graphs),), eps, dtype=program.dtype, device=graphs.device) if eps else None
    return eps.to(program.dtype)


def rival_bounds(enclosure: Enclosure) -> Tensor:
    """``[graphs, rivals]``: how far the true class is proved to lead each other class."""
    program = enclosure.program

    def lines(index: int, coefficient: Tensor) -> tuple[Tensor, Tensor]:
        op = program.ops[index]
        return op.function(program.weights).pull_back(coefficient, enclosure.spans[op.inputs[0]], None)  # type: ignore[attr-defined]

    step = max(1, _COEFFICIENTS // max(1, max(map(len, enclosure.centres)) * max(program.widths)))
    # Training keeps every group for its gradients, so that nothing would be saved.
    step = program.num_classes if enclosure.centres[-1].requires_grad else step
    starts = range(0, program.num_classes - 1, step)
    return torch.cat([rival_leads(enclosure, lines, slice(start, start + step))[0] for start in starts], 1)


def quick_bounds(program: Program, graphs: Graphs, eps: Tensor | float) -> Tensor:
    """:func:`rival_bounds` from one differentiable pass."""
    return rival_bounds(Relaxation(program, graphs, radii(eps, program, graphs), lean=True))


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
    if not len(graphs) or not (effort.cone_rows or effort.slope_steps):
        return bounds
    refine = partial(back_substitute, cone_rows=effort.cone_rows) if effort.cone_rows else None
    boxes = override and override(graphs)
    relaxation = Relaxation(program, graphs, radii(eps, program, graphs), refine, boxes, lean=True)
    if refine is not None:
        bounds = bounds.maximum(proved(rival_bounds(relaxation)).amin(1))
    most = MAX_TUNED_NUMBERS // ((program.num_classes - 1) * sum(program.widths))
    undecided = ((bounds <= threshold) & (graphs.sizes <= most)).nonzero()[:, 0]
    for part in chunks(take(graphs.sizes, undecided), min(_TUNED_NODES, 1 + most // 4)) if effort.slope_steps else ():
        index = undecided[part]
        bound = TunableBound.start(relaxation.keeping(relaxation.mask(index)), effort.cone_rows)
        bounds = bounds.index_copy(0, index, tune(bound, bounds[index], threshold, effort.slope_steps))
    return bounds


def feature_bound(program: Program, graphs: Graphs, eps: Tensor | float, threshold: float, effort: Effort) -> Tensor:
    """A proved bound on each graph's robust margin, with effort spent only where one pass is not enough."""
    bounds = proved(quick_bounds(program, graphs, eps)).amin(1)
    undecided = (bounds <= threshold).nonzero()[:, 0]
    eps = take(eps, undecided) if isinstance(eps, Tensor) else eps
    tightened = tighten(program, graphs.select(undecided), eps, bounds[undecided], threshold, effort)
    return bounds.index_copy(0, undecided, tightened)
