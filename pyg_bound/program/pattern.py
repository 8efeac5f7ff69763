"""Sparse matrices that mix rows: message passing, pooling and their transposes."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyg_bound.program.segments import offsets, segment_sum, take

# torch calls its CSR layout a beta once in each process, which is not the user's concern.
with warnings.catch_warnings(action="ignore"):
    torch.zeros(1, 1).to_sparse_csr()


@dataclass(frozen=True, eq=False)
class Pattern:
    """Compressed rows: output row i reads the input rows ``source[boundaries[i]:boundaries[i + 1]]``.

    ``presence`` relaxes each entry from there (1) to absent (0), for gradients with respect to edges.
    """

    boundaries: Tensor
    source: Tensor
    weight: Tensor
    num_sources: int
    presence: Tensor | None = None

    @staticmethod
    def from_entries(
        target: Tensor, source: Tensor, weight: Tensor, shape: tuple[int, int], presence: Tensor | None = None
    ) -> "Pattern":
        order = target.argsort(stable=True)
        boundaries = offsets(torch.bincount(target, minlength=shape[0]))
        presence = None if presence is None else take(presence, order)
        return Pattern(boundaries, take(source, order), take(weight, order), shape[1], presence)

    @property
    def num_targets(self) -> int:
        return len(self.boundaries) - 1

    @cached_property
    def target(self) -> Tensor:
        return torch.repeat_interleave(self.boundaries.diff())

    @cached_property
    def transposed(self) -> "Pattern":
        shape = (self.num_sources, self.num_targets)
        return Pattern.from_entries(self.source, self.target, self.weight, shape, self.presence)

    @cached_property
    def absolute(self) -> "Pattern":
        return replace(self, weight=self.weight.abs()) if bool((self.weight < 0).any()) else self

    @cached_property
    def matrix(self) -> Tensor:
        shape = (self.num_targets, self.num_sources)
        return torch.sparse_csr_tensor(self.boundaries, self.source, self.weight, shape, check_invariants=False)

    def __matmul__(self, values: Tensor) -> Tensor:
        flat = values.flatten(1) if values.dim() > 1 else values[:, None]
        if self.presence is not None:
            product = self.total(take(flat, self.source) * (self.weight * self.presence)[:, None])
        else:
            product = _Product.apply(flat, self) if flat.requires_grad else self.times(flat)
        return product.view(self.num_targets, *values.shape[1:])

    def times(self, values: Tensor) -> Tensor:
        """``matrix @ values`` without gradients, and without the two further buffers that the operator fills."""
        product = values.new_zeros(self.num_targets, values.size(1))
        return torch.addmm(product, self.matrix, values, out=product)

    def total(self, entries: Tensor) -> Tensor:
        """Sums one row per entry into the output rows."""
        return segment_sum(entries, self.target, self.num_targets)

    def largest(self, entries: Tensor) -> Tensor:
        """The channelwise maximum over each output row's entries, and 0 where it has none."""
        index = self.target[:, None].expand_as(entries)
        empty = entries.new_zeros(self.num_targets, entries.size(1))
        return empty.scatter_reduce(0, index, entries, "amax", include_self=False)

    def median(self, entries: Tensor) -> Tensor:
        """The channelwise lower median, and 0 where a row has no entries."""
        ordered, order = entries.sort(dim=0)
        ordered = ordered.gather(0, self.target[order].argsort(dim=0, stable=True))
        counts = self.boundaries.diff()
        middle = torch.where(counts > 0, self.boundaries[:-1] + (counts - 1) // 2, len(entries))
        return take(torch.cat([ordered, ordered.new_zeros(1, entries.size(1))]), middle)

    def softmax(self, scores: Tensor) -> Tensor:
        """Normalises the scores of each output row's entries."""
        shares = (scores - take(self.largest(scores.detach()), self.target)).exp()
        if self.presence is not None:
            shares = shares * self.presence[:, None]
        totals = take(self.total(shares), self.target)
        return shares / (totals + (totals == 0))


class _Product(torch.autograd.Function):
    """A sparse product whose backward pass reuses the cached transpose."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, pattern: Pattern) -> Tensor:
        ctx.pattern = pattern
        return pattern.times(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.pattern.transposed @ gradient, None
