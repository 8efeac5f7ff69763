"""A top-k set in each graph, and how far a saliency keeps it on top. Nothing here lists pairs."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.segments import segment_min, segment_sum, smallest, take

#: Saliencies closer than this share of their graph's largest are tied.
TIE = 1e-6


def _places(values: Tensor, segment: Tensor) -> Tensor:
    """Each value's place in its segment, from 0 for the least."""
    order = smallest(values.detach(), segment, len(values))
    grouped = take(segment, order)
    place = torch.arange(len(order), device=order.device) - torch.searchsorted(grouped, grouped)
    return torch.empty_like(order).index_copy_(0, order, place)


@dataclass(frozen=True)
class TopK:
    """The set S. A graph with at most ``k`` items has nothing outside it: its gaps are 0, and it is not ``ranked``."""

    layout: Graphs
    k: int
    inside: Tensor

    @staticmethod
    def of(saliency: Tensor, layout: Graphs, k: int) -> "TopK":
        return TopK(layout, k, _places(-saliency, layout.batch) < k)

    @cached_property
    def outsiders(self) -> Tensor:
        return (self.layout.sizes - self.k).clamp(min=0)

    @property
    def ranked(self) -> Tensor:
        return self.outsiders > 0

    def total(self, values: Tensor) -> Tensor:
        return segment_sum(values, self.layout.batch, len(self.layout))

    def depth(self, saliency: Tensor) -> Tensor:
        """How far each item is from rank k: 0 for the weakest inside S and for the strongest outside it."""
        return _places(saliency.where(self.inside, -saliency), 2 * self.layout.batch + self.inside)

    def gap(self, saliency: Tensor, among: Tensor | None = None) -> Tensor:
        """The mean of ``g_i − g_j`` over i inside and j outside S, if asked only ``among`` some items."""
        sides = torch.stack([self.inside, ~self.inside], 1).to(saliency)
        sides = sides if among is None else sides * among[:, None]
        counts = self.total(sides)
        means = self.total(sides * saliency[:, None]) / counts.clamp(min=1)
        return (means[:, 0] - means[:, 1]) * counts.all(1)

    def standing(self, saliency: Tensor) -> tuple[Tensor, Tensor]:
        """How many of S are in the top k, and the share of pairs that are in order. S loses every tie."""
        largest = -segment_min(-saliency.abs(), self.layout.batch, len(self.layout))
        relative = saliency / take(largest.clamp(min=torch.finfo(saliency.dtype).tiny), self.layout.batch)
        place = _places(TIE * self.inside - relative, self.layout.batch)
        inversions = self.total(place * self.inside) - self.k * (self.k - 1) // 2
        kept = self.total((self.inside & (place < self.k)).long())
        return kept, 1 - inversions.to(saliency) / (self.k * self.outsiders)
