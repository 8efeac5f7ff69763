"""Attacks and verifies graphs, spending each dearer step only on those still undecided."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.attacks.base import Attack, Task
from pyg_bound.attacks.ensemble import NOT_ATTACKED, Ensemble
from pyg_bound.attacks.features import PGD
from pyg_bound.attacks.schedule import Schedule, automatic
from pyg_bound.attacks.seeding import content_seeds
from pyg_bound.effort import Effort
from pyg_bound.errors import Fault, UnsupportedModelError
from pyg_bound.intake import with_targets
from pyg_bound.lowering import Subject
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.parts import parts
from pyg_bound.program.program import margins
from pyg_bound.threat import Threat
from pyg_bound.verification.proved import clear_of_rounding
from pyg_bound.verification.verifier import Verifier


@dataclass(frozen=True)
class Settings:
    """``attacks`` is None for the automatic schedule."""

    threat: Threat
    attacks: Sequence[Attack] | None
    effort: Effort
    gamma: float | None
    seed: int


@dataclass
class Assessment:
    """One entry per graph. ``worst.y`` is the class that was defended."""

    worst: Graphs
    clean: Tensor
    attacked: Tensor
    certified: Tensor
    finder: list[str]
    failures: Counter[tuple[str, str]]


def assess(subject: Subject, graphs: Graphs, budgets: Tensor, settings: Settings, dtype: torch.dtype) -> Assessment:
    """``dtype`` is that of the user's features, in which attacked features must be representable."""
    blank = graphs.y.double()
    total = Assessment(graphs, blank, blank.clone(), blank.clone(), [NOT_ATTACKED] * len(graphs), Counter())
    targets, changed = graphs.y.clone(), []
    for index, budget in parts(graphs, budgets, settings.threat, subject.program):
        part = graphs.select(index)
        logits = subject.checked_logits(part, settings.threat)
        part = with_targets(part, logits, index)
        found = _assess_part(subject, part, logits, budget, settings, dtype)
        total.clean[index], total.attacked[index], total.certified[index] = found.clean, found.attacked, found.certified
        targets[index] = part.y
        total.failures += found.failures
        for position, name in zip(index.tolist(), found.finder, strict=True):
            total.finder[position] = name
        if found.worst is not part:
            changed.append((index, found.worst.without_cache()))
    total.worst = graphs.replaced_all(changed).with_y(targets)
    return total


def _assess_part(
    subject: Subject, graphs: Graphs, logits: Tensor, budget: int, settings: Settings, dtype: torch.dtype
) -> Assessment:
    threat, clean = settings.threat, margins(logits, graphs.y)
    seeds = graphs.y if settings.attacks == [] else content_seeds(graphs, settings.seed)
    ensemble = Ensemble(Task(subject, graphs, graphs, threat.eps, budget, seeds), clean, dtype)
    if settings.attacks is None:
        schedule = automatic(ensemble.task, threat.flips == "any")
    else:
        schedule = Schedule(opening=tuple(settings.attacks))
    verifier = Verifier(subject, graphs, logits, threat.eps, budget, settings.effort)

    def run(attacks: Sequence[Attack], mask: Tensor) -> None:
        for attack in attacks:
            ensemble.run(attack, mask)

    run(schedule.opening, clean > 0)
    run(schedule.unproved, verifier.bounds <= 0)
    # A graph that misses the user's γ may still be provable at 0, which is what the verified error counts.
    for threshold in (0.0,) if settings.gamma is None else (settings.gamma, 0.0):
        suspects = verifier.raise_bounds(threshold, hopeful=ensemble.margin > threshold)
        index = ((ensemble.margin > 0) & (verifier.bounds <= 0)).nonzero()[:, 0]
        if schedule.use_suspects and suspects is not graphs and len(index):
            task = ensemble.task.select(index)
            found = suspects.select(index).with_x(task.worst.x)
            found = PGD().perturb(task.starting_from(found)) if threat.eps else found
            ensemble.offer("search", index, found, task.clean)
    run(schedule.undecided, verifier.bounds <= 0)
    certified = reconcile(verifier.bounds, ensemble.margin, logits)
    return Assessment(ensemble.task.worst, clean, ensemble.margin, certified, ensemble.finder, ensemble.failures)


def reconcile(certified: Tensor, attacked: Tensor, logits: Tensor) -> Tensor:
    """Keeps float64 rounding out of the verdict, and stops if an attack contradicts a proof."""
    scale = logits.abs().amax(1)
    if bool((certified > attacked + 1e-6 * (1 + scale + attacked.abs())).any()):
        cause = "reaches a lower margin under attack than its program allows, so it was misread"
        raise UnsupportedModelError([Fault("model", cause, "pass blackbox=True, and report this as a bug")])
    return clear_of_rounding(certified.minimum(attacked), logits)
