"""Elementwise functions, with the facts that the verifier and the bounds need about them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_bound.program.intervals import Interval


class Band(NamedTuple):
    """``|f(z) − slope·z − offset| ≤ gap``."""

    slope: Tensor
    offset: Tensor
    gap: Tensor


class Activation(ABC):
    lipschitz: float
    #: The only point where the function may turn or kink.
    turning_point: float = 0.0

    @abstractmethod
    def __call__(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def chord(self, span: Interval) -> Band:
        """A band that holds the function over ``span``."""

    @abstractmethod
    def pull_back(self, coefficient: Tensor, span: Interval, tuning: Tensor | None) -> tuple[Tensor, Tensor]:
        """``(a, b)`` with ``coefficient·f(z) ≥ a·z + b`` over ``span``, for any tuning in [0, 1].

        The span is ``[rows, width]``, and the others ``[rows, functions, width]``.
        """

    @abstractmethod
    def default_tuning(self, span: Interval) -> Tensor: ...

    @abstractmethod
    def is_curved(self, span: Interval) -> Tensor:
        """Where a narrower span would give a tighter relaxation."""

    @abstractmethod
    def secants(self, start: Interval, span: Interval) -> tuple[Interval, Interval]:
        """Slopes from a point of ``start`` to a point of ``span`` above it, and to one below it."""

    def image(self, span: Interval) -> Interval:
        if span.is_point:
            return Interval.point(self(span.lower))
        return Interval.spanning(self(span.lower), self(span.upper), self(self._turn(span)))

    def _turn(self, span: Interval) -> Tensor:
        return torch.minimum(span.lower.clamp(min=self.turning_point), span.upper)


class Rectifier(Activation):
    """ReLU, LeakyReLU and PReLU: ``leak·z + (1 − leak)·relu(z)``."""

    def __init__(self, leak: Tensor | None = None) -> None:
        self.leak = leak
        self.lipschitz = 1.0 if leak is None else max(1.0, float(leak.detach().abs().max()))

    def __call__(self, z: Tensor) -> Tensor:
        return z.relu() if self.leak is None else z.relu() + self.leak * z.clamp(max=0)

    def _slope(self, share: Tensor) -> Tensor:
        return share if self.leak is None else self.leak + (1 - self.leak) * share

    def image(self, span: Interval) -> Interval:
        return span.map(self) if self.leak is None else super().image(span)

    def chord(self, span: Interval) -> Band:
        share = span.positive_share
        gap = share * span.below_zero
        half = gap * (0.5 if self.leak is None else (1 - self.leak) / 2)
        return Band(self._slope(share), half, half if self.leak is None else half.abs())

    def pull_back(self, coefficient: Tensor, span: Interval, tuning: Tensor | None) -> tuple[Tensor, Tensor]:
        share = span.positive_share[:, None]
        tangent = (
            share.round() if tuning is None else torch.lerp(share, tuning, self.is_curved(span)[:, None].to(share))
        )
        on_relu = coefficient if self.leak is None else coefficient * (1 - self.leak)
        on_chord = on_relu.clamp(max=0) * share
        slope = torch.addcmul(on_chord, on_relu.relu(), tangent)
        return slope if self.leak is None else slope + coefficient * self.leak, on_chord * span.below_zero[:, None]

    def default_tuning(self, span: Interval) -> Tensor:
        return span.positive_share

    def is_curved(self, span: Interval) -> Tensor:
        return (span.lower < 0) & (span.upper > 0)

    def secants(self, start: Interval, span: Interval) -> tuple[Interval, Interval]:
        # ReLU is convex, so a secant's slope grows with both of its ends.
        lowest, highest = start.lower.detach().sign(), start.upper.detach().sign()
        steepest_up = torch.maximum(Interval(start.upper, span.upper).positive_share, 1 + highest.clamp(max=0))
        upward = Interval(1 + lowest.clamp(max=0), steepest_up)
        downward = Interval(Interval(span.lower, start.lower).positive_share, highest.clamp(min=0))
        if self.leak is None:
            return upward, downward
        up, down = (Interval.spanning(self._slope(s.lower), self._slope(s.upper)) for s in (upward, downward))
        return up, down


@dataclass(frozen=True)
class Smooth(Activation):
    """A function with ``least_slope ≤ f′ ≤ lipschitz``, and ``|f″| ≤ curvature`` off its turning point."""

    function: Callable[[Tensor], Tensor]
    least_slope: float
    lipschitz: float
    curvature: float
    turning_point: float = 0.0
    kinked: bool = False

    def __call__(self, z: Tensor) -> Tensor:
        return self.function(z)

    def _chord_slope(self, span: Interval) -> tuple[Tensor, Tensor]:
        # Widening keeps the quotient clear of rounding.
        radius = span.radius + 1e-3 * (1 + span.centre.abs())
        return (self(span.centre + radius) - self(span.centre - radius)) / (2 * radius), radius

    def _offsets(self, span: Interval, slope: Tensor) -> Interval:
        """The range of ``f(z) − slope·z``: its values on a grid, widened by what can lie between."""
        pieces = 4
        grid = [torch.lerp(span.lower, span.upper, step / pieces) for step in range(pieces + 1)]
        if self.kinked:
            grid.append(self._turn(span))
        values = Interval.spanning(*(self(z) - slope * z for z in grid))
        step = 2 * span.radius / pieces
        slack = torch.minimum(self.curvature * step**2 / 8, (self.lipschitz + slope.abs()) * step / 2)
        return Interval(values.lower - slack, values.upper + slack)

    def chord(self, span: Interval) -> Band:
        slope = self._chord_slope(span)[0]
        offsets, image = self._offsets(span, slope), self.image(span)
        # Over a very wide span a flat band is the narrower one.
        flat = image.radius < offsets.radius
        return Band(slope * ~flat, image.centre.where(flat, offsets.centre), image.radius.minimum(offsets.radius))

    def pull_back(self, coefficient: Tensor, span: Interval, tuning: Tensor | None) -> tuple[Tensor, Tensor]:
        span = span.map(lambda rows: rows[:, None])
        slope, offset, gap = self.chord(span)
        if tuning is not None:
            slope = slope + (2 * tuning - 1) * (self.curvature * span.radius).clamp(max=self.lipschitz)
            offsets = self._offsets(span, slope)
            offset, gap = offsets.centre, offsets.radius
        return coefficient * slope, coefficient * offset - coefficient.abs() * gap

    def default_tuning(self, span: Interval) -> Tensor:
        return torch.full_like(span.lower, 0.5)

    def is_curved(self, span: Interval) -> Tensor:
        return self.curvature * span.radius**2 > 1e-4

    def _slopes(self, span: Interval) -> Interval:
        slope, radius = self._chord_slope(span)
        spread = self.curvature * radius
        if self.kinked:
            spread = spread + ((span.centre - self.turning_point).abs() <= radius) * 2 * self.lipschitz
        return Interval((slope - spread).clamp(min=self.least_slope), (slope + spread).clamp(max=self.lipschitz))

    def secants(self, start: Interval, span: Interval) -> tuple[Interval, Interval]:
        return self._slopes(Interval(start.lower, span.upper)), self._slopes(Interval(span.lower, start.upper))


def _elu(alpha: float) -> Smooth:
    return Smooth(lambda z: F.elu(z, alpha), min(0.0, alpha), max(1.0, abs(alpha)), abs(alpha), kinked=True)


def _softplus(beta: float) -> Smooth:
    # Past this threshold the function equals z in float64.
    return Smooth(lambda z: F.softplus(z, beta, threshold=40), 0.0, 1.0, abs(beta) / 4)


#: Each smooth activation by name, as a function of its one setting.
SMOOTH: dict[str, Callable[[float], Smooth]] = {
    "tanh": lambda _: Smooth(torch.tanh, 0.0, 1.0, 0.77),
    "sigmoid": lambda _: Smooth(torch.sigmoid, 0.0, 0.25, 0.0963),
    "silu": lambda _: Smooth(F.silu, -0.1, 1.1, 0.5, -1.278464542761074),
    "gelu": lambda _: Smooth(F.gelu, -0.13, 1.13, 0.8, -0.7517915246935645),
    "gelu_tanh": lambda _: Smooth(lambda z: F.gelu(z, approximate="tanh"), -0.13, 1.13, 0.8, -0.7524614220710163),
    "elu": _elu,
    "softplus": _softplus,
}
