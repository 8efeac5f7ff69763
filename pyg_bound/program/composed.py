"""Evaluates a flip set from its prefix and its last flip, recomputing only the nodes that both reach."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.local import FlipEvaluator
from pyg_bound.program.ops import Mix, RowOp
from pyg_bound.program.pattern import Pattern
from pyg_bound.program.program import Program, as_logits
from pyg_bound.program.reach import NOTHING, Reach
from pyg_bound.program.segments import expand, segment_sum, take
from pyg_bound.program.wiring import Wiring, degree_factor

#: The most numbers that the values under all single flips could need.
_MAX_TABLES = 2**28
#: Candidates in one chunk, times nodes, times width.
_CHUNK = 2**21


@dataclass(frozen=True)
class _Part:
    """Flip sets that were evaluated on their own. ``row``, ``distance`` and ``gain`` are ``[sets, nodes]``.

    Attributes:
        gain: The change in each node's degree.
    """

    reach: Reach
    changed: dict[int, Tensor]
    row: Tensor
    distance: Tensor
    gain: Tensor

    @staticmethod
    def of(evaluator: FlipEvaluator, flips: Tensor) -> "_Part":
        reach, changed = evaluator.changes(flips.new_zeros(len(flips)), flips, keep=True)
        row = reach.row_at.view(len(flips), -1)
        distance = torch.searchsorted(row.new_tensor(reach.sizes), row, right=True).to(torch.int16)
        gain = torch.zeros_like(row).index_put_((reach.flipper, reach.near), 1 - 2 * reach.removed, accumulate=True)
        return _Part(reach, changed, row, distance, gain)

    def slots(self, distance: int, offset: int) -> Tensor:
        """Each node's row in a table that starts with the clean rows and has the changed ones at ``offset``."""
        return (self.row + offset).where(
            self.distance <= distance, torch.arange(self.row.size(1), device=self.row.device)
        )


