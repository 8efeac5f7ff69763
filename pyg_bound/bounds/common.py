"""What every bound is made of."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from scipy.special import rel_entr
from torch import Tensor


@dataclass(frozen=True)
class Bound:
    """A bound on the probability that a fresh graph is robustly wrong.

    Attributes:
        value: The bound, at most 1.
        raw: The unclipped figure, which still ranks models when the bound is vacuous.
        proved: Whether it is a certificate.
        terms: The quantities that went into it.
    """

    value: float
    raw: float
    proved: bool
    terms: dict[str, Any]


def margin_error(margins: Tensor, gamma: float = 0.0) -> float:
    """The share of graphs whose margin is not above ``gamma``. Ties and NaN count as wrong."""
    return int((~(margins > gamma)).sum()) / len(margins)


def power_of_two_below(number: float) -> int:
    """The largest k with ``2**k ≤ number``."""
    return math.frexp(number)[1] - 1


def default_gamma(margins: Tensor) -> float | None:
    """γ*: the largest power of two at or below the median of the positive verified margins."""
    positive = margins[margins > 0].sort().values
    if not len(positive):
        return None
    median = torch.lerp(positive[(len(positive) - 1) // 2], positive[len(positive) // 2], 0.5)
    return 2.0 ** power_of_two_below(float(median))


def kl_inverse(error: float, budget: float) -> float:
    """The largest p with ``kl(error ‖ p) ≤ budget``, from above."""
    low, high = error, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        if rel_entr(error, middle) + rel_entr(1 - error, 1 - middle) > budget:
            high = middle
        else:
            low = middle
    return high
