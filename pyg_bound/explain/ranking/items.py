"""The items that are ranked, and the class margin as a function of their values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_bound.errors import InvalidGraphError
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import margins
from pyg_bound.program.segments import offsets, segment_sum, take


def edge_items(edge_index: Tensor, num_nodes: int) -> tuple[Tensor, Tensor]:
    """The lower end of each unordered pair that is joined, and each edge's pair. Self-loops point past the last."""
    low, high = edge_index.long().sort(0).values
    keys, item = (low * num_nodes + high).where(low != high, num_nodes**2).unique(return_inverse=True)
    return keys[keys < num_nodes**2] // num_nodes, item


def per_edge(values: Tensor, item: Tensor, loops: float) -> Tensor:
    return take(F.pad(values, (0, 1), value=loops), item)


def edge_layout(graphs: Graphs, ends: Tensor, dtype: torch.dtype) -> Graphs:
    """Graphs with a node for each pair, whose one feature is the weight 1."""
    ptr = offsets(torch.bincount(take(graphs.batch, ends), minlength=len(graphs)))
    return Graphs(torch.ones_like(ends, dtype=dtype)[:, None], graphs.edge_index[:, :0], ptr, ptr * 0, graphs.y)


@dataclass(frozen=True)
class Items:
    """A point ``[items, channels]`` gives each item a value: an edge its weight, a node its features.

    Attributes:
        layout: Has a node for each item, whose features are the clean point.
        margin: Each graph's margin at a point.
        floor: The least value that an item may take.
    """

    layout: Graphs
    margin: Callable[[Tensor], Tensor]
    floor: float = -math.inf

    @staticmethod
    def of(graphs: Graphs, over: str, logits: Callable[[Graphs], Tensor], dtype: torch.dtype) -> "Items":
        if over == "nodes":
            if graphs.x is None or not graphs.x.is_floating_point():
                raise InvalidGraphError("over='nodes' needs floating-point node features in x; use over='edges'")
            return Items(graphs.with_x(graphs.x.to(dtype)), lambda x: margins(logits(graphs.with_x(x)), graphs.y))
        ends, item = edge_items(graphs.edge_index, graphs.num_nodes)

        def margin(point: Tensor) -> Tensor:
            weighted = replace(graphs, presence=per_edge(point[:, 0], item, 1.0), structure_cache={})
            return margins(logits(weighted), graphs.y)

        return Items(edge_layout(graphs, ends, dtype), margin, floor=0.0)

    @property
    def clean(self) -> Tensor:
        return self.layout.features

    def gradient(self, point: Tensor, differentiable: bool = False) -> tuple[Tensor, Tensor]:
        """Each graph's margin, and its gradient. If ``point`` requires gradients, these depend on it."""
        with torch.enable_grad():
            point = point if point.requires_grad else point.detach().requires_grad_()
            margin = self.margin(point)
            # The zero keeps both derivatives defined for a model that ignores the items, or is linear in them.
            total = margin.sum() + 0 * point.square().sum()
            return margin.detach(), torch.autograd.grad(total, point, create_graph=differentiable)[0]

    def saliency(self, point: Tensor) -> Tensor:
        return saliency_of(self.gradient(point)[1])

    def curvature(self, gradient: Tensor, kappa: float) -> Tensor:
        """About ‖Hv‖ for each graph, where v is the sign of the clean point's ``gradient`` at unit length."""
        shifted = self.gradient(self.clean + kappa * self.unit(gradient.detach().sign()), gradient.requires_grad)[1]
        return self.length((shifted - gradient) / kappa)

    def length(self, rows: Tensor) -> Tensor:
        """The ℓ2 norm of each graph's rows, with a finite gradient at zero."""
        squares = segment_sum(rows.square().sum(1), self.layout.batch, len(self.layout))
        return squares.clamp(min=torch.finfo(rows.dtype).tiny).sqrt()

    def spread(self, values: Tensor) -> Tensor:
        """Each graph's value on each of its items, ``[items, 1]``."""
        return take(values, self.layout.batch)[:, None]

    def unit(self, rows: Tensor) -> Tensor:
        rows = rows.nan_to_num(0, 0, 0)
        return rows / self.spread(self.length(rows))

    def within(self, point: Tensor, eps: float) -> Tensor:
        """The point, drawn in to ℓ2 distance ``eps`` of the clean one in each graph."""
        delta = point.clamp(min=self.floor) - self.clean
        return self.clean + delta * self.spread((eps / self.length(delta)).clamp(max=1))


def saliency_of(gradient: Tensor) -> Tensor:
    return gradient.abs().sum(1)
