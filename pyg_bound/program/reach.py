"""The nodes that each of many flip sets can reach, and the edges into them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.pattern import Pattern
from pyg_bound.program.segments import expand, offsets, take
from pyg_bound.program.wiring import Degree, Edges, Wiring, degree_factor

#: The distance of a value that no flip changes.
NOTHING = -1
_UNREACHED = 2**62


@dataclass(frozen=True)
class _Entries:
    """The edges into some reached rows, after the flips."""

    counts: Tensor
    node: Tensor
    candidate: Tensor
    place: Tensor


class Reach:
    """The nodes within each distance of a candidate's flips, nearest first.

    Each candidate has a place for every node of its graph. A row is a reached place, and the rows within
    distance r are the first ``sizes[r]``, so that values of different reach share one numbering.
    """

    def __init__(self, graphs: Graphs, owner: Tensor, flips: Tensor, dtype: torch.dtype) -> None:
        self.graphs, self.dtype = graphs, dtype
        first = take(graphs.ptr, owner)
        self.places = offsets(take(graphs.sizes, owner))
        self.shift = self.places[:-1] - first
        ends = flips + first[:, None, None]
        self.near, self.far = ends.flatten(), ends.flip(2).flatten()
        self.flipper = torch.arange(len(owner), device=owner.device).repeat_interleave(flips[0].numel())
        self.removed = graphs.has_edge(self.near, self.far)
        self.row_at = owner.new_full((int(self.places[-1]),), _UNREACHED)
        self.rings: list[tuple[Tensor, Tensor]] = []
        self.sizes: list[int] = []
        self._entries: dict[tuple[Edges, int], _Entries] = {}
        places = self.near + take(self.shift, self.flipper)
        self._add_ring(self.near, self.flipper, places)
        self.near_row = take(self.row_at, places)
        self.degree = take(graphs.degree, self.rings[0][0]).index_add(0, self.near_row, 1 - 2 * self.removed).to(dtype)

    def _add_ring(self, node: Tensor, candidate: Tensor, place: Tensor) -> None:
        new = (take(self.row_at, place) == _UNREACHED).nonzero()[:, 0]
        # Of several writes to one place just one survives, which removes repeats without sorting.
        self.row_at.scatter_reduce_(0, take(place, new), new, "amin")
        new = new[take(self.row_at, take(place, new)) == new]
        start = self.sizes[-1] if self.sizes else 0
        self.row_at.index_copy_(0, take(place, new), torch.arange(start, start + len(new), device=new.device))
        self.rings.append((take(node, new), take(candidate, new)))
        self.sizes.append(start + len(new))

    def nodes(self, beyond: int, within: int) -> Tensor:
        return torch.cat([node for node, _ in self.rings[beyond + 1 : within + 1]])

    def entries(self, edges: Edges, distance: int) -> _Entries:
        if (edges, distance) not in self._entries:
            if distance == len(self.rings):
                inner = self.entries(edges, distance - 1)
                self._add_ring(inner.node, inner.candidate, inner.place)
            self._entries[edges, distance] = self._find_entries(edges, distance)
        return self._entries[edges, distance]

    def _find_entries(self, edges: Edges, distance: int) -> _Entries:
        ring_node, ring_candidate = self.rings[distance]
        pattern = Wiring("neighbours", edges).pattern(self.graphs, self.dtype)
        members, row, boundaries = expand(pattern.boundaries, ring_node)
        node, counts = take(pattern.source, members), boundaries.diff()
        if distance == 0:
            size = self.graphs.num_nodes
            keys, flipped = row * size + node, self.near_row * size + self.far
            if bool(self.removed.any()):
                keys = keys[~torch.isin(keys, flipped[self.removed])]
            keys = torch.cat([keys, flipped[~self.removed]]).sort().values
            row = keys // size
            node, counts = keys - row * size, torch.bincount(row, minlength=len(ring_node))
        candidate = take(ring_candidate, row)
        return _Entries(counts, node, candidate, node + take(self.shift, candidate))

    def lookup(self, place: Tensor, node: Tensor, distance: int) -> Tensor:
        """Positions in the rows within ``distance`` followed by the unflipped graphs' own rows."""
        if distance == NOTHING:
            return node
        row, size = take(self.row_at, place), self.sizes[distance]
        return row + (row >= size) * (node + size - row)

    def _factor(self, factors: tuple[Degree, ...]) -> Tensor:
        """To be read through ``lookup`` at distance 0."""
        graphs = self.graphs
        clean = graphs.cached(
            (factors, self.dtype), lambda: degree_factor(factors, graphs, graphs.degree.to(self.dtype))
        )
        return torch.cat([degree_factor(factors, graphs, self.degree, self.rings[0][0]), clean])

    def pattern(self, wiring: Wiring, source_distance: int, distance: int, num_sources: int) -> Pattern:
        parts = [self.entries(wiring.edges.listing, ring) for ring in range(distance + 1)]
        counts, node, place = (torch.cat([getattr(p, name) for p in parts]) for name in ("counts", "node", "place"))
        if wiring.source:
            weight = take(self._factor(wiring.source), self.lookup(place, node, 0))
        else:
            weight = torch.ones_like(node, dtype=self.dtype)
        if wiring.target_factors:
            rows = torch.arange(self.sizes[0], device=node.device)
            rows = torch.cat([rows, self.nodes(0, distance) + self.sizes[0]]) if distance else rows
            weight = weight * take(self._factor(wiring.target_factors), rows).repeat_interleave(counts)
        return Pattern(offsets(counts), self.lookup(place, node, source_distance), weight, num_sources)
