"""Expands a suite into jobs, and finds every fault that can be found before training."""

import hashlib
import inspect
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python
from torch import nn

from pyg_bound.attacks import Attack
from pyg_bound.attacks.learned import Learned, Policy
from pyg_bound.attacks.learned.understudy import names_learned, names_policy_file, teachers_of
from pyg_bound.bench.cells import build_model, split, versions
from pyg_bound.bench.data import Packed
from pyg_bound.bench.plugins import find, resolve_dataset, resolve_defense, saved_policies
from pyg_bound.bench.records import Cell, Matrix, ThreatRecord
from pyg_bound.bench.suite import Board, Entry, Suite
from pyg_bound.datasets import Dataset
from pyg_bound.defenses import Defense
from pyg_bound.hook import BoundHook
from pyg_bound.models import MODELS

_TRAINING_FIELDS = {"fingerprint", "split_seed", "part", "defense", "settings", "model", "seed"}


@dataclass(frozen=True)
class Job:
    """A cell with its cache keys. The costs are rough, and only decide what starts first."""

    cell: Cell
    matrix: bool
    key: str
    training_key: str
    training_cost: float
    evaluation_cost: float


@dataclass(frozen=True)
class _Line:
    """An entry on a board, with everything but its dataset and seed."""

    place: str
    defense: Defense
    cell_fields: dict[str, Any]
    sources: list[str]


def _hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _source_digest(plugin: Any) -> str:
    """Editing the file that defines a defense or model must not leave old results in use."""
    module = inspect.getmodule(getattr(plugin, "func", plugin))
    path = Path(getattr(module, "__file__", None) or "")
    if module is None or not path.is_file():
        return ""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _all_settings(defense: Defense, given: dict[str, Any]) -> dict[str, Any]:
    """A default that JSON cannot hold is left to the defense."""
    defaults = {}
    for field in fields(defense):
        if field.init:
            with suppress(PydanticSerializationError):
                value = to_jsonable_python(getattr(defense, field.name))
                with suppress(ValueError):
                    json.dumps(value, allow_nan=False)
                    defaults[field.name] = value
    return {**given, **defaults}


def _trained_against(settings: dict[str, Any]) -> list[Any]:
    return attacks if isinstance(attacks := settings.get("attacks"), list) else []


def _stand_in(name: str) -> str | Attack:
    """What the hook can check in place of a policy that is yet to be fitted or read."""
    if names_learned(name) and not names_policy_file(name):
        teachers_of(name)
    return Learned(Policy(), name=name) if names_learned(name) else name


def _line(suite: Suite, board: Board, entry: Entry, place: str) -> _Line:
    def option(name: str, default: Any) -> Any:
        return next((value for level in (entry, board, suite) if (value := getattr(level, name)) is not None), default)

    given = {**suite.settings, **board.settings, **entry.settings}
    defense = resolve_defense(entry.defense, given)
    plugins = [type(defense), *([find("model", entry.model, MODELS)] if entry.model else [])]
    settings, names = _all_settings(defense, given), list(_trained_against(given))
    for attacks in (option("attacks", "auto"), option("matrix", [])):
        if attacks != "auto":
            BoundHook(nn.Identity(), board.resolve(), attacks=map(_stand_in, attacks))
            names += attacks
    # The only place where a policy's file is opened. From here on it is part of the cell, and so of its key.
    files = dict.fromkeys(filter(names_policy_file, names))
    if policies := {name: Policy.load(name.partition(":")[2]).model_dump(mode="json") for name in files}:
        defense = resolve_defense(entry.defense, given | policies)
    cell_fields = {
        "split_seed": suite.split_seed,
        "part": suite.part,
        "threat": ThreatRecord(eps=board.eps, flips=board.flips),
        "label": entry.display_name,
        "defense": entry.defense,
        "settings": settings | policies,
        "model": entry.model,
        "attacks": option("attacks", "auto"),
        "effort": option("effort", "default"),
        "delta": suite.delta,
        "matrix": Matrix(attacks=option("matrix", []), graphs=suite.matrix_graphs),
    }
    return _Line(place, defense, cell_fields, [_source_digest(plugin) for plugin in plugins])


def _rehearse(line: _Line, cell: Cell, training: Dataset) -> None:
    """Builds the model and its loss, which is where most settings are checked."""
    model = build_model(cell, replace(training, graphs=training.graphs[:4]), train=False)
    line.defense.loss(model, line.defense.training_threat(cell.threat.resolve()), len(training))


def _job(line: _Line, cell: Cell, first: bool, size: int, environment: dict[str, str]) -> Job:
    threat = cell.threat.resolve()
    trained_for = line.defense.training_threat(threat)
    unused = {name for name in saved_policies(cell.settings) if name not in _trained_against(cell.settings)}
    recipe = cell.model_dump(include=_TRAINING_FIELDS, exclude={"settings": unused})
    training_key = _hash(recipe, asdict(trained_for), line.sources, environment)
    matrix = first and bool(cell.matrix.attacks)
    key = _hash(cell.model_dump(), matrix, training_key)
    training = size * line.defense.epochs * (4 if trained_for.eps or trained_for.flips else 1)
    evaluation = size * 4 * (2 if threat.eps else 1) * (5 if threat.flips else 1)
    evaluation += matrix * len(cell.matrix.attacks) * cell.matrix.graphs * (500 if threat.flips else 10)
    return Job(cell, matrix, key, training_key, training, evaluation)


def plan(suite: Suite, data_root: str | os.PathLike[str] | None) -> tuple[list[Job], dict[str, Packed]]:
    """The jobs in the suite's order, and the datasets by fingerprint."""
    faults: dict[str, str] = {}

    @contextmanager
    def checking(place: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A user's factory can raise anything.
            faults.setdefault(str(error) if isinstance(error, ValueError) else repr(error), place)

    lines, jobs, data, environment = [], [], {}, versions()
    for board in suite.boards:
        for entry in suite.defenses + board.defenses:
            with checking(place := f"{entry.display_name} under {board.resolve()}"):
                lines.append(_line(suite, board, entry, place))
    for name in suite.datasets:
        with checking("datasets"):
            dataset = resolve_dataset(name, data_root)
            packed = Packed.of(dataset)
            data[packed.fingerprint] = packed
            for line, seed in product(lines, suite.seeds):
                cell = Cell(dataset=name, fingerprint=packed.fingerprint, seed=seed, **line.cell_fields)
                if first := seed == suite.seeds[0]:
                    training = split(cell, dataset)[0]
                    with checking(line.place):
                        _rehearse(line, cell, training)
                jobs.append(_job(line, cell, first, len(dataset), environment))
    if faults:
        raise ValueError("\n".join(["The suite cannot run:", *(f"  - {at}: {fault}" for fault, at in faults.items())]))
    return jobs, data
