"""The backward half of the verifier (CROWN, Zhang et al. 2018), on whole batches or on receptive fields."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyg_bound.program.ops import Activate, Add, Concat, Input, Linear, Mix, Scale, Shift
from pyg_bound.program.pattern import Pattern
from pyg_bound.program.program import rival_directions
from pyg_bound.program.segments import expand, offsets, segment_sum, take
from pyg_bound.program.wiring import row_owner
from pyg_bound.verification.enclosure import Enclosure
from pyg_bound.verification.gated_norms import norm
from pyg_bound.verification.linearise import Link


@dataclass(frozen=True)
class Rows:
    """Linear functions of a value: ``coefficient[r, u]`` weighs row ``row[r]`` for function u of ``query[r]``.

    Without ``row`` there is one query per graph, and it weighs every row of that graph.
    """

    coefficient: Tensor
    query: Tensor | None = None
    row: Tensor | None = None

    def at(self, values: Tensor) -> Tensor:
        """A ``[rows, width]`` tensor, lined up with the coefficients."""
        return (values if self.row is None else take(values, self.row))[:, None]

    def having(self, coefficient: Tensor) -> "Rows":
        return replace(self, coefficient=coefficient)

    def through(self, pattern: Pattern, channel_weight: Tensor | None = None) -> "Rows":
        """The same functions, of the pattern's input."""
        if self.row is None or self.query is None:
            if channel_weight is None:
                return Rows(pattern.transposed @ self.coefficient)
            entries = take(self.coefficient, pattern.target) * channel_weight[:, None]
            return Rows(segment_sum(entries, pattern.source, pattern.num_sources))
        entry, origin, _ = expand(pattern.boundaries, self.row)
        query, row = take(self.query, origin), take(pattern.source, entry)
        if channel_weight is None:
            return _collect(self.coefficient, origin, take(pattern.weight, entry), query, row, pattern.num_sources)
        entries = take(self.coefficient, origin) * take(channel_weight, entry)[:, None]
        return _collect(entries, None, None, query, row, pattern.num_sources)


def _collect(
    values: Tensor, origin: Tensor | None, weight: Tensor | None, query: Tensor, row: Tensor, size: int
) -> Rows:
    """Adds up ``weight · values[origin]`` by (query, row)."""
    keys, order = (query * size + row).sort()
    keys, counts = keys.unique_consecutive(return_counts=True)
    source = order if origin is None else take(origin, order)
    weight = values.new_ones(len(order)) if weight is None else take(weight, order)
    query = keys // size
    return Rows(Pattern(offsets(counts), source, weight, len(values)) @ values, query, keys - query * size)


def _merge(parts: Sequence[Rows], size: int) -> Rows:
    first, *others = parts
    if all(part.row is first.row for part in others):
        return first.having(sum((part.coefficient for part in others), first.coefficient))
    values, query, row = (
        torch.cat([getattr(part, name) for part in parts]) for name in ("coefficient", "query", "row")
    )
    return _collect(values, None, None, query, row, size)


def _follow(rows: Rows, link: Link, width: int) -> Rows:
    rows = (
        rows.having(rows.coefficient * rows.at(link.weight))
        if link.pattern is None
        else rows.through(link.pattern, link.weight)
    )
    return rows if link.weight.size(1) == width else rows.having(rows.coefficient.unflatten(2, (width, -1)).sum(3))


#: Given an activation's step and its coefficients, ``(a, b)`` with ``coefficient·f(z) ≥ a·z + b``.
Lines = Callable[[int, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Substituted:
    """How far below its value at the centre each function can fall, ``[queries, functions]``.

    Attributes:
        gaps: The part of ``drop`` that is due to the relaxation of nonlinear steps.
        features: The functions' coefficients on the features, which account for the rest.
    """

    drop: Tensor
    gaps: Tensor
    features: Rows | None


def rival_leads(enclosure: Enclosure, lines: Lines, rivals: slice = slice(None)) -> tuple[Tensor, Rows | None]:
    """Lower bounds ``[graphs, rivals]`` on the true class's leads, and their coefficients on the features."""
    program, graphs = enclosure.program, enclosure.graphs
    directions = rival_directions(graphs.y, program.widths[-1], program.dtype)[:, rivals]
    found = substitute(enclosure, len(program.ops) - 1, Rows(directions), len(graphs), lines)
    return (directions * enclosure.centres[-1][:, None]).sum(2) - found.drop, found.features


def substitute(
    enclosure: Enclosure, start: int, rows: Rows, num_queries: int, lines: Lines | None = None
) -> Substituted:
    """Without ``lines`` each activation keeps the forward pass's band, and the drop bounds the rise as well."""
    program, graphs, centres = enclosure.program, enclosure.graphs, enclosure.centres
    gaps = moved = rows.coefficient.new_zeros(num_queries, rows.coefficient.size(1))
    features = None
    pending: defaultdict[int, list[Rows]] = defaultdict(list, {start: [rows]})
    for index in range(start, -1, -1):
        if index not in pending or not enclosure.moves[index]:
            continue
        op, rows = program.ops[index], _merge(pending.pop(index), len(centres[index]))
        coefficient, loss, passed = rows.coefficient, None, []
        query = row_owner(program.levels[index], graphs) if rows.query is None else rows.query
        if isinstance(op, Activate) and lines is not None:
            source = op.inputs[0]
            slope, offset = lines(index, coefficient)
            loss = (coefficient * rows.at(centres[index]) - torch.addcmul(offset, slope, rows.at(centres[source]))).sum(
                2
            )
            passed = [rows.having(slope)]
        elif index in enclosure.steps:
            step = enclosure.steps[index]
            loss = (coefficient.abs() * rows.at(step.gap)).sum(2)
            passed = [_follow(rows, link, program.widths[link.source]) for link in step.links]
        elif isinstance(op, Input) and enclosure.node_eps is not None:
            moved, features = moved.index_add(0, query, norm(coefficient, 2) * rows.at(enclosure.node_eps)), rows
        elif isinstance(op, Linear):
            passed = [rows.having(coefficient @ op.matrix(program.weights).T)]
        elif isinstance(op, Scale):
            passed = [rows.having(coefficient * op.factor(program.weights))]
        elif isinstance(op, Shift | Add):
            passed = [rows] * len(op.inputs)
        elif isinstance(op, Concat):
            passed = [rows.having(part) for part in coefficient.split([program.widths[i] for i in op.inputs], 2)]
        elif isinstance(op, Mix):
            passed = [rows.through(op.wiring.pattern(graphs, program.dtype))]
        else:
            raise NotImplementedError(f"the verifier has no rule for {op}")
        if loss is not None:
            gaps = gaps.index_add(0, query, loss)
        for source, part in zip(op.inputs, passed, strict=False):
            pending[source].append(part)
    return Substituted(gaps + moved, gaps, features)
