"""Lower bounds on the margin that hold whatever the edges are."""

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.intervals import Interval
from pyg_bound.program.ops import Activate, Linear, Mix, Scale, WiredOp, is_propagation
from pyg_bound.program.program import Program, spectral_norm
from pyg_bound.program.segments import segment_sum
from pyg_bound.program.wiring import row_owner
from pyg_bound.verification.features import radii, rival_bounds
from pyg_bound.verification.relaxation import Override, Relaxation
from pyg_bound.verification.rewired import any_range
from pyg_bound.verification.secants import interval_gradients


def boxes(graphs: Graphs) -> Override:
    return lambda op, values: any_range(op, graphs, values)


def _silence(op: WiredOp, values: Interval) -> Interval:
    return Interval.point(torch.zeros_like(values.lower))


def any_adjacency_bounds(program: Program, graphs: Graphs, eps: float) -> Tensor:
    """``[graphs, rivals]``, differentiable: the better of two bounds.

    One treats every message as free within its box. The other starts from the model without messages and
    charges each propagation the less of its box and its norm, which does not grow with the graph.
    """
    radius = radii(eps, program, graphs)
    boxed = Relaxation(program, graphs, radius, override=boxes(graphs))
    bounds = rival_bounds(boxed)
    if not any(op.wiring.is_normalised for op in program.wired_ops):
        return bounds
    silent = Relaxation(program, graphs, radius, override=_silence)
    message_norms = _distances(boxed, silent)
    from_silence = rival_bounds(silent)

    def span(index: int) -> Interval:
        return boxed.span(index).hull(silent.span(index))

    for index, _, gradient in interval_gradients(program, graphs, silent.span, span, follow_edges=False):
        by_box = (gradient * boxed.span(index).map(lambda rows: rows[:, None])).lower.sum(2)
        by_norm = _frobenius(gradient.magnitude, graphs.batch, graphs) * message_norms[index][:, None]
        from_silence = from_silence + torch.maximum(segment_sum(by_box, graphs.batch, len(graphs)), -by_norm)
    return torch.fmax(bounds, from_silence)


def _frobenius(values: Tensor, owner: Tensor, graphs: Graphs) -> Tensor:
    return segment_sum(values.square().sum(-1) + torch.finfo(values.dtype).tiny, owner, len(graphs)).sqrt()


def _distances(boxed: Relaxation, silent: Relaxation) -> list[Tensor]:
    """For each value and graph, how far in Frobenius norm it lies from its value without messages."""
    program, graphs = boxed.program, boxed.graphs
    distances: list[Tensor] = []

    def norm(span: Interval, index: int) -> Tensor:
        return _frobenius(span.magnitude, row_owner(program.levels[index], graphs), graphs)

    for index, op in enumerate(program.ops):
        distance = sum((distances[source] for source in op.inputs), boxed.centres[-1].new_zeros(len(graphs)))
        if not program.follows_edges[index]:
            pass
        elif is_propagation(op):
            by_box = norm(boxed.span(index), index)
            by_norm = distance + norm(silent.span(op.inputs[0]), op.inputs[0])
            distance = torch.minimum(by_box, by_norm) if isinstance(op, Mix) and op.wiring.is_normalised else by_box
        elif isinstance(op, Linear):
            distance = distance * spectral_norm(op.matrix(program.weights))
        elif isinstance(op, Scale):
            distance = distance * op.factor(program.weights).abs().max()
        elif isinstance(op, Activate):
            distance = distance * op.function(program.weights).lipschitz
        distances.append(distance)
    return distances
