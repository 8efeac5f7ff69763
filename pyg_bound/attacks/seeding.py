"""Random numbers that depend on a graph's content, never on its place in a batch."""

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.segments import segment_sum, take

_MULTIPLIERS = (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


def mix(state: Tensor, word: Tensor | int) -> Tensor:
    """Hashes a word into 64-bit states, with the multipliers of SplitMix64."""
    state = (state + word) * _MULTIPLIERS[0] + 1
    state = (state ^ (state >> 29) & (2**35 - 1)) * _MULTIPLIERS[1]
    return state ^ (state >> 32) & (2**32 - 1)


def content_seeds(graphs: Graphs, seed: int) -> Tensor:
    local = mix(graphs.local_index, 0)
    nodes = local
    if graphs.x is not None:
        bits = graphs.x.double().contiguous().view(torch.int64)
        nodes = mix(local, mix(bits >> 20, mix(torch.arange(bits.size(1), device=bits.device), 0)).sum(1))
    source, target = graphs.edge_index
    edges = mix(take(local, source) * 3, take(local, target))
    total = segment_sum(nodes, graphs.batch, len(graphs)).index_add(0, take(graphs.batch, source), edges)
    return mix(total, seed % 2**63) & (2**62 - 1)


def uniform(states: Tensor) -> Tensor:
    """One number in (0, 1) for each state."""
    return ((states & (2**52 - 1)).double() + 0.5) / 2**52


def node_noise(graphs: Graphs, seeds: Tensor, stream: int) -> Tensor:
    """Standard normal numbers in the shape of ``x``."""
    nodes = mix(take(mix(seeds, stream), graphs.batch), graphs.local_index)
    channels = torch.arange(graphs.features.size(1), device=graphs.device)
    return torch.special.ndtri(uniform(mix(nodes[:, None], channels))).to(graphs.features.dtype)
