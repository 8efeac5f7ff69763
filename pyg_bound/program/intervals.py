"""Elementwise interval arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from pyg_bound.program.pattern import Pattern


@dataclass(frozen=True, eq=False)
class Interval:
    lower: Tensor
    upper: Tensor

    @staticmethod
    def point(value: Tensor) -> "Interval":
        return Interval(value, value)

    @staticmethod
    def around(centre: Tensor, radius: Tensor) -> "Interval":
        return Interval(centre - radius, centre + radius)

    @staticmethod
    def spanning(*points: Tensor) -> "Interval":
        return Interval(reduce(torch.minimum, points), reduce(torch.maximum, points))

    @property
    def is_point(self) -> bool:
        return self.lower is self.upper

    @cached_property
    def centre(self) -> Tensor:
        return self.lower if self.is_point else torch.lerp(self.lower, self.upper, 0.5)

    @cached_property
    def radius(self) -> Tensor:
        return self.upper - self.centre

    @cached_property
    def magnitude(self) -> Tensor:
        return torch.maximum(-self.lower, self.upper)

    @cached_property
    def below_zero(self) -> Tensor:
        """The length of the part below zero, if the interval reaches zero."""
        return (-self.lower).relu_()

    @cached_property
    def positive_share(self) -> Tensor:
        """The share that lies above zero, which is the slope of ReLU's chord."""
        above = self.upper.relu()
        # The mean of the two parts, since their sum could overflow.
        return (above / torch.lerp(above, self.below_zero, 0.5).clamp_(min=torch.finfo(above.dtype).tiny)).mul_(0.5)

    def map(self, increasing: Callable[[Tensor], Tensor]) -> "Interval":
        lower = increasing(self.lower)
        return Interval(lower, lower if self.is_point else increasing(self.upper))

    def __add__(self, other: "Interval") -> "Interval":
        lower = self.lower + other.lower
        return Interval(lower, lower if self.is_point and other.is_point else self.upper + other.upper)

    def __neg__(self) -> "Interval":
        return Interval.point(-self.lower) if self.is_point else Interval(-self.upper, -self.lower)

    def __mul__(self, other: "Interval") -> "Interval":
        return Interval.spanning(*(mine * theirs for mine in self._ends for theirs in other._ends))

    def __matmul__(self, matrix: Tensor) -> "Interval":
        centre = self.centre @ matrix
        return Interval.point(centre) if self.is_point else Interval.around(centre, self.radius @ matrix.abs())

    def scaled(self, factor: "Interval") -> "Interval":
        """Times a factor that is never negative."""
        return self.map(factor.lower.mul) if factor.is_point else self * factor

    def mixed(self, pattern: Pattern) -> "Interval":
        if pattern.absolute is pattern:
            return self.map(pattern.__matmul__)
        return Interval.around(pattern @ self.centre, pattern.absolute @ self.radius)

    def dot(self, other: "Interval", inner: Callable[[Tensor, Tensor], Tensor]) -> "Interval":
        """The range of ``inner``, which sums products of one entry of each."""
        centre = inner(self.centre, other.centre)
        spreads = [] if self.is_point else [inner(self.radius, other.magnitude)]
        spreads += [] if other.is_point else [inner(self.centre.abs(), other.radius)]
        return Interval.around(centre, reduce(torch.add, spreads)) if spreads else Interval.point(centre)

    def hull(self, other: "Interval") -> "Interval":
        return Interval(torch.minimum(self.lower, other.lower), torch.maximum(self.upper, other.upper))

    def intersect(self, other: "Interval") -> "Interval":
        return Interval(torch.maximum(self.lower, other.lower), torch.minimum(self.upper, other.upper))

    def with_zero(self) -> "Interval":
        return Interval(self.lower.clamp(max=0), self.upper.clamp(min=0))

    @property
    def _ends(self) -> tuple[Tensor, ...]:
        return (self.lower,) if self.is_point else (self.lower, self.upper)
