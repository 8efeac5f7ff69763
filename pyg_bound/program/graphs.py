"""A batch of graphs that is cheap to subset, perturb and rewire."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

from pyg_bound.program.segments import expand, offsets, take

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Graphs:
    """Graphs stored end to end. Nothing in it is ever changed in place.

    Attributes:
        x: Node features ``[nodes, features]``, or None.
        edge_index: ``[2, edges]``, grouped by graph.
        ptr, edge_ptr: Where each graph's nodes and edges start, ``[graphs + 1]``.
        y: The class to defend, ``[graphs]``.
        node_attrs, edge_attrs, graph_attrs: Other tensors that the model may read, by name.
        flat_x: The user's ``x`` has one dimension.
        withheld: The names of attributes that could not be carried along, and that no model may read.
        presence: Relaxes each edge from there (1) to absent (0), for gradients with respect to edges.
    """

    x: Tensor | None
    edge_index: Tensor
    ptr: Tensor
    edge_ptr: Tensor
    y: Tensor
    node_attrs: Mapping[str, Tensor] = field(default_factory=dict)
    edge_attrs: Mapping[str, Tensor] = field(default_factory=dict)
    graph_attrs: Mapping[str, Tensor] = field(default_factory=dict)
    flat_x: bool = False
    withheld: tuple[str, ...] = ()
    presence: Tensor | None = None
    structure_cache: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.ptr) - 1

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Computes something that depends on the structure alone, once."""
        if key not in self.structure_cache:
            self.structure_cache[key] = build()
        return self.structure_cache[key]

    @property
    def device(self) -> torch.device:
        return self.ptr.device

    @property
    def features(self) -> Tensor:
        """``x``, where the caller knows that there is one."""
        assert self.x is not None
        return self.x

    @property
    def sizes(self) -> Tensor:
        return self.cached("sizes", self.ptr.diff)

    @property
    def batch(self) -> Tensor:
        """Each node's graph."""
        return self.cached("batch", lambda: torch.repeat_interleave(self.sizes))

    @property
    def num_nodes(self) -> int:
        return len(self.batch)

    @property
    def indices(self) -> Tensor:
        """``0 … graphs − 1``."""
        return torch.arange(len(self), device=self.device)

    @property
    def local_index(self) -> Tensor:
        """Each node's index within its graph."""
        return torch.arange(self.num_nodes, device=self.device) - take(self.ptr, self.batch)

    @property
    def links(self) -> Tensor:
        """``edge_index`` without self-loops."""
        return self.cached("links", lambda: self.edge_index[:, self.edge_index[0] != self.edge_index[1]])

    @property
    def degree(self) -> Tensor:
        """Each node's in-degree, self-loops aside."""
        return self.cached("degree", lambda: torch.bincount(self.links[1], minlength=self.num_nodes))

    @property
    def loops(self) -> Tensor:
        """Each node's number of self-loops."""
        count = torch.bincount
        return self.cached("loops", lambda: count(self.edge_index[1], minlength=self.num_nodes) - self.degree)

    @property
    def edge_keys(self) -> Tensor:
        """``source · nodes + target`` of every edge, sorted."""
        source, target = self.edge_index
        return self.cached("edge_keys", lambda: (source * self.num_nodes + target).sort().values)

    def has_edge(self, source: Tensor, target: Tensor) -> Tensor:
        keys = source * self.num_nodes + target
        return torch.searchsorted(self.edge_keys, keys, right=True) > torch.searchsorted(self.edge_keys, keys)

    @property
    def is_simple(self) -> Tensor:
        """Whether each graph is undirected and without repeated edges."""
        keys, size = self.edge_keys, self.num_nodes
        faulty = ~self.has_edge(keys % size, keys // size)
        faulty[1:] |= keys.diff() == 0
        return torch.bincount(take(self.batch, keys[faulty] // size), minlength=len(self)) == 0

    def without_attributes(self) -> "Graphs":
        return replace(self, node_attrs={}, edge_attrs={}, graph_attrs={}, withheld=())

    def without_cache(self) -> "Graphs":
        """For keeping: the cache is several times the size of the graphs."""
        return replace(self, structure_cache={})

    def with_x(self, x: Tensor | None) -> "Graphs":
        return replace(self, x=x)

    def with_y(self, y: Tensor) -> "Graphs":
        return replace(self, y=y)

    def with_edges(self, edge_index: Tensor, presence: Tensor | None = None) -> "Graphs":
        """The same nodes with other edges, which must be grouped by graph. Edge attributes are dropped."""
        edge_ptr = offsets(torch.bincount(take(self.batch, edge_index[0]), minlength=len(self)))
        changes: dict[str, Any] = {"edge_attrs": {}, "structure_cache": {}, "presence": presence}
        return replace(self, edge_index=edge_index, edge_ptr=edge_ptr, **changes)

    def keeping_edges(self, kept: Tensor) -> "Graphs":
        attrs = {name: value[kept] for name, value in self.edge_attrs.items()}
        return replace(self.with_edges(self.edge_index[:, kept]), edge_attrs=attrs)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Graphs":
        """On another device, with floating-point tensors in another dtype."""

        def move(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {name: move(item) for name, item in value.items()}
            return (
                value.to(device, dtype if value.is_floating_point() else None) if isinstance(value, Tensor) else value
            )

        return Graphs(**{name: move(value) for name, value in vars(self).items() if name != "structure_cache"})

    def nodes_of(self, index: Tensor) -> Tensor:
        """The nodes of the chosen graphs."""
        return expand(self.ptr, index)[0]

    def select(self, index: Tensor) -> "Graphs":
        """The chosen graphs in the given order. A graph may be chosen more than once."""
        if len(index) == len(self) and torch.equal(index, self.indices):
            return self
        nodes, batch, ptr = expand(self.ptr, index)
        edges, edge_owner, edge_ptr = expand(self.edge_ptr, index)
        shift = take(ptr[:-1] - take(self.ptr, index), edge_owner)
        return Graphs(
            x=None if self.x is None else take(self.x, nodes),
            edge_index=torch.stack([take(end, edges) + shift for end in self.edge_index]),
            ptr=ptr,
            edge_ptr=edge_ptr,
            y=take(self.y, index),
            node_attrs={name: take(value, nodes) for name, value in self.node_attrs.items()},
            edge_attrs={name: take(value, edges) for name, value in self.edge_attrs.items()},
            graph_attrs={name: take(value, index) for name, value in self.graph_attrs.items()},
            flat_x=self.flat_x,
            withheld=self.withheld,
            structure_cache={"batch": batch},
        )

    def toggled(self, first: Tensor, second: Tensor) -> "Graphs":
        """Simple undirected graphs with the given distinct pairs of nodes toggled."""
        size = self.num_nodes
        source, target = self.edge_index
        keys = torch.cat([source * size + target, first * size + second, second * size + first])
        keys, counts = keys.unique(return_counts=True)
        keys = keys[counts == 1]
        return self.with_edges(torch.stack([keys // size, keys % size]))

    def flipped(self, owner: Tensor, flips: Tensor) -> "Graphs":
        """One graph for each flip set: graph ``owner[c]`` with the local pairs ``flips[c]`` toggled."""
        copies = self.select(owner)
        pairs = (flips + copies.ptr[:-1, None, None]).view(-1, 2)
        return copies.toggled(pairs[:, 0], pairs[:, 1]) if len(pairs) else copies

    def replaced(self, index: Tensor, other: "Graphs") -> "Graphs":
        """These graphs with the features and edges of ``other`` in the places ``index``."""
        return self.replaced_all([(index, other)] if len(index) else [])

    def replaced_all(self, changes: Sequence[tuple[Tensor, "Graphs"]]) -> "Graphs":
        if not changes:
            return self
        index = torch.cat([places for places, _ in changes])
        nodes = self.nodes_of(index)
        x = None if self.x is None else self.x.index_copy(0, nodes, torch.cat([new.features for _, new in changes]))
        starts = accumulate((new.num_nodes for _, new in changes), initial=0)
        incoming = nodes[
            torch.cat([new.edge_index + start for (_, new), start in zip(changes, starts, strict=False)], 1)
        ]
        edges = expand(self.edge_ptr, index)[0]
        if torch.equal(self.edge_index[:, edges], incoming):
            return self.with_x(x)
        kept = torch.ones_like(self.edge_index[0], dtype=torch.bool).index_fill(0, edges, False)
        merged = torch.cat([self.edge_index[:, kept], incoming], dim=1)
        return self.with_x(x).with_edges(merged[:, take(self.batch, merged[0]).argsort(stable=True)])

    def differences(self, other: "Graphs") -> tuple[Tensor, Tensor]:
        """The pairs ``first < second`` that are an edge in just one of two versions of simple graphs."""
        keys, counts = torch.cat([self.edge_keys, other.edge_keys]).unique(return_counts=True)
        first, second = keys[counts == 1] // self.num_nodes, keys[counts == 1] % self.num_nodes
        return first[first < second], second[first < second]
