"""The metric's state: what has been learnt about each graph, and the report that follows from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from pyg_bound.bounds import Extent, Limits, holdout_bound, training_bounds
from pyg_bound.program.program import Program
from pyg_bound.report import Report
from pyg_bound.threat import Threat


@dataclass(frozen=True)
class Tally:
    """The results of one batch, on the CPU.

    Attributes:
        margins: ``[graphs, 3]``: clean, attacked and certified.
    """

    label: Tensor
    margins: Tensor
    finder: list[str]
    failures: Counter[tuple[str, str]]
    extent: Extent

    @staticmethod
    def merged(tallies: Sequence["Tally"]) -> "Tally":
        return Tally(
            torch.cat([tally.label for tally in tallies]),
            torch.cat([tally.margins for tally in tallies]),
            [name for tally in tallies for name in tally.finder],
            sum((tally.failures for tally in tallies), Counter()),
            reduce(or_, (tally.extent for tally in tallies)),
        )


@dataclass(frozen=True)
class Claim:
    """What the user states about the sample, and the confidence asked for."""

    threat: Threat
    held_out: bool
    delta: float
    candidates: int
    gamma: float | None
    limits: Limits


def build_report(tally: Tally, program: Program | None, claim: Claim) -> Report:
    clean, attacked, certified = tally.margins.T
    delta = claim.delta / claim.candidates
    bounds, absent = training_bounds(program, certified, tally.extent, claim.limits, claim.threat, delta, claim.gamma)
    if claim.held_out:
        bounds = {"holdout": holdout_bound(certified, delta), **bounds}
    else:
        absent = {"holdout": "the graphs are not declared held out (held_out=True)", **absent}
    # The certificate is fixed beforehand: taking the least of several would need δ shared out.
    certificate = "holdout" if claim.held_out else "spectral" if "spectral" in bounds else None
    failures: dict[str, dict[str, int]] = {}
    for (attack, reason), count in sorted(tally.failures.items()):
        failures.setdefault(attack, {})[reason] = count
    notes = []
    if program is None and claim.threat.eps:
        notes.append("Forward passes of a black box prove nothing for eps > 0, so every graph counts as unproved.")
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
