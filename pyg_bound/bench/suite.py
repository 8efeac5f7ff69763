"""The TOML file that describes a benchmark. Names of defenses, models, attacks and datasets are checked in ``plan``."""

import os
import tomllib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, ValidationError, model_validator

from pyg_bound.bench.records import Delta, EffortRecord, Name, Positive, Record, Seed, ThreatRecord
from pyg_bound.effort import Effort
from pyg_bound.errors import unknown_name

BUILT_IN = {path.stem: path for path in Path(__file__).with_name("suites").glob("*.toml")}
MAX_BYTES = 1_000_000
MAX_CELLS = 100_000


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
    return value


def _require_distinct(kind: str, values: Iterable[Hashable]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"the {kind} {str(value)!r} appears {count} times")


class _Options(Record):
    """What a suite, a board and an entry may each set. The innermost wins, and ``settings`` merge."""

    attacks: Annotated[Literal["auto"] | list[Name] | None, BeforeValidator(_attacks)] = None
    effort: Annotated[str | EffortRecord | None, BeforeValidator(_effort)] = None
    matrix: list[Name] | None = None
    settings: dict[str, JsonValue] = Field(default_factory=dict)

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


Entries = list[Annotated[Entry, BeforeValidator(lambda value: {"defense": value} if isinstance(value, str) else value)]]


class Board(_Options, ThreatRecord):
    defenses: Entries = Field(default_factory=list)


class Suite(_Options):
    """``defenses`` are on every board, before the board's own."""

    datasets: Annotated[list[Name], Field(min_length=1)]
    boards: Annotated[list[Board], Field(min_length=1)]
    defenses: Entries = Field(default_factory=list)
    seeds: Annotated[list[Seed], Field(min_length=1)] = Field(default_factory=lambda: [0])
    split_seed: Seed = 0
    part: Literal["test", "validation"] = "test"
    delta: Delta = 0.05
    matrix_graphs: Positive = 50

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _require_distinct("dataset", self.datasets)
        _require_distinct("seed", self.seeds)
        _require_distinct("board", (board.resolve() for board in self.boards))
        cells = 0
        for board in self.boards:
            if not (entries := self.defenses + board.defenses):
                raise ValueError(f"the board for {board.resolve()} has no defenses")
            _require_distinct(f"board for {board.resolve()} needs distinct labels:", (e.display_name for e in entries))
            cells += len(entries) * len(self.datasets) * len(self.seeds)
        if cells > MAX_CELLS:
            raise ValueError(f"it has {cells:,} cells, and the limit is {MAX_CELLS:,}")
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
        for fault in error.errors():
            place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"]).lstrip(".")
            lines.append(f"  - {place}{': ' * bool(place)}{fault['msg'].removeprefix('Value error, ')}")
        raise ValueError("\n".join(lines)) from None


def _read_toml(source: str | os.PathLike[str]) -> dict[str, Any]:
    path = BUILT_IN[source] if isinstance(source, str) and source in BUILT_IN else Path(source)
    if not path.is_file():
        raise ValueError(f"{unknown_name('suite', str(source), BUILT_IN)} Nor is it a file.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is too large for a suite: the limit is {MAX_BYTES:,} bytes.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8, which TOML requires; save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from error
