"""Which rows a step reads and with what weights, described apart from any one graph."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.pattern import Pattern
from pyg_bound.program.segments import segment_sum, take


@dataclass(frozen=True)
class Edges:
    """The graph's edge list as a layer uses it.

    Attributes:
        keep_loops: The graph's own self-loops stay.
        added_loops: Self-loops appended to every node.
        reverse: Messages run from ``edge_index[1]`` to ``edge_index[0]``.
        weight: The edge attribute that weighs the edges, if any.
        loop_weight: The weight of an appended loop.
        inherit: An appended loop takes the weight of the dropped loop that it replaces.
    """

    keep_loops: bool = True
    added_loops: int = 0
    reverse: bool = False
    weight: str | None = None
    loop_weight: float = 1.0
    inherit: bool = False

    @property
    def unweighted(self) -> "Edges":
        return Edges(self.keep_loops, self.added_loops, self.reverse)

    @property
    def listing(self) -> "Edges":
        """What decides the rows of a value that has one row per edge."""
        return Edges(self.keep_loops, self.added_loops)

    def loops(self, graphs: Graphs) -> Tensor:
        """Each node's number of self-loops."""
        return graphs.loops * self.keep_loops + self.added_loops

    def resolve(self, graphs: Graphs, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Source, target, weight and presence of each edge."""
        return graphs.cached((self, dtype), lambda: self._resolve(graphs, dtype))

    def _resolve(self, graphs: Graphs, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        source, target = graphs.edge_index.flip(0) if self.reverse else graphs.edge_index
        presence = graphs.presence
        nodes = torch.arange(graphs.num_nodes, device=graphs.device)
        loop_weight = torch.full_like(nodes, self.loop_weight, dtype=dtype)
        weight = torch.ones_like(source, dtype=dtype)
        if self.weight is not None:
            weight = graphs.edge_attrs[self.weight].to(dtype).view(-1)
        if not self.keep_loops and bool((is_loop := source == target).any()):
            if self.inherit:
                loop_weight[source[is_loop]] = weight[is_loop]
            source, target, weight = source[~is_loop], target[~is_loop], weight[~is_loop]
            presence = None if presence is None else presence[~is_loop]
        for _ in range(self.added_loops):
            source, target = torch.cat([source, nodes]), torch.cat([target, nodes])
            weight = torch.cat([weight, loop_weight])
            presence = None if presence is None else torch.cat([presence, presence.new_ones(len(nodes))])
        return source, target, weight, presence


@dataclass(frozen=True)
class Degree:
    """``(degree + shift) ** power`` of each node, and ``at_zero`` where the base is 0.

    The degree sums the weights of the ``edges`` that arrive at the node.
    """

    edges: Edges
    power: float = 1.0
    shift: float = 0.0
    at_zero: float = 0.0

    def of(self, degree: Tensor) -> Tensor:
        base = degree + self.shift
        return torch.where(base == 0, self.at_zero, (base + (base == 0)) ** self.power)

    def on(self, graphs: Graphs, dtype: torch.dtype) -> Tensor:
        _, target, weight, presence = self.edges.resolve(graphs, dtype)
        weight = weight if presence is None else weight * presence
        return graphs.cached((self, dtype), lambda: self.of(segment_sum(weight, target, graphs.num_nodes)))


def degree_factor(factors: tuple[Degree, ...], graphs: Graphs, degree: Tensor, nodes: Tensor | None = None) -> Tensor:
    """The product of ``factors`` if the nodes of unweighted graphs had ``degree`` other neighbours."""
    product = torch.ones_like(degree)
    for factor in factors:
        loops = factor.edges.loops(graphs)
        product = product * factor.of(degree + (loops if nodes is None else take(loops, nodes)))
    return product


Level = Literal["node", "graph"] | Edges


def row_owner(level: Level, graphs: Graphs) -> Tensor:
    """The graph that each row of a value belongs to."""
    if isinstance(level, Edges):
        return take(graphs.batch, level.resolve(graphs, torch.float64)[0])
    return graphs.batch if level == "node" else graphs.indices


@dataclass(frozen=True)
class Wiring:
    """A sparse matrix as a function of the graph.

    Attributes:
        kind: ``neighbours`` maps nodes to nodes, ``pool`` nodes to graphs, ``gather`` each edge's source
            to that edge, and ``scatter`` each edge to its target.
        source, target: Degree factors that weigh an edge by its two ends.
        mean: Each output row is divided by its number of entries.
    """

    kind: Literal["neighbours", "pool", "gather", "scatter"]
    edges: Edges = Edges()
    source: tuple[Degree, ...] = ()
    target: tuple[Degree, ...] = ()
    mean: bool = False

    @property
    def level(self) -> Level:
        if self.kind == "gather":
            return self.edges.listing
        return "graph" if self.kind == "pool" else "node"

    @property
    def target_factors(self) -> tuple[Degree, ...]:
        return (*self.target, Degree(self.edges.unweighted, power=-1.0)) if self.mean else self.target

    @property
    def edge_attributes(self) -> set[str]:
        listings = [self.edges, *(factor.edges for factor in self.source + self.target)]
        return {edges.weight for edges in listings if edges.weight is not None}

    @property
    def is_average(self) -> bool:
        """Every output row is the plain mean of its entries."""
        return not self.source and self.target_factors == (Degree(self.edges.unweighted, power=-1.0),)

    @property
    def is_normalised(self) -> bool:
        """The symmetric normalisation, equation (2) of the paper."""
        ends = [(replace(f.edges, reverse=False), f.power, f.shift) for f in self.source + self.target_factors]
        return len(self.source) == 1 and ends == [(replace(self.edges, reverse=False), -0.5, 0.0)] * 2

    def degrees_after(self, graphs: Graphs, gains: Tensor, dtype: torch.dtype) -> Tensor:
        """``[gains, nodes]``: the degrees at which to take the factors of nodes that gain so many neighbours.

        A node without entries is given degree 1. Its factor multiplies nothing, and the true one can be
        so large that terms which should cancel would not.
        """
        degrees = (graphs.degree + gains[:, None]).minimum(take(graphs.sizes, graphs.batch) - 1)
        return degrees.maximum((self.edges.loops(graphs) == 0).long()).to(dtype)

    def pattern(self, graphs: Graphs, dtype: torch.dtype) -> Pattern:
        return graphs.cached((self, dtype), lambda: self._pattern(graphs, dtype))

    def _pattern(self, graphs: Graphs, dtype: torch.dtype) -> Pattern:
        size = graphs.num_nodes
        if self.kind == "pool":
            nodes = torch.arange(size, device=graphs.device)
            share = take(graphs.sizes.to(dtype) ** -int(self.mean), graphs.batch)
            return Pattern(graphs.ptr, nodes, share, size, None if graphs.presence is None else share.sign())
        source, target, weight, presence = self.edges.resolve(graphs, dtype)
        for factors, end in ((self.source, source), (self.target_factors, target)):
            for factor in factors:
                weight = weight * take(factor.on(graphs, dtype), end)
        if self.kind == "neighbours":
            return Pattern.from_entries(target, source, weight, (size, size), presence)
        rows = torch.arange(len(source), device=graphs.device)
        if self.kind == "scatter":
            return Pattern.from_entries(target, rows, weight, (size, len(rows)), presence)
        return Pattern.from_entries(rows, source, weight, (len(rows), size), None if presence is None else rows >= 0)
