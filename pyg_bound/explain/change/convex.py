"""Choosing rows of contributions whose sum reproduces a prediction. It knows no graphs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_ITERATIONS = 50
#: Differences in KL below this are rounding.
_NOISE = 1e-13


def divergence(wanted: Tensor, logits: Tensor) -> Tensor:
    """KL(softmax(wanted) ‖ softmax(logits)) along the last dimension."""
    logs = wanted.log_softmax(-1)
    return (logs.exp() * (logs - logits.log_softmax(-1))).sum(-1).clamp(min=0)


@dataclass(frozen=True)
class Objective:
    """``F(x) = Σ_k KL(wanted_k ‖ start_k + sign_k·Cᵀx)``, where a term applies (1) or undoes (−1) the rows.

    Attributes:
        contributions: C, ``[rows, classes]``.
        start, wanted: Logits, ``[terms, classes]``.
        sign: ``[terms, 1]``.
    """

    contributions: Tensor
    start: Tensor
    wanted: Tensor
    sign: Tensor

    def of_total(self, total: Tensor) -> Tensor:
        """F at ``Cᵀx = total``, which may have leading dimensions."""
        return divergence(self.wanted, self.start + self.sign * total[..., None, :]).sum(-1)

    def of_rows(self, rows: Tensor) -> float:
        return float(self.of_total(self.contributions[rows].sum(0)))

    def gradient(self, x: Tensor) -> Tensor:
        logits = self.start + self.sign * (x @ self.contributions)
        return self.contributions @ (self.sign * (logits.softmax(1) - self.wanted.softmax(1))).sum(0)

    def lower_bound(self, x: Tensor, size: int) -> float:
        """No ``size`` rows have a smaller F, since F lies above its tangent at ``x``."""
        gradient = self.gradient(x)
        gap = gradient @ x - gradient.topk(size, largest=False).values.sum()
        return float(self.of_total(x @ self.contributions) - gap)

    def minimise(self, size: int) -> Tensor:
        """Projected gradient descent over ``0 ≤ x ≤ 1``, ``Σx = size``."""
        rows = self.contributions
        x = rows.new_full((len(rows),), size / max(1, len(rows)))
        # Softmax ignores what all classes share, so the curvature is that of the centred rows.
        curvature = len(self.sign) * float(torch.linalg.matrix_norm(rows - rows.mean(1, keepdim=True), 2)) ** 2 / 2
        for _ in range(_ITERATIONS if size < len(rows) and curvature > _NOISE else 0):
            x, previous = project(x - self.gradient(x) / curvature, size), x
            if float((x - previous).abs().max()) < 1e-6:
                break
        return x

    def after_swaps(self, inside: Tensor, outside: Tensor) -> Tensor:
        """``[inside, outside]``: F after each exchange of one row for another."""
        rows = self.contributions
        return self.of_total(rows[inside].sum(0) - rows[inside, None] + rows[outside])


def project(point: Tensor, size: int) -> Tensor:
    """The nearest x with ``0 ≤ x ≤ 1`` and ``Σx = size``, for ``0 < size < len(point)``."""
    # Σ clamp(point − shift) falls linearly between the shifts at which an entry leaves 1 or reaches 0.
    knots, order = torch.cat([point - 1, point]).sort()
    slopes = (1 - 2 * (order >= len(point))).cumsum(0)[:-1]
    totals = len(point) - (slopes * knots.diff()).cumsum(0)
    piece = (totals > size).sum()
    return (point - knots[piece + 1] + (size - totals[piece]) / slopes[piece].clamp(min=1)).clamp(0, 1)


def swap(inside: Tensor, count: int, cost: float, after_swaps: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Makes the best exchange with another of ``count`` rows for as long as one lowers the cost."""
    inside, outside = inside.clone(), torch.arange(count, device=inside.device)
    outside = outside[~torch.isin(outside, inside)]
    # Enough rounds to replace every row twice, and a few more.
    for _ in range(2 * len(inside) + 4):
        costs = after_swaps(inside, outside).nan_to_num(torch.inf)
        leaving, entering = divmod(int(costs.argmin()), len(outside))
        if not costs[leaving, entering] < cost - _NOISE:
            break
        cost = float(costs[leaving, entering])
        inside[leaving], outside[entering] = int(outside[entering]), int(inside[leaving])
    return inside
