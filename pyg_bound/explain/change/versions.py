"""Two versions of a graph over one list of nodes and edges, and every version in between."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch_geometric.utils import index_to_mask, k_hop_subgraph

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.segments import offsets, segment_sum, take


@dataclass(frozen=True, eq=False)
class Change:
    """A version is named by a row of switches: one for each changed edge, and a last one for the features.

    Attributes:
        both: Two graphs, with the features of before and of after. Each has the nodes and edges of either.
        edges: The changed edges, ``[2, changed]``.
        item: For each entry of the edge list, the changed edge that it belongs to, or −1.
        sign: For each entry, −1 if only before has it, 1 if only after has, and else 0.
        exists: ``[2, nodes]``, the nodes that before and after really have.
    """

    both: Graphs
    edges: Tensor
    item: Tensor
    sign: Tensor
    exists: Tensor
    directed: bool

    @staticmethod
    def between(before: Graphs, after: Graphs, compared: Collection[str] = ()) -> "Change":
        """An edge has changed if its number of copies has, or one of the ``compared`` edge attributes."""
        size, device = max(before.num_nodes, after.num_nodes), before.device
        entries = torch.cat([before.edge_index, after.edge_index], 1)
        attrs = {name: torch.cat([value, after.edge_attrs[name]]) for name, value in before.edge_attrs.items()}
        is_new = torch.arange(entries.size(1), device=device) >= before.edge_index.size(1)
        ends, sign = entries.sort(0).values, 2 * is_new.long() - 1
        keys = entries[0] * size + entries[1]
        pair, heading = ends[0] * size + ends[1], (entries[1] - entries[0]).sign()
        labels = [attrs[name] for name in compared]
        directed = bool(_unbalanced([pair, is_new, *labels], heading).any())
        differs = _unbalanced([keys, *labels], sign)
        keys = keys if directed else pair
        changed = keys[differs].unique()
        item = torch.searchsorted(changed, keys).where(torch.isin(keys, changed), -1)
        kept = (item >= 0) | ~is_new
        entries, sides = entries[:, kept], torch.arange(3, device=device)
        both = Graphs(
            x=None if before.x is None else _padded(before.x, after.features),
            edge_index=torch.cat([entries, entries + size], 1),
            ptr=sides * size,
            edge_ptr=sides * entries.size(1),
            y=sides[:2] * 0,
            node_attrs={name: _padded(value, after.node_attrs[name]) for name, value in before.node_attrs.items()},
            edge_attrs={name: torch.cat([value[kept]] * 2) for name, value in attrs.items()},
            graph_attrs={name: _padded(value, after.graph_attrs[name]) for name, value in before.graph_attrs.items()},
            flat_x=before.flat_x,
            withheld=before.withheld,
        )
        exists = torch.arange(size, device=device) < torch.stack([before.sizes, after.sizes])
        edges = torch.stack([changed // size, changed % size])
        return Change(both, edges, item[kept], (sign * (item >= 0))[kept], exists, directed)

    def __len__(self) -> int:
        return self.edges.size(1)

    @property
    def entries(self) -> Tensor:
        return self.both.edge_index[:, : len(self.item)]

    @property
    def ends(self) -> Tensor:
        """The switches of before and of after."""
        return self.both.indices.bool()[:, None].expand(2, len(self) + 1)

    def has(self, sign: int) -> Tensor:
        """The changed edges that before (−1) or after (1) has."""
        return index_to_mask(self.item[self.sign == sign], len(self))

    def presence(self, switches: Tensor) -> Tensor:
        """``[versions · entries]``: how far each entry is there, for switches anywhere from 0 to 1."""
        return ((self.sign <= 0) + self.sign * switches.double()[:, self.item]).flatten()

    def versions(self, switches: Tensor, padded: bool = True) -> Graphs:
        """Unless ``padded``, a node that only the other side has is left out when it has no edge."""
        side = switches[:, -1].long()
        graphs = self.both.select(side).keeping_edges(self.presence(switches) > 0)
        if padded or bool(self.exists.all()):
            return graphs
        return _keeping_nodes(graphs, self.exists[side].flatten().index_fill(0, graphs.edge_index.flatten(), True))

    def near(self, node: int, hops: int) -> tuple["Change", Tensor]:
        """The edges that touch a node within ``hops`` of ``node``, and which of the changed edges those are."""
        size, entries = self.exists.size(1), self.entries
        reached = k_hop_subgraph(node, hops, torch.cat([entries, entries.flip(0)], 1), num_nodes=size)[0]
        nodes = index_to_mask(reached, size)
        kept = nodes[entries].any(0)
        nodes = nodes.index_fill(0, entries[:, kept].flatten(), True)
        item = self.item[kept]
        live = item[item >= 0].unique()
        item = torch.searchsorted(live, item).where(item >= 0, -1)
        both = _keeping_nodes(self.both.keeping_edges(kept.repeat(2)), nodes.repeat(2))
        return Change(both, self.edges[:, live], item, self.sign[kept], self.exists[:, nodes], self.directed), live


def _unbalanced(columns: list[Tensor], weight: Tensor) -> Tensor:
    """The rows whose weights do not cancel among the rows that equal them in all ``columns``."""
    group = torch.zeros_like(weight)
    for column in columns if len(weight) else []:
        label = column.unique(dim=0 if column.dim() > 1 else None, return_inverse=True)[1]
        group = (group * len(weight) + label).unique(return_inverse=True)[1]
    return take(segment_sum(weight, group, len(weight)), group) != 0


def _padded(first: Tensor, second: Tensor) -> Tensor:
    """One after the other, the shorter completed by the rows of the longer."""
    return torch.cat([first, second[len(first) :], second, first[len(second) :]])


def _keeping_nodes(graphs: Graphs, kept: Tensor) -> Graphs:
    """Without some nodes that have no edges."""
    position = offsets(kept.long())
    attrs: Mapping[str, Tensor] = {name: value[kept] for name, value in graphs.node_attrs.items()}
    x, edge_index = None if graphs.x is None else graphs.x[kept], position[graphs.edge_index]
    return replace(graphs, x=x, edge_index=edge_index, ptr=position[graphs.ptr], node_attrs=attrs, structure_cache={})
