"""Single units as linear functions of the input, by back-substitution within their receptive fields."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyg_bound.program.ops import WiredOp
from pyg_bound.program.segments import chunks, offsets, segment_sum, take
from pyg_bound.program.wiring import row_owner
from pyg_bound.verification.backward import Rows, Substituted, substitute
from pyg_bound.verification.enclosure import Enclosure
from pyg_bound.verification.gated_norms import norm

#: Units of one row that travel together and share the index work.
_GROUP = 2
#: Numbers in one chunk's coefficients.
_CHUNK = 2**20


def cone_costs(enclosure: Enclosure, index: int) -> Tensor:
    """For each row of a value, an estimate of the nodes and edges that it depends on."""
    program, graphs = enclosure.program, enclosure.graphs
    sizes: list[Tensor] = []
    for op, level, centre in zip(program.ops[: index + 1], program.levels, enclosure.centres, strict=False):
        size = torch.stack([sizes[i] for i in op.inputs]).amax(0) if op.inputs else centre.new_ones(len(centre))
        if isinstance(op, WiredOp):
            pattern = op.wiring.pattern(graphs, program.dtype)
            size = pattern.total(take(size, pattern.source)).minimum(take(graphs.sizes, row_owner(level, graphs)))
        sizes.append(size)
    density = 1 + graphs.edge_ptr.diff().float() / graphs.sizes
    return sizes[index].clamp(min=1) * take(density, row_owner(program.levels[index], graphs))


@dataclass(frozen=True)
class Units:
    """The wanted units of a value, in the graphs where their cones have at most ``cone_rows`` rows per node.

    Attributes:
        slot: Each unit's place among the functions asked about, which come in groups.
    """

    enclosure: Enclosure
    index: int
    row: Tensor
    channel: Tensor
    slot: Tensor
    group_row: Tensor
    group_cost: Tensor

    @staticmethod
    def choose(enclosure: Enclosure, index: int, wanted: Tensor, cone_rows: Tensor | int) -> "Units":
        graphs = enclosure.graphs
        owner, cost = row_owner(enclosure.program.levels[index], graphs), cone_costs(enclosure, index)
        affordable = segment_sum(cost * wanted.sum(1), owner, len(graphs)) <= cone_rows * graphs.sizes
        wanted = wanted & take(affordable, owner)[:, None]
        row, channel = wanted.nonzero().T
        counts = wanted.sum(1)
        groups = (counts + _GROUP - 1) // _GROUP
        spare_before = offsets(groups)[:-1] * _GROUP - offsets(counts)[:-1]
        slot = torch.arange(len(row), device=row.device) + take(spare_before, row)
        group_row = torch.repeat_interleave(groups)
        return Units(enclosure, index, row, channel, slot, group_row, take(cost, group_row))

    def substituted(self) -> Iterator[tuple[int, Substituted]]:
        """The groups in chunks, each with its first slot."""
        program = self.enclosure.program
        # Spare slots ask about channel 0, and the answer is dropped.
        channels = self.row.new_zeros(len(self.group_row) * _GROUP).index_copy(0, self.slot, self.channel)
        identity = torch.diag(self.group_cost.new_ones(program.widths[self.index]))
        for part in chunks(self.group_cost * _GROUP * max(program.widths) / 4, _CHUNK):
            queries = torch.arange(part.stop - part.start, device=self.row.device)
            rows = Rows(identity[channels.view(-1, _GROUP)[part]], queries, self.group_row[part])
            yield part.start * _GROUP, substitute(self.enclosure, self.index, rows, len(queries))


def back_substitute(enclosure: Enclosure, index: int, wanted: Tensor, cone_rows: int) -> Tensor:
    """A radius for the wanted units of a value; +inf elsewhere, and in graphs where it costs too much."""
    units = Units.choose(enclosure, index, wanted, cone_rows)
    radius = torch.full_like(enclosure.centres[index], torch.inf)
    found = [part.drop.flatten() for _, part in units.substituted()]
    return radius.index_put((units.row, units.channel), take(torch.cat(found), units.slot)) if found else radius


@dataclass(frozen=True)
class Cones:
    """Unit k lies within ``slack[k]`` of its centre plus ``Σ direction[e] · δ[node[e]]`` over its entries e."""

    row: Tensor
    channel: Tensor
    slack: Tensor
    unit: Tensor
    node: Tensor
    direction: Tensor

    @cached_property
    def length(self) -> Tensor:
        return norm(self.direction, 1)[:, None]

    def keeping(self, rows: Tensor, nodes: Tensor) -> tuple["Cones", Tensor]:
        """The cones within masks of rows and nodes, renumbered, and the units that stay."""
        kept = take(rows, self.row)
        units, entries = kept.nonzero()[:, 0], take(kept, self.unit).nonzero()[:, 0]

        def renumbered(mask: Tensor, values: Tensor, index: Tensor) -> Tensor:
            return take(mask.cumsum(0) - 1, take(values, index))

        per_unit = renumbered(rows, self.row, units), take(self.channel, units), take(self.slack, units)
        ends = renumbered(kept, self.unit, entries), renumbered(nodes, self.node, entries)
        return Cones(*per_unit, *ends, take(self.direction, entries)), units


def find_cones(enclosure: Enclosure, index: int, wanted: Tensor, cone_rows: Tensor | int) -> Cones | None:
    units = Units.choose(enclosure, index, wanted, cone_rows)
    count = len(units.row)
    unit_at = units.slot.new_full((len(units.group_row) * _GROUP,), -1)
    unit_at[units.slot] = torch.arange(count, device=unit_at.device)
    slacks, entries = [], []
    for first, part in units.substituted():
        slacks.append(part.gaps.flatten())
        if part.features is not None and part.features.query is not None and part.features.row is not None:
            slots = first + part.features.query[:, None] * _GROUP + torch.arange(_GROUP, device=unit_at.device)
            unit = take(unit_at, slots.flatten())
            used = (unit >= 0).nonzero()[:, 0]
            direction = take(part.features.coefficient.flatten(0, 1), used)
            entries.append((take(unit, used), take(part.features.row, used // _GROUP), direction))
    if not entries:
        return None
    unit, node, direction = (torch.cat(parts) for parts in zip(*entries, strict=True))
    return Cones(units.row, units.channel, take(torch.cat(slacks), units.slot), unit, node, direction)
