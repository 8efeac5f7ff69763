"""The TOML file that describes a benchmark. Names of defenses, models, attacks and datasets are checked in ``plan``."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, ValidationError, model_validator

from pyg_bound.bench.records import Delta, EffortRecord, Name, Positive, Record, Seed, ThreatRecord
from pyg_bound.bench.toml import read_toml
from pyg_bound.effort import Effort
from pyg_bound.errors import unknown_name

BUILT_IN = {path.stem: path for path in Path(__file__).with_name("suites").glob("*.toml")}
MAX_CELLS = 100_000
#: Attacks and settings are copied into every cell.
MAX_ATTACKS = 100
MAX_SETTINGS_CHARACTERS = 10_000
_SHOWN_FAULTS = 20
#: A long list stops at its first fault, since describing them all takes far longer than reading it.
_FIRST_FAULT = Field(fail_fast=True)


def _known_keys(table: Any, kind: type[Record]) -> Any:
    for key in table if isinstance(table, Mapping) else ():
        if key not in kind.model_fields:
            raise unknown_name("key", key, kind.model_fields)
    return table


def _effort(value: Any) -> Any:
    if isinstance(value, str):
        Effort.resolve(value)
    elif isinstance(value, Mapping):
        return EffortRecord.model_validate(_known_keys(value, EffortRecord))
    elif not isinstance(value, EffortRecord | None):
        raise ValueError("must be fast, default, thorough or a table of cone_rows, slope_steps and candidates")
    return value


def _attacks(value: Any) -> Any:
    if value not in ("auto", None) and not isinstance(value, list | tuple):
        raise ValueError('must be "auto" or a list of names, such as ["pgd"]')
    if isinstance(value, list | tuple) and len(value) > MAX_ATTACKS:
        raise ValueError(f"it lists {len(value):,} attacks, and the limit is {MAX_ATTACKS}")
    return value


def _settings(value: Any) -> Any:
    if len(str(value)) > MAX_SETTINGS_CHARACTERS:
        raise ValueError(f"the limit is {MAX_SETTINGS_CHARACTERS:,} characters")
    return value


def _require_distinct(kind: str, values: Iterable[Hashable]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"the {kind} {str(value)!r} appears {count} times")


class _Options(Record):
    """What a suite, a board and an entry may each set. The innermost wins, and ``settings`` merge."""

    attacks: Annotated[Literal["auto"] | list[Name] | None, BeforeValidator(_attacks)] = None
    effort: Annotated[str | EffortRecord | None, BeforeValidator(_effort)] = None
    matrix: Annotated[list[Name], Field(max_length=MAX_ATTACKS)] | None = None
    settings: Annotated[dict[str, JsonValue], BeforeValidator(_settings)] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _spelling(cls, table: Any) -> Any:
        return _known_keys(table, cls)


class Entry(_Options):
    defense: Name = "none"
    model: Name | None = None
    label: Name | None = None

    @property
    def display_name(self) -> str:
        if self.model is None:
            return self.label or self.defense
        return self.label or (self.model if self.defense == "none" else f"{self.defense} ({self.model})")


_Named = Annotated[Entry, BeforeValidator(lambda value: {"defense": value} if isinstance(value, str) else value)]
Entries = Annotated[list[_Named], _FIRST_FAULT]


class Board(_Options, ThreatRecord):
    defenses: Entries = Field(default_factory=list)


class Suite(_Options):
    """``defenses`` are on every board, before the board's own."""

    datasets: Annotated[list[Name], Field(min_length=1), _FIRST_FAULT]
    boards: Annotated[list[Board], Field(min_length=1), _FIRST_FAULT]
    defenses: Entries = Field(default_factory=list)
    seeds: Annotated[list[Seed], Field(min_length=1), _FIRST_FAULT] = Field(default_factory=lambda: [0])
    split_seed: Seed = 0
    part: Literal["test", "validation"] = "test"
    delta: Delta = 0.05
    matrix_graphs: Positive = 50

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        lines = sum(len(self.defenses) + len(board.defenses) for board in self.boards)
        if (cells := lines * len(self.datasets) * len(self.seeds)) > MAX_CELLS:
            raise ValueError(f"it has {cells:,} cells, and the limit is {MAX_CELLS:,}")
        _require_distinct("dataset", self.datasets)
        _require_distinct("seed", self.seeds)
        _require_distinct("board", (board.resolve() for board in self.boards))
        for board in self.boards:
            if not (entries := self.defenses + board.defenses):
                raise ValueError(f"the board for {board.resolve()} has no defenses")
            _require_distinct(f"board for {board.resolve()} needs distinct labels:", (e.display_name for e in entries))
        return self


SuiteSource = str | os.PathLike[str] | Mapping[str, Any] | Suite


def read_suite(source: SuiteSource) -> Suite:
    """A built-in suite's name, a TOML file, or the same content as a dict."""
    if isinstance(source, Suite):
        return source
    try:
        return Suite.model_validate(source if isinstance(source, Mapping) else _read_toml(source))
    except ValidationError as error:
        lines = ["The suite is not valid:" if isinstance(source, Mapping) else f"The suite {source} is not valid:"]
        raise ValueError("\n".join([*lines, *map(_described, error.errors()[:_SHOWN_FAULTS])])) from None


def _described(fault: Mapping[str, Any]) -> str:
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"]).lstrip(".")
    cause = fault["msg"].removeprefix("Value error, ")
    if cause.startswith("Input should") and isinstance(fault["input"], str):
        cause += f", not the text {fault['input']!r}"
    return f"  - {place[:100]}{': ' * bool(place)}{cause[:400]}"


def _read_toml(source: str | os.PathLike[str]) -> dict[str, Any]:
    path = BUILT_IN[source] if isinstance(source, str) and source in BUILT_IN else Path(source)
    if not path.is_file():
        raise ValueError(f"{unknown_name('suite', str(source), BUILT_IN)} Nor is it a file.")
    return read_toml(path)
