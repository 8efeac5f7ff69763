"""``BoundHook`` as a torchmetrics ``Metric``, whose sample may be spread over processes."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from scipy.special import bdtr
from torch import Tensor
from torch_geometric.data import Data

from pyg_bound.errors import unknown_name
from pyg_bound.modes import own_modes
from pyg_bound.program import Program
from pyg_bound.report import Report
from pyg_bound.tally import Tally, build_report

try:
    from torchmetrics import Metric
except ImportError as error:
    raise ImportError("as_metric() needs torchmetrics, which is pyg_bound's `metrics` extra") from error

if TYPE_CHECKING:
    from pyg_bound.hook import BoundHook

VALUES = ("bound", "verified_error", "attacked_error", "clean_error", "majority_error", "num_graphs")


@dataclass(frozen=True)
class _Share:
    """One rank's results, and what identifies the model and the claim."""

    tally: Tally
    identity: tuple[str, Any]


class BoundMetric(Metric):
    """Made by ``BoundHook.as_metric``. ``report`` is that of the latest ``compute()``, and outlives resets."""

    is_differentiable = False
    higher_is_better = False

    def __init__(self, hook: "BoundHook", value: str | None, num_graphs: int | None, process_group: Any) -> None:
        if value is not None and value not in VALUES:
            raise unknown_name("value", value, VALUES)
        if num_graphs is not None and not (isinstance(num_graphs, int | Integral) and num_graphs >= 1):
            raise ValueError(f"num_graphs must be a whole number from 1 up, not {num_graphs!r}")
        # The state is not tensors to reduce, so compute() gathers it. A cache would let one rank skip that.
        super().__init__(sync_on_compute=False, compute_with_cache=False, process_group=process_group)
        self.hook, self.value, self.num_graphs = hook, value, num_graphs
        self.report: Report | None = None

    # As an attribute of a metric that the model contains, a count would look like a change to the model.
    _update_count = property(lambda self: self.hook.num_updates, lambda self, _: None)  # type: ignore[assignment]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_forward_cache": None}

    def update(self, data: Data) -> None:
        self.hook.update(data)

    def forward(self, data: Data) -> Tensor | dict[str, Tensor]:
        """Updates, and returns the values of this batch alone."""
        self.update(data)
        with own_modes():
            tallies, program = self.hook.sample()
            values = self._scalars(build_report(tallies[-1], self.hook.model, program, self.hook.claim))
        self._forward_cache = values  # type: ignore[assignment]
        return values

    def reset(self) -> None:
        super().reset()
        self.hook.reset()

    def compute(self) -> Tensor | dict[str, Tensor]:
        """Every rank must call it, and each gets the same result."""
        self.report = None
        with own_modes():
            own, program = self._share()
            gathered = self._gather(own)
            if failure := next((each for each in gathered if isinstance(each, Exception)), None):
                raise failure
            shares = [each for each in gathered if each is not None]
            if not shares:
                raise RuntimeError("compute() was called before update(): there are no graphs to report on")
            tally, notes = _merge(shares, self.num_graphs)
            report = None if own is None else build_report(tally, self.hook.model, program, self.hook.claim)
            if len(shares) < len(gathered):
                # A rank that saw no graph has not read the model.
                report = next(each for each in self._gather(report) if each is not None)
        assert report is not None
        self.report = replace(report, notes=(*report.notes, *notes))
        return self._scalars(report)

    def _share(self) -> tuple[_Share | Exception | None, Program | None]:
        if not self.hook.num_updates:
            return None, None
        try:
            tallies, program = self.hook.sample()
        except (RuntimeError, ValueError) as error:
            # Raising here would leave the other ranks waiting.
            return error, None
        model = self.hook.follower.fingerprint() if program is None else _digest(program)
        return _Share(Tally.merged(tallies), (model, self.hook.claim)), program

    def _gather(self, item: Any) -> list[Any]:
        if not (dist.is_available() and dist.is_initialized()):
            return [item]
        items = [None] * dist.get_world_size(self.process_group)
        dist.all_gather_object(items, item, self.process_group)
        return items

    def _scalars(self, report: Report) -> Tensor | dict[str, Tensor]:
        values = {name: torch.tensor(getattr(report, name), dtype=torch.float64, device=self.device) for name in VALUES}
        return values if self.value is None else values[self.value]


def _digest(program: Program) -> str:
    digest = hashlib.sha256(repr(program.ops).encode())
    for value in program.weights.values():
        digest.update(value.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def _merge(shares: list[_Share], num_graphs: int | None) -> tuple[Tally, list[str]]:
    if any(share.identity != shares[0].identity for share in shares):
        raise RuntimeError("the ranks hold different weights, buffers or hook settings, so no one model was assessed")
    tally = Tally.merged([share.tally for share in shares])
    kept = distinct_draws([share.tally.keys for share in shares], num_graphs)
    notes = []
    if (dropped := len(tally.label) - len(kept)) and num_graphs is None:
        notes.append(f"{dropped} graph(s) repeated across ranks were counted once; num_graphs= states the true size.")
    return tally.select(kept), notes


def distinct_draws(ranks: list[list[int]], num_graphs: int | None) -> list[int]:
    """Which of the ranks' graphs, laid end to end, make up the sample, in the order that they were dealt.

    ``DistributedSampler`` deals graphs to the ranks in turn and fills the last round from the start of its order,
    shuffled or not. So padding is told by its place, and equal graphs elsewhere are separate draws.
    """
    flat = [(turn, key) for keys in ranks for turn, key in enumerate(keys)]
    order = sorted(range(len(flat)), key=lambda position: flat[position][0])
    dealt, total = [flat[position][1] for position in order], len(order)
    padding = len(ranks) - 1 if len(set(map(len, ranks))) == 1 else 0
    unshared = num_graphs is None or len(ranks[0]) == num_graphs or total < num_graphs
    if unshared and all(sorted(keys) == sorted(ranks[0]) for keys in ranks):
        # Every rank ran the same loader.
        return list(range(len(ranks[0])))
    if num_graphs is not None and total > num_graphs + padding:
        raise RuntimeError(f"{total} graphs were seen, too many for num_graphs={num_graphs}; was reset() left out?")
    size = num_graphs or next(n for n in range(total - padding, total + 1) if dealt[n:] == dealt[: total - n])
    within, pairs = sum(map(_equal_pairs, ranks)), _equal_pairs(dealt[:size])
    # True duplicates meet on one rank about as often as chance has it.
    if within < pairs and bdtr(within, pairs, 1 / len(ranks)) < 1e-6:
        raise RuntimeError(
            "the ranks saw many of the same graphs; give every DistributedSampler the same seed, "
            "or shuffle the dataset if it repeats them itself"
        )
    return order[:size]


def _equal_pairs(keys: list[int]) -> int:
    return sum(count * (count - 1) // 2 for count in Counter(keys).values())
