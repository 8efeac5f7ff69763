"""Lemma 3: the Gaussian posterior that is narrow along each block's sensitive directions."""

import math
from collections.abc import Mapping
from numbers import Integral

import torch
from torch import Tensor

from pyg_bound.bounds.paper import KAPPA
from pyg_bound.sensitivity.envelope import Envelope
from pyg_bound.sensitivity.lowrank import LowRank


class Posterior:
    """``N(w, σ²R)`` with R of (14) and σ of (27), against the prior ``N(0, σ²I)``.

    The cover point ŝ is taken to be s itself. Everything is in the model's own coordinates, so under the
    form ``gcn`` each block's σ is divided by its rescaling, which leaves the KL as it is.

    Attributes:
        mean: The blocks as they are.
        sigma: σ of (27).
        prior_std: The prior's standard deviation in each block.
        covariance: σ²R of each block.
        block_kl: Each block's exact part of the KL divergence from the prior, in nats.
    """

    def __init__(
        self,
        mean: Mapping[str, Tensor],
        directions: Mapping[str, Tensor],
        envelope: Envelope,
        classes: int,
        gamma: float,
        seed: int,
    ) -> None:
        self.mean, self._generator = dict(mean), torch.Generator().manual_seed(seed % 2**63)
        d, scale = envelope.blocks, envelope.attacked / gamma
        self.sigma = 1 / (4 * math.e * d * math.sqrt(KAPPA * classes) * scale)
        # The one non-zero eigenvalue of η²AᵀA.
        stiffness = 16 * KAPPA * envelope.squared_weights * d * scale * scale
        narrowing = math.log1p(stiffness) - stiffness / (1 + stiffness)
        self.prior_std = {name: self.sigma / envelope.rescaling[name] for name in mean}
        self.covariance: dict[str, LowRank] = {}
        self.block_kl: dict[str, float] = {}
        for name, std in self.prior_std.items():
            self.covariance[name] = LowRank(directions[name], std * std / (1 + stiffness), std * std)
            distance = float((mean[name] / std).square().sum())
            self.block_kl[name] = (distance + directions[name].size(1) * narrowing) / 2

    @property
    def kl(self) -> float:
        return math.fsum(self.block_kl.values())

    def sample(self, count: int | None = None, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """Drawn blocks by name, with a leading dimension of ``count`` if it is given.

        Args:
            generator: In place of the posterior's own, which starts from the hook's seed.
        """
        if count is not None and not (isinstance(count, int | Integral) and count >= 1):
            raise ValueError(f"count must be a whole number from 1 up, not {count!r}")
        generator = self._generator if generator is None else generator
        draws = {}
        for name, mean in self.mean.items():
            shape = (mean.numel(), count or 1)
            noise = torch.randn(shape, generator=generator, dtype=mean.dtype, device=generator.device)
            moves = (self.covariance[name].sqrt() @ noise).T.reshape(-1, *mean.shape)
            draws[name] = mean + (moves[0] if count is None else moves)
        return draws

    def __repr__(self) -> str:
        return f"Posterior(blocks={len(self.mean)}, sigma={self.sigma:.3g}, kl={self.kl:.3g})"
