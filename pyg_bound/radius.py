"""Robustness as ε varies: each graph's certified radius, and the curve of errors."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pyg_bound.assessment import Settings, assess, reconcile
from pyg_bound.effort import Effort
from pyg_bound.intake import UNLABELLED, refuse_graphs, with_targets
from pyg_bound.lowering import Subject
from pyg_bound.program import Graphs, margins
from pyg_bound.program.parts import budgets, parts
from pyg_bound.program.segments import segment_sum
from pyg_bound.threat import Threat
from pyg_bound.verification.features import feature_bound
from pyg_bound.verification.verifier import Verifier

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

#: The least radius tried, as a share of the cap.
_FLOOR = 1e-12
#: The default grid, as shares of its largest ε. Deep models lose their proofs early, so it is dense near 0.
_GRID = (0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1)
#: A batch with the model as read on it, and the dtype of the user's features.
Reading = tuple[Subject, Graphs, torch.dtype]


def certified_radius(subject: Subject, graphs: Graphs, settings: Settings, rtol: float, max_eps: float) -> Tensor:
    """Searches the ladder ``max_eps / (1 + rtol)**k``, which is fixed so that batch-mates cannot move a result."""
    if not (isinstance(rtol, float | Real) and 1e-9 <= rtol <= 1):
        raise ValueError(f"rtol must lie between 1e-9 and 1, not {rtol!r}")
    if not (isinstance(max_eps, float | Real) and 0 < max_eps < math.inf):
        raise ValueError(f"max_eps must be positive and finite, not {max_eps!r}")
    radius, threat = torch.zeros_like(graphs.y, dtype=torch.float64), settings.threat
    for index, budget in parts(graphs, budgets(graphs, threat), threat, subject.program):
        part = graphs.select(index)
        logits = subject.checked_logits(part, threat)
        search = _RadiusSearch(subject, with_targets(part, logits, index), logits, float(rtol), float(max_eps))
        if subject.program is not None:
            radius[index] = search.run(budget if subject.program.reads_edges else 0, settings.effort)
    return radius


class _RadiusSearch:
    """Rungs count up from 0, and the rung −1 stands for ε = 0."""

    def __init__(self, subject: Subject, graphs: Graphs, logits: Tensor, rtol: float, cap: float) -> None:
        self.subject, self.graphs, self.logits, self.clean = subject, graphs, logits, margins(logits, graphs.y)
        self.ratio, self.cap, self.top = 1 + rtol, cap, math.ceil(math.log(1 / _FLOOR, 1 + rtol))

    def eps(self, rungs: Tensor) -> Tensor:
        # A tensor's pow can round differently along its length.
        return self.clean.new_tensor([self.cap * self.ratio ** (k - self.top) * (k >= 0) for k in rungs.tolist()])

    def run(self, budget: int, effort: Effort) -> Tensor:
        none, hopeful = torch.full_like(self.graphs.y, -1), self.clean > 0
        full = partial(self.proves, budget, effort)
        if budget:
            index = hopeful.nonzero()[:, 0]
            hopeful[index] = full(index, none[index])
        rung = self.climb(
            partial(self.proves, 0, Effort.resolve("fast")), hopeful, none, none + self.top // 2, self.top
        )
        # The dear proofs start from what one pass proves, which under flips is only a guess.
        stride = math.ceil(math.log(1.15, self.ratio))
        if budget:
            rung = self.climb(full, hopeful, none, rung, 2 * stride)
        elif effort.cone_rows or effort.slope_steps:
            rung = self.climb(full, hopeful, rung, rung + stride, stride)
        return self.eps(rung)

    def climb(
        self, proves: Callable[[Tensor, Tensor], Tensor], hopeful: Tensor, low: Tensor, trial: Tensor, stride: int
    ) -> Tensor:
        """Strides away from ``trial``, then bisects. ``low`` only ever takes a rung that was proved."""
        high, passed = (low + 1).where(~hopeful, self.top + 1), torch.zeros_like(hopeful)
        while bool((open_ := high - low > 1).any()):
            trial = trial.clamp(low + 1, high - 1)
            passed[open_] = proves(open_.nonzero()[:, 0], trial[open_])
            low, high = trial.where(open_ & passed, low), trial.where(open_ & ~passed, high)
            middle = (low + high) // 2
            trial = torch.where(passed, middle.minimum(low + stride), middle.maximum(high - stride))
            stride = min(2 * stride, self.top)
        return low

    def proves(self, budget: int, effort: Effort, index: Tensor, rungs: Tensor) -> Tensor:
        assert self.subject.program is not None
        eps, graphs, logits = self.eps(rungs), self.graphs.select(index), self.logits[index]
        bounds = eps.clone() if budget else feature_bound(self.subject.program, graphs, eps, 0.0, effort)
        # The search over flips takes one ε at a time.
        for value in eps.unique().tolist() if budget else ():
            group = (eps == value).nonzero()[:, 0]
            verifier = Verifier(self.subject, graphs.select(group), logits[group], value, budget, effort)
            verifier.raise_bounds(0.0, hopeful=group >= 0)
            bounds[group] = verifier.bounds
        return reconcile(bounds, self.clean[index], logits) > 0


@dataclass(frozen=True)
class Curve:
    """The sample's robust error at each ε lies between ``attacked_error`` and ``verified_error``."""

    eps: tuple[float, ...]
    attacked_error: tuple[float, ...]
    verified_error: tuple[float, ...]
    flips: int | str
    num_graphs: int

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame({name: getattr(self, name) for name in ("eps", "attacked_error", "verified_error")})

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        import matplotlib.pyplot as plt

        ax = ax or plt.subplots(figsize=(6.4, 3.6), layout="constrained")[1]
        ax.plot(self.eps, self.verified_error, "o-", color="tab:blue", label="verified")
        ax.plot(self.eps, self.attacked_error, ".-", color="tab:red", label="attacked")
        ax.fill_between(self.eps, self.attacked_error, self.verified_error, color="0.88", label="undecided")
        title = f"{self.num_graphs} graphs" + (f", {Threat(flips=self.flips)}" if self.flips else "")
        ax.set(xlabel="eps", ylabel="error", ylim=(-0.03, 1.03), title=title)
        ax.legend(loc="lower right")
        return ax


