"""The few changed edges that carry a change."""

import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.errors import unknown_name
from pyg_bound.explain.change.convex import Objective, divergence, swap
from pyg_bound.explain.change.predictor import Predictor
from pyg_bound.explain.change.versions import Change

#: Each goal's terms: 0 applies the selected edges to before, and 1 undoes them in after.
GOALS = {"applied": [0], "undone": [1], "both": [0, 1]}
SWAPS = ("none", "contributions", "model")
#: In a round the model is rerun on so many exchanges, those that the contributions rank first.
_SHORTLIST = 64
_MAX_EXCHANGES = 10**6
_NOTHING = 1e-14


@dataclass(frozen=True, eq=False)
class EdgeSelection:
    """Some of the changed edges. Any change in features or nodes goes along with them.

    Attributes:
        index: Their rows in the explanation's ``contributions``, in rising order.
        edges: ``[2, selected]``.
        kl_applied: KL(after ‖ before with these changes made), by rerunning the model.
        kl_undone: KL(before ‖ after with these changes undone), likewise.
        estimate: The goal's KL as the contributions predict it.
        lower_bound: No selection of the size asked for has a smaller ``estimate``. It is no bound on the model's KL.
    """

    index: Tensor
    edges: Tensor
    kl_applied: float
    kl_undone: float
    estimate: float
    lower_bound: float


def require_settings(size: int, goal: str, swaps: str) -> None:
    if operator.index(size) < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    if goal not in GOALS:
        raise unknown_name("goal", goal, GOALS)
    if swaps not in SWAPS:
        raise unknown_name("kind of swaps", swaps, SWAPS)


@dataclass(frozen=True, eq=False)
class Selector:
    """Selects among the changed edges that can reach the prediction.

    Attributes:
        rows: Where those are among all changed edges.
        logits: Of before and after, ``[2, classes]``.
        other_share: What the features and nodes contribute.
    """

    predictor: Predictor
    change: Change
    rows: Tensor
    contributions: Tensor
    logits: Tensor
    other_share: Tensor

    def objective(self, goal: str) -> Objective:
        terms, sign = GOALS[goal], self.logits.new_tensor([[1], [-1]])
        start, wanted = self.logits + sign * self.other_share, self.logits.flip(0)
        return Objective(self.contributions, start[terms], wanted[terms], sign[terms])

    def measure(self, subsets: Tensor, goal: str = "both", fast: bool = False) -> Tensor:
        """``[subsets, terms]``: the model's own KL for each row of positions."""
        thrown = subsets.new_zeros(len(subsets), len(self.change) + 1, dtype=torch.bool).scatter(1, subsets, True)
        thrown[:, -1] = True
        switches = torch.stack([thrown, ~thrown], 1)[:, GOALS[goal]]
        logits = self.predictor.rerun(self.change, switches.flatten(0, 1), padded=False, fast=fast)
        return divergence(self.logits.flip(0)[GOALS[goal]], logits.view(*switches.shape[:2], -1))

    def select(self, size: int, goal: str, swaps: str) -> EdgeSelection:
        require_settings(size, goal, swaps)
        count, objective = len(self.change), self.objective(goal)
        size = min(size, count)
        if swaps != "none" and size * (count - size) > _MAX_EXCHANGES:
            raise ValueError(f"{size:,} of {count:,} edges allow over {_MAX_EXCHANGES:,} swaps; pass swaps='none'")
        x = objective.minimise(size)
        inside = self.improved(x.argsort(descending=True, stable=True)[:size], goal, swaps).sort().values
        measured = self.measure(inside[None])
        # Where fewer edges matter than were asked for, the rest would only fill the selection.
        active = inside[self.contributions[inside].abs().amax(1) > _NOTHING]
        if len(active) < size and bool((self.measure(active[None]) <= measured + _NOTHING).all()):
            inside, measured = active, self.measure(active[None])
        applied, undone = measured[0].tolist()
        estimate, bound = objective.of_rows(inside), max(0.0, objective.lower_bound(x, size))
        return EdgeSelection(self.rows[inside], self.change.edges[:, inside], applied, undone, estimate, bound)

    def improved(self, inside: Tensor, goal: str, swaps: str) -> Tensor:
        """After the best single swaps, first by the contributions and then on the model."""
        count, objective = len(self.change), self.objective(goal)
        if swaps == "none" or len(inside) == count:
            return inside
        inside = swap(inside, count, objective.of_rows(inside), objective.after_swaps)
        if swaps == "contributions":
            return inside

        def rerun_swaps(inside: Tensor, outside: Tensor) -> Tensor:
            estimates = objective.after_swaps(inside, outside)
            best = estimates.flatten().argsort(stable=True)[:_SHORTLIST]
            leaving, entering = best // len(outside), best % len(outside)
            subsets = inside.repeat(len(best), 1).scatter(1, leaving[:, None], outside[entering, None])
            measured = self.measure(subsets, goal, fast=True).sum(1)
            return torch.full_like(estimates, torch.inf).index_put((leaving, entering), measured)

        return swap(inside, count, float(self.measure(inside[None], goal, fast=True).sum()), rerun_swaps)
