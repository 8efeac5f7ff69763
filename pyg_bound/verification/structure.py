"""Lower bounds on the margin when edges flip, with or without moving features."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.effort import Effort
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.influence import MAX_SCANNED_NODES
from pyg_bound.program.program import Program
from pyg_bound.verification.any_adjacency import any_adjacency_bounds, boxes
from pyg_bound.verification.features import tighten
from pyg_bound.verification.leaves import ForwardLeaves, ProgramLeaves
from pyg_bound.verification.proved import proved
from pyg_bound.verification.search import FlipSearch, Leaves

#: Larger budgets are bounded as if any adjacency were allowed.
MAX_SEARCHED_FLIPS = 64


@dataclass(frozen=True)
class StructureProof:
    """``suspects`` are the graphs with the least promising flips that the search met."""

    bounds: Tensor
    suspects: Graphs


def structure_bound(
    model: Program | Callable[[Graphs], Tensor],
    graphs: Graphs,
    eps: float,
    budget: int,
    known: Tensor,
    threshold: float,
    effort: Effort,
) -> StructureProof:
    """Bounds the margin over all sets of at most ``budget`` flips.

    Args:
        model: A program, or for ``eps = 0`` any function from graphs to logits.
        known: A proved bound for each graph without flips.
    """
    pairs = graphs.sizes * (graphs.sizes - 1) // 2
    bounds = known.where(pairs == 0, -torch.inf)
    searchable = (pairs > 0) & (graphs.sizes <= MAX_SCANNED_NODES) & (pairs.clamp(max=budget) <= MAX_SEARCHED_FLIPS)
    # With every pair free there are 2^pairs sets, and the relaxation prunes next to none.
    searchable &= (pairs > budget) | (2.0 ** pairs.double() <= max(effort.candidates, 2))
    if isinstance(model, Program) and not model.has_edge_values and (budget > 3 or not bool(searchable.all())):
        index = ((pairs > 0) & (~searchable | (budget > 3))).nonzero()[:, 0]
        bounds[index] = _any_bound(model, graphs.select(index), eps, threshold, effort)
    index = (searchable & (bounds <= threshold)).nonzero()[:, 0]
    if not len(index):
        return StructureProof(bounds.minimum(known), graphs)
    chosen = graphs.select(index)
    leaves: Leaves = (
        ProgramLeaves(model, chosen, eps, threshold, effort)
        if isinstance(model, Program)
        else ForwardLeaves(model, chosen)
    )
    search = FlipSearch(leaves, chosen, min(budget, MAX_SEARCHED_FLIPS), threshold, effort.candidates)
    bounds[index] = bounds[index].maximum(search.run(known[index]))
    used = search.worst_flips[..., 0] >= 0
    first, second = (search.worst_flips + graphs.ptr[index, None, None])[used].T
    return StructureProof(bounds.minimum(known), graphs.toggled(first, second))


def _any_bound(program: Program, graphs: Graphs, eps: float, threshold: float, effort: Effort) -> Tensor:
    if not len(graphs):
        return graphs.y.to(program.dtype)
    bounds = proved(any_adjacency_bounds(program, graphs, eps)).amin(1)
    index = (bounds <= threshold).nonzero()[:, 0]
    chosen = graphs.select(index)
    return bounds.index_copy(0, index, tighten(program, chosen, eps, bounds[index], threshold, effort, boxes))