def curve(batches: Iterable[Reading], settings: Settings, eps: Iterable[float] | None) -> Curve:
    """The balls are nested, so an attack also counts at every larger ε and a proof at every smaller one."""
    grid = None if eps is None else _checked_grid(eps)
    if grid is None:
        batches = list(batches)
        grid = _default_grid(batches)
    broken, proved, count = torch.zeros(len(grid)).long(), torch.zeros(len(grid)).long(), 0
    failures: Counter[tuple[str, str]] = Counter()
    for subject, graphs, dtype in batches:
        refuse_graphs(graphs.y == UNLABELLED, "has no label y, which an error needs")
        allowed, standing = budgets(graphs, settings.threat), graphs.indices
        safe = torch.zeros(len(grid), len(graphs), dtype=torch.bool, device=graphs.device)
        for step, value in enumerate(grid):
            if len(standing):
                here = replace(settings, threat=replace(settings.threat, eps=value), gamma=None)
                found = assess(subject, graphs.select(standing), allowed[standing], here, dtype)
                safe[: step + 1, standing[found.certified > 0]] = True
                standing, failures = standing[found.attacked > 0], failures | found.failures
            broken[step] += len(graphs) - len(standing)
        proved, count = proved + safe.sum(1).to(proved), count + len(graphs)
    if not count:
        raise ValueError("there are no graphs to draw a curve from")
    for name, reason in failures:
        warnings.warn(f"the attack {name} failed on some graphs: {reason}", stacklevel=3)
    attacked, verified = (tuple((wrong.double() / count).tolist()) for wrong in (broken, count - proved))
    return Curve(tuple(grid), attacked, verified, settings.threat.flips, count)


def _checked_grid(eps: Iterable[float]) -> list[float]:
    values = eps.tolist() if hasattr(eps, "tolist") else eps
    if not isinstance(values, Iterable) or not (grid := sorted({Threat(value).eps for value in values})):
        raise ValueError(f"eps must list one value or more, such as [0, 0.01, 0.02], not {eps!r}")
    return grid


def _default_grid(batches: Sequence[Reading]) -> list[float]:
    """Runs up to where nine in ten correct predictions would fall if the model were linear, or else to 1."""
    reaches = []
    for subject, graphs, _ in batches:
        for index, _budget in parts(graphs, graphs.y, Threat(), subject.program):
            part = graphs.select(index)
            with torch.enable_grad():
                x = part.features.clone().requires_grad_()
                logits = subject.logits(part.with_x(x))
                margin = margins(logits, with_targets(part, logits, index).y)
                if margin.requires_grad:
                    slope = torch.autograd.grad(margin.sum(), x, materialize_grads=True)[0].norm(dim=1)
                    reaches += (margin / segment_sum(slope, part.batch, len(part))).tolist()
    reaches = sorted(reach for reach in reaches if 0 < reach < math.inf) or [1.0]
    reach = reaches[len(reaches) * 9 // 10]
    unit = 10.0 ** math.floor(math.log10(reach))
    return [float(f"{share * unit * math.ceil(reach / unit):.3g}") for share in _GRID]
