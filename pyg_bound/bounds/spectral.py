"""The proved PAC-Bayes bound on the training graphs. docs/bounds.md has the proof."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_bound.bounds.common import Bound, kl_inverse, margin_error
from pyg_bound.program.norms import Drift
from pyg_bound.program.program import as_matrix

_GRID = 32
#: Radii lie within this many powers of two of 1.
_RANGE = 1000


def index_cost(index: Tensor) -> Tensor:
    """Nats for naming an integer, from a distribution over all of them."""
    return (2 * (index.abs() + 1) * (index.abs() + 2)).log()


class Posterior:
    """Gaussian noise on each block, cut off where its spectral norm passes the block's radius."""

    def __init__(self, drift: Drift) -> None:
        self.drift = drift
        blocks = [as_matrix(drift.program.weights[name]).double() for name in drift.names]
        self.entries = torch.tensor([[float(block.numel())] for block in blocks], dtype=torch.float64)
        self.sides = self.entries.new_tensor(
            [[math.sqrt(block.size(0)) + math.sqrt(block.size(1))] for block in blocks]
        )
        self.squares = torch.stack([block.square().sum() for block in blocks]).cpu()[:, None]

    def divergence(self, radii: Tensor, prior_scale: Tensor) -> Tensor:
        """Each block's KL from a centred prior, ``[blocks, cases]``."""
        ratio = (radii / self.sides / prior_scale).clamp(max=1)
        kept = (self.entries - (2 * self.entries).sqrt()).clamp(min=0)
        return (
            -self.entries * ratio.log() + self.squares / (2 * prior_scale**2) - (1 - ratio**2) * kept / 2 + math.log(2)
        )

    def best_prior_scale(self, radii: Tensor) -> Tensor:
        return (self.squares / self.entries + (radii / self.sides) ** 2).sqrt()

    def nats(self, radii: Tensor) -> Tensor:
        """Each block's KL under the best prior on the grid ``2 ** (k / 4)``, with the cost of naming k."""
        ideal = (4 * self.best_prior_scale(radii).log2()).floor()
        index = ideal + ideal.new_tensor([-1, 0, 1, 2])[:, None, None]
        # A prior narrower than the noise narrows the noise too, which only lowers the drift.
        return (self.divergence(radii, 2 ** (index / 4)) + index_cost(index)).amin(0)

    def radii(self, gammas: Tensor) -> Tensor:
        """``[blocks, gammas]`` with ``√2 · D ≤ γ / 2``, or zeros where there are none."""
        slopes = self.drift.slopes()[:, None]
        # Noise wider than the weights, or than 1 for a block of zeros, lowers no KL.
        cap = self.sides * (self.squares / self.entries).sqrt().clamp(min=1) * 2
        shares = self.entries / slopes.clamp(min=1e-100)
        found = self._largest_multiple(shares.expand(-1, len(gammas)), cap, gammas)
        # A block whose noise is as wide as its weights gains little from more, so it gives up its share.
        useful = (1 - (found / self.sides / self.best_prior_scale(found)) ** 2).nan_to_num(1).clamp(min=0.05)
        second = self._largest_multiple(shares * useful, cap, gammas)
        return second.where(self.nats(second).sum(0) < self.nats(found).sum(0), found)

    def _largest_multiple(self, shares: Tensor, cap: Tensor, gammas: Tensor) -> Tensor:
        """Narrows in on the largest feasible multiple of the shares, and returns the feasible end."""
        low, step = torch.full_like(gammas, -_RANGE), 2 * _RANGE / _GRID
        best = torch.zeros_like(shares)
        for _ in range(4):
            exponents = low[:, None] + step * torch.arange(_GRID, dtype=torch.float64)
            tried = (shares[..., None] * 2**exponents).minimum(cap[..., None])
            feasible = math.sqrt(2) * self.drift(tried.flatten(1)).view_as(exponents) <= gammas[:, None] / 2
            last = feasible.cumprod(1).sum(1, keepdim=True) - 1
            chosen = last.clamp(min=0)
            best = tried.gather(2, chosen.expand(len(shares), -1, 1))[..., 0].where(last[:, 0] >= 0, best)
            low, step = exponents.gather(1, chosen)[:, 0], step / _GRID
        return best


def complexity_term(drift: Drift, num_graphs: int) -> Tensor:
    """``√(KL / 2m)`` at γ = 1 with the drift linearised, differentiable with respect to the weights."""
    posterior = Posterior(drift)
    shares = posterior.entries / posterior.entries.sum() / drift.slopes()[:, None].clamp(min=1e-100)
    radii = shares / (2 * math.sqrt(2))
    return (posterior.divergence(radii, posterior.best_prior_scale(radii)).sum() / (2 * num_graphs)).sqrt()


def spectral_bound(drift: Drift, margins: Tensor, exponents: Sequence[int], delta: float, tail_events: int) -> Bound:
    """The best bound over the margins ``γ = 2 ** exponent``.

    Args:
        tail_events: How many limits were read off the sample, and may be exceeded by a fresh graph.
    """
    size = len(margins)
    tail = tail_events * -math.expm1(math.log(delta / 30) / size)
    best = Bound(1.0, math.inf, True, {"gamma": None, "tail": tail, "delta": delta})
    if not exponents:
        return best
    powers = torch.tensor(exponents, dtype=torch.float64)
    posterior = Posterior(drift)
    radii = posterior.radii(2**powers)
    by_block = posterior.nats(radii)
    totals = by_block.sum(0) + index_cost(powers) + math.log(2 * math.sqrt(size) / (0.9 * delta))
    for column, (exponent, nats) in enumerate(zip(exponents, totals.tolist(), strict=True)):
        error = margin_error(margins, 2.0**exponent)
        raw, value = error + math.sqrt(nats / (2 * size)) + tail, min(1.0, kl_inverse(error, nats / size) + tail)
        if math.isfinite(nats) and (value, raw) < (best.value, best.raw):
            terms = {"gamma": 2.0**exponent, "margin_error": error, "nats": nats, "tail": tail, "delta": delta}
            per_block = {"block_nats": by_block[:, column], "block_radii": radii[:, column]}
            named = {key: dict(zip(drift.names, values.tolist(), strict=True)) for key, values in per_block.items()}
            best = Bound(value, raw, True, {**terms, **named})
    return best
