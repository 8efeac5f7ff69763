"""A mean-value bound: the output changes by each propagation's own change times an interval gradient."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.intervals import Interval
from pyg_bound.program.ops import Activate, Add, Concat, Linear, Mix, Op, Scale, Select, Shift, WiredOp, is_propagation
from pyg_bound.program.program import Program, rival_directions
from pyg_bound.program.segments import segment_sum, take


def interval_step(program: Program, graphs: Graphs, op: Op, inputs: Sequence[Interval]) -> Interval:
    """The range of a step that does not run along edges."""
    match op:
        case Linear():
            return inputs[0] @ op.matrix(program.weights)
        case Scale():
            return inputs[0] * Interval.point(op.factor(program.weights))
        case Activate():
            return op.function(program.weights).image(inputs[0])
    # Shifting, adding, concatenating and pooling are all increasing.
    lower, upper = ([getattr(span, end) for span in inputs] for end in ("lower", "upper"))
    return Interval(program.step(op, lower, graphs), program.step(op, upper, graphs))


def interval_gradients(
    program: Program,
    graphs: Graphs,
    start: Callable[[int], Interval],
    span: Callable[[int], Interval],
    follow_edges: bool,
) -> Iterator[tuple[int, WiredOp, Interval]]:
    """Yields each propagation with a range of coefficients ``[nodes, rivals, width]`` for its output.

    Between a reference within ``start`` and any run within ``span``, each lead over a rival changes by at
    least the sum, over propagations, of the least product of those coefficients and the change that arises
    there. With ``follow_edges``, a change in a propagation's input is passed on along the present edges.
    """
    last = len(program.ops) - 1
    pending = {last: [Interval.point(rival_directions(graphs.y, program.widths[-1], program.dtype))]}
    for index in range(last, -1, -1):
        if index not in pending or not program.follows_edges[index]:
            continue
        op, gradient = program.ops[index], reduce(Interval.__add__, pending.pop(index))
        if is_propagation(op):
            yield index, op, gradient
            if not follow_edges or not isinstance(op, Mix | Select):
                continue
        if any(program.follows_edges[source] for source in op.inputs):
            for source, part in zip(op.inputs, _pull_back(program, graphs, op, gradient, start, span), strict=True):
                pending.setdefault(source, []).append(part)


def _pull_back(
    program: Program,
    graphs: Graphs,
    op: Op,
    gradient: Interval,
    start: Callable[[int], Interval],
    span: Callable[[int], Interval],
) -> list[Interval]:
    match op:
        case Linear():
            return [gradient @ op.matrix(program.weights).T]
        case Scale():
            return [gradient * Interval.point(op.factor(program.weights))]
        case Shift() | Add():
            return [gradient] * len(op.inputs)
        case Concat():
            widths = [program.widths[source] for source in op.inputs]
            return list(map(Interval, gradient.lower.split(widths, 2), gradient.upper.split(widths, 2)))
        case Mix():
            return [gradient.mixed(op.wiring.pattern(graphs, program.dtype).transposed)]
        case Select():
            # An order statistic changes by a convex combination of its entries' changes.
            pattern = op.wiring.pattern(graphs, program.dtype)
            entries = gradient.with_zero().map(lambda rows: take(rows, pattern.target))
            if op.statistic == "max":
                values = span(op.inputs[0]).map(lambda rows: take(rows, pattern.source))
                outdone = values.upper < take(pattern.largest(values.lower), pattern.target)
                entries = entries.map(lambda rows: rows * ~outdone[:, None])
            return [entries.map(lambda rows: segment_sum(rows, pattern.source, pattern.num_sources))]
        case Activate():
            upward, downward = op.function(program.weights).secants(start(op.inputs[0]), span(op.inputs[0]))
            # Only the least coefficient matters for a rise, and only the greatest for a fall. Where they
            # cross the function is convex, and any slope between them is a valid tangent.
            rising = (gradient * upward.map(_per_rival)).lower
            falling = (gradient * downward.map(_per_rival)).upper
            middle = torch.lerp(rising, falling, 0.5)
            return [Interval(torch.minimum(rising, middle), torch.maximum(falling, middle))]
    raise NotImplementedError(f"the verifier has no rule for {op}")


def _per_rival(values: Tensor) -> Tensor:
    return values[:, None]
