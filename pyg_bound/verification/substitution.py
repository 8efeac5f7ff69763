"""Tightens the range of single units by back-substitution within their receptive fields."""

import torch
from torch import Tensor

from pyg_bound.program.ops import WiredOp
from pyg_bound.program.segments import chunks, offsets, segment_sum, take
from pyg_bound.program.wiring import row_owner
from pyg_bound.verification.backward import Rows, largest_drop
from pyg_bound.verification.relaxation import Relaxation

#: Units of one row that travel together and share the index work.
_GROUP = 2
#: Numbers in one chunk's coefficients.
_CHUNK = 2**21


def _cone_sizes(relaxation: Relaxation, index: int) -> Tensor:
    """An estimate of how many nodes each row of a value depends on."""
    program, graphs = relaxation.program, relaxation.graphs
    sizes: list[Tensor] = []
    for op, level, centre in zip(program.ops[: index + 1], program.levels, relaxation.centres, strict=False):
        size = (
            torch.stack([sizes[source] for source in op.inputs]).amax(0) if op.inputs else centre.new_ones(len(centre))
        )
        if isinstance(op, WiredOp):
            pattern = op.wiring.pattern(graphs, program.dtype)
            size = pattern.total(take(size, pattern.source)).minimum(take(graphs.sizes, row_owner(level, graphs)))
        sizes.append(size)
    return sizes[index].clamp(min=1)


def back_substitute(relaxation: Relaxation, index: int, wanted: Tensor, cone_rows: int) -> Tensor:
    """A radius for the wanted units of a value; +inf elsewhere, and in graphs where it costs too much."""
    program, graphs = relaxation.program, relaxation.graphs
    owner = row_owner(program.levels[index], graphs)
    cost = _cone_sizes(relaxation, index) * take(1 + graphs.edge_ptr.diff() / graphs.sizes, owner)
    affordable = segment_sum(cost * wanted.sum(1), owner, len(graphs)) <= cone_rows * graphs.sizes
    wanted = wanted & take(affordable, owner)[:, None]
    row, unit = wanted.nonzero().T
    counts = wanted.sum(1)
    groups = (counts + _GROUP - 1) // _GROUP
    slot = torch.arange(len(row), device=row.device) + take(offsets(groups)[:-1] * _GROUP - offsets(counts)[:-1], row)
    group_row = torch.repeat_interleave(groups)
    # Spare slots ask about unit 0, and the answer is dropped.
    slot_unit = unit.new_zeros(len(group_row) * _GROUP).index_copy(0, slot, unit).view(-1, _GROUP)
    identity = torch.diag(cost.new_ones(wanted.size(1)))
    found = [cost.new_zeros(0, _GROUP)]
    for part in chunks(take(cost, group_row) * _GROUP * max(program.widths) / 4, _CHUNK):
        count = part.stop - part.start
        rows = Rows(identity[slot_unit[part]], torch.arange(count, device=row.device), group_row[part])
        found.append(largest_drop(relaxation, index, rows, count))
    radius = torch.full_like(relaxation.centres[index], torch.inf)
    return radius.index_put((row, unit), take(torch.cat(found).flatten(), slot))