class ComposedEvaluator:
    """For one graph. A node that only one of the two parts reaches has the value that it has under that part."""

    @staticmethod
    def suits(program: Program, sizes: Tensor) -> Tensor:
        linear = not program.has_edge_values and all(
            isinstance(op, RowOp | Mix)
            for op, follows in zip(program.ops, program.follows_edges, strict=True)
            if follows
        )
        return (sizes.double() ** 3 / 2 * sum(program.widths) <= _MAX_TABLES) & linear

    def __init__(self, program: Program, graph: Graphs) -> None:
        self.evaluator = FlipEvaluator(program, graph)
        self.program, self.graph, self.size = self.evaluator.program, graph, graph.num_nodes
        pairs = torch.triu_indices(self.size, self.size, 1, device=graph.device).T
        self.singles = _Part.of(self.evaluator, pairs[:, None])
        self.single_at = pairs.new_zeros(self.size**2)
        self.single_at[pairs[:, 0] * self.size + pairs[:, 1]] = torch.arange(len(pairs), device=graph.device)
        self.signs = torch.ones(self.size**2, dtype=program.dtype, device=graph.device).index_fill(
            0, graph.edge_keys, -1
        )

    def logits(self, flips: Tensor) -> Tensor:
        """``flips`` is ``[candidates, flips, 2]`` with ``i < j`` in each pair, and equal prefixes together."""
        prefixes = flips[:, :-1].flatten(1)
        starts = torch.cat([flips.new_ones(1, dtype=torch.bool), (prefixes[1:] != prefixes[:-1]).any(1)])
        step = max(1, _CHUNK // (self.size * max(self.program.widths)))
        batch = _Batch(self, _Part.of(self.evaluator, flips[starts, :-1]), min(step, len(flips)), flips.size(1))
        prefix, single = starts.cumsum(0) - 1, take(self.single_at, flips[:, -1, 0] * self.size + flips[:, -1, 1])
        chunks = zip(flips.split(step), prefix.split(step), single.split(step), strict=True)
        return as_logits(torch.cat([_Chunk(batch, *chunk).output() for chunk in chunks]))


class _Batch:
    """What the chunks of one call share. A value's table lists its clean, single, prefix and new rows."""

    def __init__(self, composer: ComposedEvaluator, prefixes: _Part, chunk: int, depth: int) -> None:
        self.composer, self.prefixes, self.depth, self._spare = composer, prefixes, depth, chunk * composer.size
        self.slots: dict[int, tuple[Tensor, Tensor, int]] = {}
        for distance in set(composer.evaluator.distances) - {NOTHING}:
            after_singles = composer.size + composer.singles.reach.sizes[distance]
            first_new = after_singles + prefixes.reach.sizes[distance]
            self.slots[distance] = (
                prefixes.slots(distance, after_singles),
                composer.singles.slots(distance, composer.size),
                first_new,
            )
        self._tables: dict[int, Tensor] = {}
        self._factors: dict[Wiring, list[Tensor]] = {}

    def table(self, index: int, new: Tensor) -> Tensor:
        composer = self.composer
        first_new = self.slots[composer.evaluator.distances[index]][2]
        if index not in self._tables:
            self._tables[index] = new.new_empty(first_new + self._spare, new.size(1))
            known = [composer.evaluator.clean[index], composer.singles.changed[index], self.prefixes.changed[index]]
            torch.cat(known, out=self._tables[index][:first_new])
        self._tables[index][first_new : first_new + len(new)] = new
        return self._tables[index][: first_new + len(new)]

    def factors(self, wiring: Wiring) -> list[Tensor]:
        """The source's and the target's, at ``(gain + depth) · nodes + node``."""
        if wiring not in self._factors:
            graph = self.composer.graph
            gains = torch.arange(-self.depth, self.depth + 1, device=graph.device)
            degrees = wiring.degrees_after(graph, gains, self.composer.program.dtype)
            ends = (wiring.source, wiring.target_factors)
            self._factors[wiring] = [degree_factor(end, graph, degrees).flatten() for end in ends]
        return self._factors[wiring]


class _Chunk:
    """A place is ``candidate · nodes + node``."""

    def __init__(self, batch: _Batch, flips: Tensor, prefix: Tensor, single: Tensor) -> None:
        self.batch, self.composer, self.flips, self.prefix, self.single = batch, batch.composer, flips, prefix, single
        composer, size = batch.composer, batch.composer.size
        from_prefix, from_single = take(batch.prefixes.distance, prefix), take(composer.singles.distance, single)
        # An edge that one part adds is a short cut to the other.
        detour = 1 + from_prefix.gather(1, flips[:, -1]).amin(1, keepdim=True)
        from_both = torch.maximum(from_prefix.minimum(from_single + detour), from_single.minimum(from_prefix + detour))
        self.candidates: dict[int, Tensor] = {}
        self.nodes: dict[int, Tensor] = {}
        self.places: dict[int, Tensor] = {}
        self.slots: dict[int, Tensor] = {}
        for distance, (of_prefix, of_single, first_new) in batch.slots.items():
            self.candidates[distance], self.nodes[distance] = (from_both <= distance).nonzero().T.contiguous()
            self.places[distance] = places = self.nodes[distance].add(self.candidates[distance], alpha=size)
            slots = torch.maximum(take(of_prefix, prefix), take(of_single, single)).view(-1)
            self.slots[distance] = slots.index_copy_(
                0, places, torch.arange(len(places), device=places.device) + first_new
            )
        unchanged = batch.depth * size + torch.arange(size, device=flips.device)
        self.degree_slots = (
            take(batch.prefixes.gain * size + unchanged, prefix) + take(composer.singles.gain, single) * size
        ).view(-1)
        self.new: dict[int, Tensor] = {}

    def _read(self, index: int, places: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """A table of the value, and its rows for these places."""
        distance = self.composer.evaluator.distances[index]
        if distance == NOTHING:
            return self.composer.evaluator.clean[index], nodes
        return self.batch.table(index, self.new[index]), take(self.slots[distance], places)

    def output(self) -> Tensor:
        program, evaluator = self.composer.program, self.composer.evaluator
        for index, (op, distance) in enumerate(zip(program.ops, evaluator.distances, strict=True)):
            if distance == NOTHING:
                continue
            if isinstance(op, RowOp):
                step = op.consume if program.spends_inputs(index) else op.apply
                self.new[index] = step([self._rows(source, distance) for source in op.inputs], program.weights)
            elif isinstance(op, Mix):
                self.new[index] = self._pool(op, index) if op.wiring.kind == "pool" else self._propagate(op, distance)
        return self.new[len(program.ops) - 1]

    def _rows(self, index: int, distance: int) -> Tensor:
        evaluator = self.composer.evaluator
        if self.composer.program.levels[index] == "graph":
            return self.new[index] if index in self.new else evaluator.clean[index].expand(len(self.flips), -1)
        if evaluator.distances[index] == distance:
            return self.new[index]
        return take(*self._read(index, self.places[distance], self.nodes[distance]))

    def _propagate(self, op: Mix, distance: int) -> Tensor:
        composer, size, wiring = self.composer, self.composer.size, op.wiring
        places, nodes = self.places[distance], self.nodes[distance]
        edges = Wiring("neighbours", wiring.edges.listing).pattern(composer.graph, composer.program.dtype)
        members, row, boundaries = expand(edges.boundaries, nodes)
        senders = take(edges.source, members)
        sender_places = senders + take(places - nodes, row)
        # A flip is one more entry at each of its ends, which cancels the edge if there was one.
        origin = torch.arange(len(self.flips), device=nodes.device)[:, None] * size
        near, far = self.flips.flatten(1), self.flips.flip(2).flatten(1)
        flip_row = take(self.slots[distance], (near + origin).view(-1)) - self.batch.slots[distance][2]
        used = (flip_row >= 0).nonzero()[:, 0]
        flip_row, sign = take(flip_row, used), take(composer.signs, take((near * size + far).view(-1), used))
        all_places = torch.cat([sender_places, take((far + origin).view(-1), used)])
        table, source = self._read(op.inputs[0], all_places, torch.cat([senders, take(far.view(-1), used)]))
        weight = take(self.batch.factors(wiring)[0], take(self.degree_slots, all_places))
        scale, count = take(self.batch.factors(wiring)[1], take(self.degree_slots, places)), len(senders)
        result = Pattern(boundaries, source[:count], weight[:count] * take(scale, row), len(table)) @ table
        flipped = take(table, source[count:]).mul_((weight[count:] * sign * take(scale, flip_row))[:, None])
        return result.index_add_(0, flip_row, flipped)

    def _pool(self, op: Mix, index: int) -> Tensor:
        """The two parts' changes add up, except on the nodes that both reach."""
        composer, size, batch = self.composer, self.composer.size, self.batch
        distance = composer.evaluator.distances[index]
        of_prefix, of_single, _ = batch.slots[distance]
        candidate, nodes = self.candidates[distance], self.nodes[distance]
        table = batch.table(op.inputs[0], self.new[op.inputs[0]][:0])
        under_prefix = take(of_prefix.view(-1), take(self.prefix, candidate) * size + nodes)
        under_single = take(of_single.view(-1), take(self.single, candidate) * size + nodes)
        overlap = self.new[op.inputs[0]] - take(table, under_prefix) - take(table, under_single) + take(table, nodes)
        apart = take(batch.prefixes.changed[index] - composer.evaluator.clean[index], self.prefix)
        apart += take(composer.singles.changed[index], self.single)
        return apart + segment_sum(overlap, candidate, len(apart)) / (size if op.wiring.mean else 1)
