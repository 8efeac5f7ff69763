"""Attacks as sequences of single flips."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyg_bound.attacks.base import Task
from pyg_bound.attacks.candidates import flip_scorer
from pyg_bound.attacks.learned.choices import Choices
from pyg_bound.attacks.learned.features import MAX_FLIPS, State
from pyg_bound.attacks.seeding import content_seeds
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.segments import smallest, take


@dataclass(frozen=True)
class Step:
    """One flip in each of some graphs.

    Attributes:
        pairs: Local nodes, ``[graphs, 2]``, the smaller first.
        origin: A hash of each clean graph.
    """

    source: str
    state: State
    pairs: Tensor
    origin: Tensor

    def select(self, index: Tensor) -> "Step":
        return Step(self.source, self.state.select(index), self.pairs[index], self.origin[index])


@dataclass(frozen=True, repr=False)
class Recording:
    """Flips, each with the graph and a copy of the model that it was made against. ``+`` mixes two recordings."""

    steps: tuple[Step, ...] = ()

    @staticmethod
    def of(source: str, task: Task, attacked: Graphs) -> "Recording":
        """The flips from ``task.clean`` to ``attacked``, each time taking the one left that lowers the margin most."""
        clean = task.clean
        first, second = clean.differences(attacked)
        owner = take(clean.batch, first)
        pairs = torch.stack([first, second], 1) - take(clean.ptr, owner)[:, None]
        state, origin = State(task.subject, clean, clean, task.budget), content_seeds(clean, 0)
        steps: list[Step] = []
        while len(owner) and len(steps) < MAX_FLIPS:
            live, owner = owner.unique(return_inverse=True)
            state, origin = state.select(live), origin[live]
            best = smallest(flip_scorer(task.subject, state.current)(owner, pairs), owner, 1)
            steps.append(Step(source, state, pairs[best], origin))
            left = torch.ones_like(owner, dtype=torch.bool).index_fill(0, best, False)
            state, owner, pairs = state.after(pairs[best]), owner[left], pairs[left]
        return Recording(tuple(steps))

    def __add__(self, other: "Recording") -> "Recording":
        return Recording(self.steps + other.steps)

    def __len__(self) -> int:
        """The number of flips."""
        return sum(self.sources.values())

    def __repr__(self) -> str:
        return f"Recording(flips={self.sources})"

    @property
    def sources(self) -> dict[str, int]:
        """How many flips each attack made."""
        counts: Counter[str] = Counter()
        for step in self.steps:
            counts[step.source] += len(step.pairs)
        return dict(counts)

    def split(self, seed: int = 0) -> tuple["Recording", "Recording"]:
        """The flips in four fifths of the graphs, and those in the rest. No graph is on both sides."""
        origins = torch.cat([step.origin.cpu() for step in self.steps]).unique()
        order = torch.randperm(len(origins), generator=torch.Generator().manual_seed(seed))
        held_out = origins[order[: len(origins) // 5]]

        def side(invert: bool) -> Recording:
            masks = (torch.isin(step.origin, held_out.to(step.origin), invert=invert) for step in self.steps)
            chosen = zip(self.steps, masks, strict=True)
            return Recording(tuple(step.select(mask.nonzero()[:, 0]) for step, mask in chosen if mask.any()))

        return side(True), side(False)

    def tables(self, gradient: bool = True) -> Iterator[tuple[str, Choices]]:
        """Every flip that was open at each step, a bounded number at a time, with the attack that chose among them."""
        for step in self.steps:
            for graphs, pairs, choices in step.state.blocks(gradient):
                first, second = step.pairs[graphs].T
                size = pairs[-1, 1] + 1
                # The pairs are listed row by row, above the diagonal.
                yield step.source, replace(choices, chosen=first * (2 * size - first - 1) // 2 + second - first - 1)
