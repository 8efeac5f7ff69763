"""How far a value can lie from its centre, carried forward through a program.

The deviation is a sum of terms. Linear steps are only noted, and the radius is worked out when a
nonlinear step asks for it, so that no absolute value is taken earlier than it must be.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from torch import Tensor

from pyg_bound.program.pattern import Pattern
from pyg_bound.verification.gated_norms import gated_norms, norm

_MAX_GATES = 3
_MAX_TERMS = 8


@dataclass(frozen=True, eq=False)
class Ball:
    """Row i is ``δ_i · left · diag(gate_i) · right ⋯`` over the steps, with ``‖δ_i‖ ≤ size_i``."""

    size: Tensor
    left: Tensor | None
    width: int
    steps: tuple[tuple[Tensor, Tensor | None], ...] = ()

    def times(self, matrix: Tensor) -> "Ball":
        if not self.steps:
            return Ball(self.size, matrix if self.left is None else self.left @ matrix, matrix.size(1))
        gate, right = self.steps[-1]
        steps = (*self.steps[:-1], (gate, matrix if right is None else right @ matrix))
        return Ball(self.size, self.left, matrix.size(1), steps)

    def gated(self, slope: Tensor) -> "Ball":
        steps = self.steps
        if steps and steps[-1][1] is None:
            steps, slope = steps[:-1], steps[-1][0] * slope
        if self.left is not None or steps:
            return replace(self, steps=(*steps, (slope, None)))
        # Straight after the input, as in feature squeezing, a gate can shut a row off entirely.
        return replace(self, size=self.size * slope.any(1), steps=((slope, None),))

    @property
    def can_move(self) -> bool:
        return self.left is not None or bool(self.size.any())

    @cached_property
    def radius(self) -> Tensor:
        if self.steps:
            return self.size[:, None] * gated_norms(self.left, self.steps)
        return self.size[:, None] * (self.size.new_ones(self.width) if self.left is None else norm(self.left, 0))


@dataclass(frozen=True, eq=False)
class Box:
    """``e · right`` with ``|e| ≤ size`` elementwise."""

    size: Tensor
    right: Tensor | None = None

    def times(self, matrix: Tensor) -> "Box":
        return Box(self.size, matrix if self.right is None else self.right @ matrix)

    @cached_property
    def radius(self) -> Tensor:
        return self.size if self.right is None else self.size @ self.right.abs()


@dataclass(frozen=True, eq=False)
class Term:
    """A core, scaled and then mixed by each of the patterns."""

    core: Ball | Box
    factor: Tensor | None = None
    patterns: tuple[Pattern, ...] = ()

    @property
    def is_shared(self) -> bool:
        """Every row has the same shape, so that mixing rows only changes their sizes."""
        return isinstance(self.core, Ball) and not self.core.steps

    @cached_property
    def radius(self) -> Tensor:
        radius = self.core.radius if self.factor is None else self.core.radius * self.factor
        return reduce(lambda rows, pattern: pattern.absolute @ rows, self.patterns, radius)


@dataclass(frozen=True, eq=False)
class Noise:
    """No terms means that the attacker cannot move the value."""

    terms: tuple[Term, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.terms)

    @staticmethod
    def box(size: Tensor) -> "Noise":
        return Noise((Term(Box(size)),))

    @property
    def is_exact(self) -> bool:
        """Back-substitution would find the same radius."""
        return len(self.terms) <= 1 and all(term.is_shared for term in self.terms)

    @cached_property
    def radius(self) -> Tensor:
        return reduce(torch.add, (term.radius for term in self.terms))

    def times(self, matrix: Tensor) -> "Noise":
        cores = {id(term.core): term.core.times(matrix) for term in self.terms}
        return Noise(tuple(replace(term, core=cores[id(term.core)]) for term in self.terms))

    def scaled(self, factor: Tensor) -> "Noise":
        if factor.numel() > 1:
            return self.times(torch.diag(factor))
        size = factor.abs()

        def scale(term: Term) -> Term:
            if term.is_shared:
                return Term(replace(term.core, size=term.core.size * size))
            return replace(term, factor=size if term.factor is None else term.factor * size)

        return Noise(tuple(map(scale, self.terms)))

    def mixed(self, pattern: Pattern) -> "Noise":
        def mix(term: Term) -> Term:
            if term.is_shared:
                return Term(replace(term.core, size=pattern.absolute @ term.core.size))
            return replace(term, patterns=(*term.patterns, pattern))

        return Noise(tuple(map(mix, self.terms)))

    def gated(self, slope: Tensor, gap: Tensor) -> "Noise":
        """After an activation that was replaced by ``slope`` times its input, give or take ``gap``."""
        kept, spread = [], []
        for term in self.terms:
            core = term.core
            if not isinstance(core, Ball) or term.patterns or len(core.steps) == _MAX_GATES:
                spread.append(term.radius)
            elif (core := core.gated(slope)).can_move:
                kept.append(replace(term, core=core))
        size = torch.addcmul(gap, slope.abs(), reduce(torch.add, spread)) if spread else gap
        # A box of zeros stays beside a ball, so that the number of terms does not depend on the rest of the batch.
        return Noise((*kept, Term(Box(size))) if kept or bool(size.any()) else ())

    @staticmethod
    def total(parts: Iterable["Noise"]) -> "Noise":
        terms: dict[int, Term] = {}
        for position, term in enumerate(term for part in parts for term in part.terms):
            key = id(term.core.left) if isinstance(term.core, Ball) and term.is_shared else -1 - position
            terms[key] = Term(replace(term.core, size=term.core.size + terms[key].core.size)) if key in terms else term
        noise = Noise(tuple(terms.values()))
        return Noise.box(noise.radius) if len(terms) > _MAX_TERMS else noise
