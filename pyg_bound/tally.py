"""The metric's state: what has been learnt about each graph, and the report that follows from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn

from pyg_bound.bounds import Extent, Limits, holdout_bound, margin_error, training_bounds
from pyg_bound.bounds.self_certified import Draw, self_certified_bound
from pyg_bound.digests import MODULUS, weights_digest
from pyg_bound.program.program import Program
from pyg_bound.report import Report
from pyg_bound.threat import Threat


@dataclass(frozen=True)
class Tally:
    """The results of one batch, on the CPU.

    Attributes:
        margins: ``[graphs, 3]``: clean, attacked and certified.
        keys: A hash of each graph, or none if nothing needs them.
    """

    label: Tensor
    margins: Tensor
    finder: list[str]
    failures: Counter[tuple[str, str]]
    extent: Extent
    keys: list[int]

    @staticmethod
    def merged(tallies: Sequence["Tally"]) -> "Tally":
        return Tally(
            torch.cat([tally.label for tally in tallies]),
            torch.cat([tally.margins for tally in tallies]),
            [name for tally in tallies for name in tally.finder],
            sum((tally.failures for tally in tallies), Counter()),
            reduce(or_, (tally.extent for tally in tallies)),
            [key for tally in tallies for key in tally.keys],
        )

    def select(self, positions: list[int]) -> "Tally":
        finder, keys = ([values[position] for position in positions] for values in (self.finder, self.keys))
        chosen: dict[str, Any] = {"finder": finder, "keys": keys}
        return replace(self, label=self.label[positions], margins=self.margins[positions], **chosen)


@dataclass(frozen=True)
class Claim:
    """What the user states about the sample, and the confidence asked for."""

    threat: Threat
    held_out: bool
    delta: float
    candidates: int
    gamma: float | None
    limits: Limits


def self_certificate(model: nn.Module) -> Draw | None:
    draw = getattr(model, "self_certificate", None)
    return draw if isinstance(draw, Draw) else None


def build_report(tally: Tally, model: nn.Module, program: Program | None, claim: Claim) -> Report:
    draw = self_certificate(model)
    draw = draw if draw is not None and draw.weights == weights_digest(model) else None
    clean, attacked, certified = tally.margins.T
    delta = claim.delta / claim.candidates
    bounds, absent = training_bounds(program, certified, tally.extent, claim.limits, claim.threat, delta, claim.gamma)
    if draw is not None and (draw.sample, draw.threat) == (sum(tally.keys) % MODULUS, claim.threat):
        if claim.held_out:
            raise ValueError("held_out=True, but these are the very graphs that the model was trained on")
        bound = self_certified_bound(margin_error(certified), len(certified), draw.log_ratio, draw.choices, delta)
        bounds = {"self-certified": bound, **bounds}
    elif draw is not None:
        absent["self-certified"] = f"it holds only on exactly the training graphs, under {draw.threat}"
    if claim.held_out:
        bounds = {"holdout": holdout_bound(certified, delta), **bounds}
    else:
        absent = {"holdout": "the graphs are not declared held out (held_out=True)", **absent}
    # The certificate is fixed beforehand: taking the least of several would need δ shared out.
    certificate = next((name for name in ("holdout", "self-certified", "spectral") if name in bounds), None)
    failures: dict[str, dict[str, int]] = {}
    for (attack, reason), count in sorted(tally.failures.items()):
        failures.setdefault(attack, {})[reason] = count
    notes = []
    if program is None and claim.threat.eps and bool(certified.isneginf().all()):
        notes.append("Forward passes of a black box prove nothing for eps > 0, so every graph counts as unproved.")
    for dtype in {weight.dtype for weight in model.parameters()} & {torch.float16, torch.bfloat16}:
        notes.append(
            f"Margins are those of these weights in exact arithmetic. Running in {dtype} rounds them coarsely."
        )
    return Report(
        claim.threat,
        claim.delta,
        claim.candidates,
        tally.label,
        clean,
        attacked,
        certified,
        tally.finder,
        bounds,
        absent,
        certificate,
        failures,
        tuple(notes),
    )
