"""Attacks, verifies and retrains an entry's models again, and compares what it finds with the claims."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pyg_bound.bench.cells import evaluate_cell, train_cell, versions
from pyg_bound.bench.data import fingerprint
from pyg_bound.bench.leaderboard.consistency import close
from pyg_bound.bench.leaderboard.entry import Entry, SeedResult
from pyg_bound.bench.leaderboard.folder import Folder
from pyg_bound.bench.plugins import resolve_dataset, saved_policies
from pyg_bound.bench.records import Cell, Measurements
from pyg_bound.datasets import Dataset
from pyg_bound.effort import Effort

#: Two honest lists of attacks each miss a few graphs that the other breaks.
BASIC_ALLOWANCE = 0.02
#: The terms that a bound grows with. Its value alone would let them be traded against each other.
_COSTS = ("verified_error", "margin_error", "nats", "tail", "log_ratio", "choices", "kl", "cover")
#: The most that a stranger's entry may ask for. A model is built before its weights can show that it is too large.
_LIMITS = {"width": 1024, "head_width": 4096, "depth": 16, "subgraphs": 128, "draws": 1024, "epochs": 1000}
_LIMITS |= {"flips": 32, "attacks": 32, **asdict(Effort.resolve("thorough"))}


@dataclass
class Rerunner:
    folder: Folder
    data_root: Path | None = None
    allow_code: bool = False
    _datasets: dict[str, tuple[Dataset, str]] = field(default_factory=dict)

    def faults(self, entry: Entry, reference: Cell, retrain: bool) -> list[str]:
        """``reference`` holds the board's attacks and effort."""
        if not self.allow_code and (excess := [*_excesses(entry.cell, "its"), *_excesses(reference, "its board's")]):
            return [f"{excess[0]}. If you trust it, pass --allow-code."]
        # The marks of the whole board rest on this baseline, and training it costs nothing.
        retrain = retrain or entry.cell.defense == "majority"
        try:
            dataset, found = self._dataset(entry.cell.dataset)
            if found != entry.cell.fingerprint:
                return [f"its data fingerprint is {entry.cell.fingerprint}, but that of the data here is {found}"]
            for result in entry.results:
                cell = entry.cell_of(result)
                faults = list(self._retraining_faults(cell, result, dataset)) if retrain else []
                if faults := faults or list(self._evaluation_faults(cell, result, dataset, reference)):
                    return [f"seed {result.seed}: {fault}" for fault in faults]
        except Exception as error:  # A stranger's settings can break anything, and the other entries go on.
            hint = " If you trust it, pass --allow-code." if "is not registered" in str(error) else ""
            return [f"it cannot be run again: {type(error).__name__}: {error}{hint}"]
        return []

    def _dataset(self, name: str) -> tuple[Dataset, str]:
        if name not in self._datasets:
            dataset = resolve_dataset(name, self.data_root, registered_only=not self.allow_code)
            self._datasets[name] = dataset, fingerprint(dataset)
        return self._datasets[name]

    def _retraining_faults(self, cell: Cell, result: SeedResult, dataset: Dataset) -> Iterator[str]:
        trained = train_cell(cell, dataset, registered_only=not self.allow_code)
        if trained != self.folder.weights(result.weights):
            yield (
                "training from its seed gives other weights than the stored ones "
                f"(made with {result.versions}, retrained with {versions()})"
            )

    def _evaluation_faults(self, cell: Cell, result: SeedResult, dataset: Dataset, reference: Cell) -> Iterator[str]:
        weights = self.folder.weights(result.weights)
        # A policy that the board names is the board's, whatever the entry holds under that name.
        cell = cell.model_copy(update={"settings": cell.settings | saved_policies(reference.settings)})

        def evaluate(changes: dict[str, Any], matrix: bool = False) -> Measurements:
            changed = cell.model_copy(update=changes)
            return evaluate_cell(changed, dataset, weights, matrix, registered_only=not self.allow_code)

        yield from better_claims(result, evaluate({}, bool(result.attack_matrix)))
        # No attack can break a graph that is proved.
        if result.attacked_error == result.verified_error:
            return
        for whose, changes, allowance in _other_attacks(cell, reference):
            found = evaluate(changes).attacked_error
            if found is not None and found > result.attacked_error + allowance + 1e-9:
                yield f"attacked_error is {result.attacked_error:.4f}, but {whose} attacks {changes} reach {found:.4f}"


