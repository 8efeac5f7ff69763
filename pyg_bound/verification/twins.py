"""Interchangeable nodes, whose flip sets need not all be searched."""

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.segments import take

NO_TWIN = -1


def previous_twins(graphs: Graphs) -> Tensor:
    """For each node, the local index of the last earlier node that it can swap with, or ``NO_TWIN``.

    Twins have equal features and loops, and either no neighbour or the same single one.
    """
    twins = torch.full_like(graphs.batch, NO_TWIN)
    if graphs.node_attrs:
        return twins
    sender, receiver = graphs.links
    nodes = (graphs.degree <= 1).nonzero()[:, 0]
    # An isolated node is keyed by its graph in place of a neighbour.
    anchor = (-1 - graphs.batch).scatter(0, receiver, sender)
    anchor, order = take(anchor, nodes).sort(stable=True)
    nodes = take(nodes, order)
    alike = (anchor.diff() == 0) & (take(graphs.loops, nodes).diff() == 0)
    if graphs.x is not None:
        rows = take(graphs.x, nodes)
        alike &= (rows[1:] == rows[:-1]).all(1)
    return twins.index_copy(0, nodes[1:][alike], take(graphs.local_index, nodes[:-1][alike]))


def is_canonical(twins: Tensor, start: Tensor, flips: Tensor) -> Tensor:
    """Whether the last flip of each set uses no node whose previous twin is unused.

    Among flip sets that differ by swapping twins, the first in lexicographic order passes this test at
    every length, so a search in that order loses no case.
    """
    needed = twins[flips[:, -1] + start[:, None]]
    return ((needed == NO_TWIN) | (needed[:, :, None] == flips.flatten(1)[:, None]).any(2)).all(1)
