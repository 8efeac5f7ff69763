"""Inner products of listed vectors with the vectors of chosen nodes, without gathering the latter."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyg_bound.program.pattern import Pattern
from pyg_bound.program.segments import take


@dataclass(frozen=True, eq=False)
class Dots:
    """Calling it on ``[entries, width]`` and ``[nodes, directions, width]`` gives ``[entries, directions]``."""

    pattern: Pattern
    directions: int

    @staticmethod
    def at(node: Tensor, like: Tensor) -> "Dots":
        """``node`` is each entry's row in tensors shaped ``like``."""
        nodes, directions = like.shape[:2]
        columns = (node[:, None] * directions + torch.arange(directions, device=node.device)).view(-1)
        boundaries = torch.arange(len(node) + 1, device=node.device) * directions
        return Dots(Pattern(boundaries, columns, like.new_zeros(len(columns)), nodes * directions), directions)

    @cached_property
    def by_column(self) -> Tensor:
        return self.pattern.source.argsort(stable=True)

    def __call__(self, entries: Tensor, nodes: Tensor) -> Tensor:
        return _Dots.apply(entries, nodes.flatten(0, 1), self).view(len(entries), self.directions)


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, entries: Tensor, columns: Tensor, dots: Dots) -> Tensor:
        ctx.dots = dots
        ctx.save_for_backward(entries, columns)
        return torch.sparse.sampled_addmm(dots.pattern.matrix, entries, columns.T, beta=0).values().clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (entries, columns), pattern = ctx.saved_tensors, ctx.dots.pattern
        on_entries = on_columns = None
        if ctx.needs_input_grad[0]:
            on_entries = replace(pattern, weight=gradient.contiguous()) @ columns
        if ctx.needs_input_grad[1]:
            on_columns = replace(pattern.transposed, weight=take(gradient, ctx.dots.by_column)) @ entries
        return on_entries, on_columns, None
