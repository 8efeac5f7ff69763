"""Cuts a batch into parts that fit in memory and share one flip budget."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import Program
from pyg_bound.program.segments import chunks, segment_sum, take
from pyg_bound.threat import Threat

#: Numbers in one value of a part, over all rival classes.
_PART = 2**20
_BLACKBOX_WIDTH = 64
#: More flips than any graph has pairs.
ANY_BUDGET = 2**62


def budgets(graphs: Graphs, threat: Threat) -> Tensor:
    """The flips allowed in each graph."""
    if not threat.flips:
        return torch.zeros_like(graphs.sizes)
    edges = segment_sum(graphs.degree, graphs.batch, len(graphs)) // 2
    return edges.new_tensor(list(map(threat.budget, graphs.sizes.tolist(), edges.tolist())))


def parts(graphs: Graphs, allowed: Tensor, threat: Threat, program: Program | None) -> Iterator[tuple[Tensor, int]]:
    """Each part's graphs and its budget, which may exceed a small graph's number of pairs."""
    width = _BLACKBOX_WIDTH if program is None else max(program.widths) * (program.num_classes - 1)
    costs = (graphs.sizes + graphs.edge_ptr.diff() // 4) * width
    # Under "any" a graph's budget is all of its pairs, and so is any larger number.
    shared = threat.flips if isinstance(threat.flips, int) else ANY_BUDGET if threat.flips == "any" else None
    allowed = allowed if shared is None else torch.full_like(allowed, min(shared, ANY_BUDGET))
    for budget in allowed.unique().tolist():
        index = (allowed == budget).nonzero()[:, 0]
        for part in chunks(take(costs, index), _PART):
            yield index[part], budget
