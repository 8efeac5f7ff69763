"""Fits a policy to a recording: restarts, the sampled normaliser, and the number of experts."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from numbers import Integral, Real

import torch
from torch import Tensor

from pyg_bound.attacks.learned.choices import Choices
from pyg_bound.attacks.learned.features import pair_counts
from pyg_bound.attacks.learned.mixture import Mixture
from pyg_bound.attacks.learned.policy import MAX_EXPERTS, Policy
from pyg_bound.attacks.learned.recording import Recording
from pyg_bound.modes import own_modes

#: Rounds of EM that each restart gets before the best goes on, and the most that it then gets.
_TRIAL_ROUNDS, _MAX_ROUNDS = 6, 60
#: EM stops when a round gains fewer nats than this for each flip.
_TOLERANCE = 1e-4
#: Features are kept for up to this many pairs, and beyond it computed again for each new sample.
_CACHED_PAIRS = 2**22


def require_count(name: str, value: object, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        limit = "up" if most == math.inf else f"to {most}"
        raise ValueError(f"{name} must be a whole number from {least} {limit}, not {value!r}")


@dataclass
class _Scan:
    """The full tables of a recording."""

    recording: Recording
    gradient: bool

    def _computed(self) -> Iterator[Choices]:
        return (table for _, table in self.recording.tables(self.gradient))

    @cached_property
    def _kept(self) -> list[Choices] | None:
        pairs = sum(int(pair_counts(step.state.current).sum()) for step in self.recording.steps)
        return list(self._computed()) if pairs <= _CACHED_PAIRS else None

    def __iter__(self) -> Iterator[Choices]:
        return self._computed() if self._kept is None else iter(self._kept)

    def log_joint(self, mixture: Mixture) -> Tensor:
        return torch.cat([mixture.log_joint(table) for table in self])


@dataclass
class _Fitter:
    restarts: int
    ridge: float
    candidates: int
    generator: torch.Generator

    def sample(self, scans: Iterable[_Scan], mixture: Mixture | None) -> Choices:
        """Keeps for certain the flips that any expert favours, or at first those of the steepest gradient."""

        def reduced(table: Choices) -> Choices:
            rivalry = table.features[:, -1] if mixture is None else mixture.log_experts(table).amax(1)
            return table.sampled(self.candidates, rivalry, self.generator)

        return Choices.joined([reduced(table) for scan in scans for table in scan])

    def climb(self, start: Mixture, table: Choices, rounds: int = _MAX_ROUNDS) -> tuple[Mixture, float]:
        for (_, before), latest in islice(pairwise(start.em(table, self.ridge)), rounds):
            if latest[1] - before < _TOLERANCE * len(table):
                break
        return latest

    def best_start(self, single: Mixture, table: Choices, experts: int) -> Mixture:
        """Each expert starts as a sharper or flatter copy of the single one, with noise."""

        def start() -> Mixture:
            sharpness = 2 * torch.rand(experts, 1, generator=self.generator, dtype=torch.float64)
            noise = torch.randn(experts, single.theta.size(1), generator=self.generator, dtype=torch.float64)
            # A feature that is always 0 keeps the weight 0.
            theta = single.theta * sharpness.to(single.theta) + noise.to(single.theta) / 2 * (single.theta != 0)
            return replace(single, theta=theta, phi=single.phi.repeat(experts, 1))

        trials = (self.climb(start(), table, _TRIAL_ROUNDS) for _ in range(self.restarts))
        return single if experts == 1 else max(trials, key=lambda trial: trial[1])[0]

    def refined(self, mixture: Mixture, *scans: _Scan) -> Mixture:
        return self.climb(mixture, self.sample(scans, mixture))[0]


def _fewest_as_good(scores: dict[int, Tensor]) -> int:
    """The fewest experts within one standard error of the best. Otherwise noise would often add a spurious one."""
    best = max(scores.values(), key=lambda score: float(score.mean()))
    gaps = {count: best - score for count, score in scores.items()}
    return min(count for count, gap in gaps.items() if gap.mean() <= gap.std(correction=0) / len(gap) ** 0.5)


@own_modes()
def fit_policy(
    recording: Recording,
    experts: int | Iterable[int] = (1, 2, 3, 4),
    *,
    restarts: int = 3,
    ridge: float = 0.3,
    candidates: int = 128,
    gradient: bool = True,
    seed: int = 0,
) -> Policy:
    """The mixture of experts that explains the recorded flips, by EM.

    Args:
        experts: Their number, or several to choose among by likelihood on a fifth of the graphs.
        restarts: Random starts for each number of experts.
        ridge: λ, the penalty on the squared weights.
        candidates: A state with more flips than this gets a sampled normaliser during EM.
        gradient: Let experts see the margin's gradient. Without it the policy also attacks a black box.
    """
    if not isinstance(recording, Recording):
        raise TypeError(f"expected the Recording that record() returns, not {type(recording).__name__}")
    if not recording:
        raise ValueError("the recording holds no flips: the model gets no graph right, or the attacks changed none")
    counts = list(experts) if isinstance(experts, Iterable) else [experts]
    for count in counts or [0]:
        require_count("experts", count, 1, MAX_EXPERTS)
    require_count("restarts", restarts, 1)
    require_count("candidates", candidates, 2)
    if not (isinstance(ridge, float | Real) and 0 < ridge < math.inf):
        raise ValueError(f"ridge must be positive and finite, not {ridge!r}")
    counts = sorted(set(map(int, counts)))
    fitter = _Fitter(restarts, float(ridge), candidates, torch.Generator().manual_seed(seed))
    sides = recording.split(seed) if len(counts) > 1 else (recording, Recording())
    training, held_out = (_Scan(side, gradient) for side in sides)
    table = fitter.sample([training], None)
    single = fitter.climb(Mixture.uniform(table), table)[0]
    table = fitter.sample([training], single)
    counts = counts if held_out.recording else counts[:1]
    fitted = {count: fitter.refined(fitter.best_start(single, table, count), training) for count in counts}
    scores = {count: held_out.log_joint(fitted[count]).logsumexp(1) for count in counts if held_out.recording}
    mixture = fitted[_fewest_as_good(scores) if scores else counts[0]]
    table = fitter.sample([training, held_out], mixture)
    mixture = fitter.climb(mixture, table)[0]
    shares = mixture.log_joint(table).softmax(1).mean(0).clamp(max=1)
    return Policy.of(mixture, shares, {count: float(score.mean()) for count, score in scores.items()})
