"""Evaluates many flip sets exactly, recomputing only the nodes that each one reaches."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.ops import Attend, Linear, Mix, RowOp, WiredOp, is_propagation
from pyg_bound.program.pattern import Pattern
from pyg_bound.program.program import Program, as_logits
from pyg_bound.program.reach import NOTHING, Reach
from pyg_bound.program.segments import chunks, offsets, take
from pyg_bound.program.wiring import Edges, Wiring

#: Numbers in one chunk's widest value: few enough to stay in the cache.
_CHUNK = 2**21
#: Nodes and edges in one chunk of whole graphs.
_WHOLE_CHUNK = 2**15


def _pool_last(program: Program) -> Program:
    """The same function, with a narrowing matrix that follows a sum or mean pooling moved ahead of it."""
    ops, widths, levels = list(program.ops), list(program.widths), list(program.levels)
    for index, (pool, linear) in enumerate(pairwise(program.ops)):
        readers = [op for op in program.ops if index in op.inputs]
        is_pool = isinstance(pool, Mix) and pool.wiring.kind == "pool"
        if is_pool and isinstance(linear, Linear) and readers == [linear] and widths[index + 1] < widths[index]:
            ops[index], ops[index + 1] = replace(linear, inputs=pool.inputs), replace(pool, inputs=(index,))
            widths[index], levels[index] = widths[index + 1], "node"
    return replace(program, ops=tuple(ops), widths=tuple(widths), levels=tuple(levels))


class FlipEvaluator:
    """The logits of simple undirected graphs under any number of flip sets."""

    def __init__(self, program: Program, graphs: Graphs) -> None:
        program = _pool_last(program)
        self.program, self.graphs = program, graphs
        self.clean = program.values(graphs)
        # How far from its flips a candidate changes each node value.
        self.distances: list[int] = []
        for op in program.ops:
            distance = max((self.distances[index] for index in op.inputs), default=NOTHING)
            if is_propagation(op):
                distance = max(distance, 0 if op.wiring.source else NOTHING) + 1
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
        entries = reached * take(1 + graphs.edge_ptr.diff().float() / graphs.sizes, owner)
        costs = entries * max(self.program.widths) / 3 + sizes
        return as_logits(torch.cat([self._outputs(owner[part], flips[part]) for part in chunks(costs, _CHUNK)]))

    def _outputs(self, owner: Tensor, flips: Tensor) -> Tensor:
        if self.program.has_edge_values:
            return self.program.values(self.graphs.flipped(owner, flips))[-1]
        return self.changes(owner, flips, keep=False)[1][len(self.program.ops) - 1]

    def changes(self, owner: Tensor, flips: Tensor, keep: bool) -> tuple[Reach, dict[int, Tensor]]:
        """The changed rows of the output and, with ``keep``, of every other value."""
        program, distances = self.program, self.distances
        reach = Reach(self.graphs, owner, flips, program.dtype)
        changed: dict[int, Tensor] = {}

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
            if distance == NOTHING:
                continue
            if isinstance(op, RowOp):
                step = op.consume if program.spends_inputs(index) and not keep else op.apply
                changed[index] = step([rows(source, distance) for source in op.inputs], program.weights)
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
                if program.last_reader[source] == index and not keep:
                    changed.pop(source, None)
        return reach, changed

    def _pool(self, op: WiredOp, index: int, reach: Reach, owner: Tensor, rows: Tensor) -> Tensor:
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
