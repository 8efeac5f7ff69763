"""Evaluates many flip sets exactly, recomputing only the nodes that each one reaches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.ops import Attend, Mix, RowOp, WiredOp, is_propagation
from pyg_bound.program.pattern import Pattern
from pyg_bound.program.program import Program, as_logits
from pyg_bound.program.segments import chunks, expand, offsets, take
from pyg_bound.program.wiring import Degree, Edges, Wiring, degree_factor

#: Numbers in one chunk's widest value: few enough to stay in the cache.
_CHUNK = 2**21
#: Nodes and edges in one chunk of whole graphs.
_WHOLE_CHUNK = 2**15
_UNREACHED = 2**62
_NOTHING = -1


@dataclass(frozen=True)
class _Entries:
    """The edges into some reached rows, after the flips."""

    counts: Tensor
    node: Tensor
    candidate: Tensor
    place: Tensor


class _Reach:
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
        if distance == _NOTHING:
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


class FlipEvaluator:
    """The logits of simple undirected graphs under any number of flip sets."""

    def __init__(self, program: Program, graphs: Graphs) -> None:
        self.program, self.graphs = program, graphs
        self.clean = program.values(graphs)
        # How far from its flips a candidate changes each node value.
        self.distances: list[int] = []
        for op in program.ops:
            distance = max((self.distances[index] for index in op.inputs), default=_NOTHING)
            if is_propagation(op):
                distance = max(distance, 0 if op.wiring.source else _NOTHING) + 1
            self.distances.append(distance)
        spread = Wiring("neighbours", Edges(keep_loops=False, added_loops=1)).pattern(graphs, program.dtype)
        self._walks = spread.weight.new_ones(graphs.num_nodes)
        for _ in range(self.distances[-1]):
            self._walks = (spread @ self._walks).clamp(max=graphs.num_nodes)

    def logits(self, owner: Tensor, flips: Tensor) -> Tensor:
        """``[candidates, classes]`` for graph ``owner[c]`` with the distinct local pairs ``flips[c]`` toggled."""
        graphs = self.graphs
        if not flips.numel() or not self.program.reads_edges:
            return as_logits(take(self.clean[-1], owner))
        sizes = take(graphs.sizes, owner)
        reached = self._walks[flips + take(graphs.ptr, owner)[:, None, None]].sum((1, 2)).minimum(sizes)
        if any(op.wiring.kind == "pool" and not isinstance(op, Mix) for op in self.program.wired_ops):
            reached = sizes
        entries = reached * take(1 + graphs.edge_ptr.diff() / graphs.sizes, owner)
        costs = entries * max(self.program.widths) / 3 + sizes
        return as_logits(torch.cat([self._outputs(owner[part], flips[part]) for part in chunks(costs, _CHUNK)]))

    def _outputs(self, owner: Tensor, flips: Tensor) -> Tensor:
        program, distances = self.program, self.distances
        if program.has_edge_values:
            return program.values(self.graphs.flipped(owner, flips))[-1]
        reach = _Reach(self.graphs, owner, flips, program.dtype)
        changed: dict[int, Tensor] = {}
        last_use = {source: index for index, op in enumerate(program.ops) for source in op.inputs}

        def rows(index: int, distance: int) -> Tensor:
            """A value on every row within ``distance``, which may be further than it has changed."""
            if program.levels[index] == "graph":
                return changed[index] if index in changed else take(self.clean[index], owner)
            if distances[index] == distance:
                return changed[index]
            unchanged = take(self.clean[index], reach.nodes(distances[index], distance))
            return torch.cat([changed[index], unchanged]) if index in changed else unchanged

        def table(index: int) -> Tensor:
            return torch.cat([changed[index], self.clean[index]]) if index in changed else self.clean[index]

        for index, op in enumerate(program.ops):
            distance = distances[index]
            if distance == _NOTHING:
                continue
            if isinstance(op, RowOp):
                changed[index] = op.apply([rows(source, distance) for source in op.inputs], program.weights)
            elif is_propagation(op):
                inputs = [table(source) for source in op.inputs]
                pattern = reach.pattern(op.wiring, distances[op.inputs[0]], distance, len(inputs[0]))
                if isinstance(op, Attend):
                    inputs[2] = rows(op.inputs[2], distance)
                changed[index] = op.combine(inputs, pattern)
            else:
                assert isinstance(op, WiredOp)
                changed[index] = self._pool(op, index, reach, owner, changed[op.inputs[0]])
            for source in op.inputs:
                if last_use[source] == index:
                    changed.pop(source, None)
        return changed[len(program.ops) - 1]

    def _pool(self, op: WiredOp, index: int, reach: _Reach, owner: Tensor, rows: Tensor) -> Tensor:
        distance, clean = self.distances[index], self.clean[op.inputs[0]]
        if not isinstance(op, Mix):
            nodes = self.graphs.nodes_of(owner)
            source = reach.lookup(torch.arange(len(nodes), device=nodes.device), nodes, distance)
            table = torch.cat([rows, clean])
            return op.combine([table], Pattern(reach.places, source, rows.new_ones(len(nodes)), len(table)))
        change = rows.new_zeros(len(owner), rows.size(1))
        for (node, candidate), part in zip(reach.rings, rows.tensor_split(reach.sizes[:distance]), strict=False):
            # Within a ring the rows are in order of candidate.
            boundaries = offsets(torch.bincount(candidate, minlength=len(owner)))
            position, weight = torch.arange(len(node), device=node.device), rows.new_ones(len(node))
            change += Pattern(boundaries, position, weight, len(node)) @ part
            change -= Pattern(boundaries, node, weight, len(clean)) @ clean
        if op.wiring.mean:
            change /= take(self.graphs.sizes, owner)[:, None]
        return take(self.clean[index], owner) + change


def on_flipped(graphs: Graphs, owner: Tensor, flips: Tensor, score: Callable[[Graphs], Tensor]) -> Tensor:
    """Scores whole flipped graphs, a bounded number at a time."""
    costs = take(graphs.sizes + graphs.edge_ptr.diff(), owner)
    return torch.cat([score(graphs.flipped(owner[part], flips[part])) for part in chunks(costs, _WHOLE_CHUNK)])
