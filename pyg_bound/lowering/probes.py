"""Small generated graphs that look like the user's, with every awkward kind of edge."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.segments import offsets


def probe(example: Graphs, sizes: Sequence[int], noise: float) -> Graphs:
    """Graphs of the given sizes with directed edges, repeats, self-loops and an isolated last node.

    Rows are drawn from ``example``, and floating-point features are moved by about ``noise``.
    """
    generator = torch.Generator().manual_seed(sum(sizes))
    device = example.device

    def draw(values: Tensor, count: int) -> Tensor:
        if not len(values):
            return values.new_ones(count, *values.shape[1:])
        return values[torch.randint(len(values), (count,), generator=generator).to(device)]

    def draw_all(attrs: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
        return {name: draw(values, count) for name, values in attrs.items()}

    ptr = offsets(torch.tensor(sizes))
    parts = []
    for start, size in zip(ptr.tolist(), sizes, strict=False):
        ring = torch.arange(size - 1)
        forced = torch.stack([ring.roll(1), ring])
        random = torch.randint(max(1, size - 1), (2, size - 1), generator=generator)
        parts.append(
            torch.cat([forced, forced[:, :1], random[:, random[0] != random[1]], forced[:, :1] * 0], 1) + start
        )
    edge_index, nodes = torch.cat(parts, 1), sum(sizes)
    x = None if example.x is None else draw(example.x, nodes)
    if x is not None and x.is_floating_point():
        x = x + noise * torch.randn(x.shape, generator=generator, dtype=x.dtype).to(device)
    return Graphs(
        x=x,
        edge_index=edge_index.to(device),
        ptr=ptr.to(device),
        edge_ptr=offsets(torch.tensor([part.size(1) for part in parts])).to(device),
        y=example.y.new_zeros(len(sizes)),
        node_attrs=draw_all(example.node_attrs, nodes),
        edge_attrs=draw_all(example.edge_attrs, edge_index.size(1)),
        graph_attrs=draw_all(example.graph_attrs, len(sizes)),
        flat_x=example.flat_x,
        withheld=example.withheld,
    )
