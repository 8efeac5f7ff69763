"""Replaces a nonlinear step by a linear one and a bounded error, over given ranges of its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_bound.program.activations import Activation, Rectifier
from pyg_bound.program.intervals import Interval
from pyg_bound.program.ops import Attend, Select
from pyg_bound.program.pattern import Pattern
from pyg_bound.program.segments import take


@dataclass(frozen=True)
class Link:
    """How the output follows one input: channel by channel, along ``pattern`` or within each row.

    An input narrower than the weights has each channel repeated, as a head's score is.
    """

    source: int
    weight: Tensor
    pattern: Pattern | None = None

    def spread(self, radius: Tensor) -> Tensor:
        radius = radius.repeat_interleave(self.weight.size(1) // radius.size(1), dim=1)
        if self.pattern is None:
            return self.weight.abs() * radius
        return self.pattern.total(self.weight.abs() * take(radius, self.pattern.source))


@dataclass(frozen=True)
class Linearised:
    """The output is ``centre``, plus the links applied to the inputs' deviations, give or take ``gap``."""

    centre: Tensor
    gap: Tensor
    links: tuple[Link, ...] = ()


def linearise_activation(function: Activation, source: int, centre: Tensor, span: Interval) -> Linearised:
    slope, offset, gap = function.chord(span)
    return Linearised(torch.addcmul(offset, slope, centre), gap, (Link(source, slope),))


def linearise_select(op: Select, pattern: Pattern, centre: Tensor, span: Interval) -> tuple[Linearised, Interval]:
    """Also returns the output's range, which is exact since the statistic is monotone."""
    image = span.map(lambda values: op.combine([values], pattern))
    if op.statistic == "median":
        return Linearised(image.centre, image.radius), image
    lower, upper = take(span.lower, pattern.source), take(span.upper, pattern.source)
    # Each entry weighs as much of its range as lies above the best lower bound.
    tiny = torch.finfo(centre.dtype).tiny
    share = (upper - take(image.lower, pattern.target)).relu() / (upper - lower).clamp(min=tiny)
    share = share / take(pattern.total(share), pattern.target).clamp(min=1)
    # The maximum is at least any convex combination of the entries and of its own lower bound.
    floor = (1 - pattern.total(share)) * image.lower
    ceiling = pattern.largest(upper - share * (upper - lower)) - pattern.total(share * lower)
    offsets = Interval(floor, torch.maximum(ceiling, floor))
    middle = pattern.total(share * take(centre, pattern.source)) + offsets.centre
    return Linearised(middle, offsets.radius, (Link(op.inputs[0], share, pattern),)), image


def linearise_attend(
    op: Attend, pattern: Pattern, centres: Sequence[Tensor], spans: Sequence[Interval]
) -> tuple[Linearised, Interval]:
    """A first-order expansion in values and scores. Also returns the hull of the values attended to."""
    channels = centres[0].size(1) // centres[1].size(1)

    def at_source(values: Tensor) -> Tensor:
        return take(values, pattern.source)

    def at_target(values: Tensor) -> Tensor:
        return take(values, pattern.target)

    def per_channel(values: Tensor) -> Tensor:
        return values.repeat_interleave(channels, dim=1)

    def distance(span: Interval, centre: Tensor) -> Tensor:
        return torch.maximum(span.upper - centre, centre - span.lower)

    raw = spans[1].map(at_source) + spans[2].map(at_target)
    leaky = Rectifier(centres[0].new_tensor([op.leak]))
    slope, offset, score_gap = leaky.chord(raw)
    scores = slope * (at_source(centres[1]) + at_target(centres[2])) + offset
    shares, values = per_channel(pattern.softmax(scores)), at_source(centres[0])
    centre = pattern.total(shares * values)
    on_score = shares * (values - at_target(centre))
    on_raw = on_score * per_channel(slope)
    # If no score moves by more than `moved`, the shares move by at most that in ℓ1, and the second
    # derivative along the move is at most the values' spread times its square.
    moved = per_channel(pattern.largest(distance(leaky.image(raw), scores)))
    spread = pattern.largest(values) + pattern.largest(-values)
    gap = spread * moved**2 / 2 + moved.clamp(max=2) * pattern.largest(at_source(distance(spans[0], centres[0])))
    gap = gap + pattern.total(on_score.abs() * per_channel(score_gap))
    hull = Interval(-pattern.largest(-at_source(spans[0].lower)), pattern.largest(at_source(spans[0].upper)))
    useful = gap < hull.radius
    along = at_target(useful)
    links = (
        Link(op.inputs[0], shares * along, pattern),
        Link(op.inputs[1], on_raw * along, pattern),
        Link(op.inputs[2], pattern.total(on_raw) * useful),
    )
    return Linearised(centre.where(useful, hull.centre), gap.where(useful, hull.radius), links), hull


def embedding(widths: Sequence[int], position: int, like: Tensor) -> Tensor:
    """The matrix that puts one part of a concatenation in its place."""
    identity = torch.diag(like.new_ones(widths[position]))
    return F.pad(identity, (sum(widths[:position]), sum(widths[position + 1 :])))
