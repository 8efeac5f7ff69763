"""The flips open to an attacker, as padded tables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Choices:
    """
    Attributes:
        features: ``[states, features, flips]``.
        log_weight: ``[states, flips]``, the logarithm of how many flips each one stands for. It is −inf on padding.
        context: What the gate reads, ``[states, context]``.
        chosen: The column of each state's recorded flip, if there is one.
    """

    features: Tensor
    log_weight: Tensor
    context: Tensor
    chosen: Tensor

    def __len__(self) -> int:
        return len(self.context)

    def at_chosen(self, values: Tensor) -> Tensor:
        """``[states, rows]`` from ``[states, rows, flips]``."""
        return values.take_along_dim(self.chosen[:, None, None], 2)[..., 0]

    @staticmethod
    def joined(tables: Sequence["Choices"]) -> "Choices":
        width = max(table.features.size(2) for table in tables)
        missing = [(0, width - table.features.size(2)) for table in tables]
        return Choices(
            torch.cat([F.pad(table.features, pad) for table, pad in zip(tables, missing, strict=True)]),
            torch.cat([F.pad(t.log_weight, pad, value=-torch.inf) for t, pad in zip(tables, missing, strict=True)]),
            torch.cat([table.context for table in tables]),
            torch.cat([table.chosen for table in tables]),
        )

    def sampled(self, size: int, rivalry: Tensor, generator: torch.Generator) -> "Choices":
        """At most ``size`` flips of each state, whose weighted sum of any function is unbiased for the full sum.

        They are the recorded flip, the others of highest ``rivalry`` up to half of ``size``, and a uniform sample
        of the remainder. A state with no more than ``size`` flips keeps them all.
        """
        if self.features.size(2) <= size:
            return self
        allowed, certain = self.log_weight.isfinite(), size // 2
        top = (rivalry + self.log_weight).scatter(1, self.chosen[:, None], torch.inf).topk(certain).indices
        noise = torch.rand(allowed.shape, generator=generator, dtype=torch.float64).to(allowed.device)
        remainder = allowed.scatter(1, top, False)
        noise, drawn = noise.where(remainder, -1).topk(size - certain)
        stands_for = (remainder.sum(1, keepdim=True).double() / (size - certain)).clamp(min=1)
        return replace(
            self,
            features=self.features.take_along_dim(torch.cat([top, drawn], 1)[:, None], 2),
            log_weight=torch.cat([self.log_weight.gather(1, top), stands_for.log().where(noise >= 0, -torch.inf)], 1),
            chosen=torch.zeros_like(self.chosen),
        )
