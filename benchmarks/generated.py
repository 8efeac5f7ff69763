"""Molecule-like graphs of any size and number, whose class can be learnt."""

import torch
import torch.nn.functional as F
from torch_geometric.data import Batch
from torch_geometric.utils import to_undirected

from pyg_bound import Threat
from pyg_bound.export import attach, to_batch
from pyg_bound.intake import read_graphs

KINDS = 14


def molecules(count: int, nodes: int = 30, seed: int = 0) -> Batch:
    """Branched chains with some rings. The class says which of two kinds of atom a graph tends to have more of."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(2, (count,), generator=generator)
    node, batch = torch.arange(count * nodes), torch.arange(count).repeat_interleave(nodes)
    kind = (KINDS * torch.rand(len(node), generator=generator) ** 3).long()
    kind = kind.where(torch.rand(len(node), generator=generator) > 0.15, 1 + y[batch])
    back = (1 + 3 * torch.rand(len(node), generator=generator) ** 3).long().minimum(node % nodes)
    ring = node[(node % nodes >= 5) & (torch.rand(len(node), generator=generator) < 0.1)]
    edges = torch.cat([torch.stack([node, node - back])[:, back > 0], torch.stack([ring, ring - 5])], 1)
    flat = Batch(x=F.one_hot(kind, KINDS).float(), edge_index=to_undirected(edges), batch=batch)
    graphs = read_graphs(flat, Threat(), dtype=torch.float32)
    result = to_batch(graphs)
    attach(result, "y", y, torch.arange(count + 1), graphs.ptr)
    return result