def _excesses(cell: Cell, whose: str) -> Iterator[str]:
    effort = {} if isinstance(cell.effort, str) else cell.effort.model_dump()
    lists = [("attacks", cell.attacks), ("attacks", cell.matrix.attacks)]
    for name, value in [*cell.settings.items(), *effort.items(), ("flips", cell.threat.flips), *lists]:
        size = len(value) if isinstance(value, list) else value
        if name in _LIMITS and isinstance(size, int | float) and size > _LIMITS[name]:
            yield f"{whose} {name} must be at most {_LIMITS[name]:,} to be run again, not {size:,}"


def _other_attacks(cell: Cell, reference: Cell) -> Iterator[tuple[str, dict[str, Any], float]]:
    """An entry names its own attacks and a new board names the board's, so neither list is taken on trust."""
    # Effort bears on the attacked error only under "auto", which also tries the flips that the verifier suspects.
    automatic = reference.attacks == "auto"
    if cell.attacks != reference.attacks or (automatic and cell.effort != reference.effort):
        yield "the board's", {"attacks": reference.attacks, "effort": reference.effort if automatic else "fast"}, 0.0
    threat = cell.threat
    basic = ["pgd"] * bool(threat.eps) + ["rewire" if threat.flips == "any" else "greedy"] * bool(threat.flips)
    if cell.attacks != "auto" and not set(basic) <= set(cell.attacks):
        yield "the basic", {"attacks": basic, "effort": "fast"}, BASIC_ALLOWANCE


def better_claims(claimed: SeedResult, found: Measurements) -> Iterator[str]:
    """Each claim that is better than what was found. An inflated attacked error is one: it flatters tightness."""

    def compare(name: str, claim: Any, truth: Any, exact: bool = False) -> Iterator[str]:
        # None stands for a number too large to hold.
        worse = claim is None or (isinstance(claim, int | float) and truth is not None and claim > truth)
        if not close(claim, truth) and (exact or not worse):
            yield f"{name} is {claim}, but the rerun finds {truth}"

    for name in ("num_graphs", "majority_error", "clean_error", "attacked_error"):
        yield from compare(name, getattr(claimed, name), getattr(found, name), exact=True)
    yield from compare("verified_error", claimed.verified_error, found.verified_error)
    for name, bound in claimed.bounds.items():
        if (again := found.bounds.get(name)) is None:
            yield f"it claims a {name} bound, and the rerun finds none"
            continue
        for key in ("value", "raw", "log10_raw"):
            yield from compare(f"the {name} bound's {key}", getattr(bound, key), getattr(again, key))
        for key in (*_COSTS, "num_graphs"):
            terms = bound.terms.get(key), again.terms.get(key)
            yield from compare(f"the {name} bound's term {key}", *terms, exact=key == "num_graphs")
    # An attack that could not run flatters the model, so its failures may not be hidden.
    for name, reasons in found.failures.items():
        counts = sum(claimed.failures.get(name, {}).values()), sum(reasons.values())
        yield from compare(f"the number of failures of {name}", *counts)
    for name, alone in claimed.attack_matrix.items():
        counts = sum(alone.failures.values()), sum(found.attack_matrix[name].failures.values())
        yield from compare(f"the number of failures of {name} alone", *counts)
        for key in ("clean_error", "attacked_error"):
            errors = getattr(alone, key), getattr(found.attack_matrix[name], key)
            yield from compare(f"the {key} of {name} alone", *errors, exact=True)
