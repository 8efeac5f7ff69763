"""One defense's results on one board, and the JSON file that holds them."""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, ValidationError, model_validator

from pyg_bound.bench.records import Cell, Count, Measurements, Positive, Record, Seed, Sha256, Share
from pyg_bound.threat import Threat

MAX_ENTRY_BYTES = 200_000
Seconds = Annotated[float, Field(ge=0)]


class SeedResult(Measurements):
    """One trained model. `weights` is the SHA-256 of its file, weights/SHA256.safetensors."""

    num_graphs: Positive
    majority_error: Share
    clean_error: Share
    attacked_error: Share
    verified_error: Share
    not_verified: Count
    seed: Seed
    weights: Sha256
    versions: dict[str, str]
    train_seconds: Seconds
    evaluate_seconds: Seconds


class BoardKey(NamedTuple):
    dataset: str
    threat: Threat

    def __str__(self) -> str:
        return f"{self.dataset}, {self.threat}"

    @property
    def slug(self) -> str:
        return f"{_slug(self.dataset)}_eps{self.threat.eps!r}_flips{str(self.threat.flips).replace('%', 'pct')}"


class Entry(Record):
    """One defense on one dataset under one threat. `cell` is that of the first result; the rest differ in seed."""

    format_version: Literal[1]
    cell: Cell
    results: Annotated[list[SeedResult], Field(min_length=1, max_length=20)]

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.cell.part != "test":
            raise ValueError("results on validation graphs have no place on a leaderboard")
        if self.seeds[0] != self.cell.seed or len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"the seeds {self.seeds} must be distinct, and start with the cell's, {self.cell.seed}")
        for name in (self.cell.dataset, self.cell.label):
            if not name.isprintable() or name != name.strip():
                raise ValueError(f"the name {name!r} has an invisible character, or a space at one end")
        return self

    @property
    def seeds(self) -> list[int]:
        return [result.seed for result in self.results]

    @property
    def board(self) -> BoardKey:
        return BoardKey(self.cell.dataset, self.cell.threat.resolve())

    @property
    def key(self) -> tuple[BoardKey, str]:
        """Labels that only differ in case or in how their letters are encoded are one label."""
        return self.board, unicodedata.normalize("NFKC", self.cell.label).casefold()

    @property
    def file_name(self) -> str:
        return f"{self.board.slug}_{_slug(self.cell.label)}.json"

    @property
    def digest(self) -> str:
        """Of the content, however the file is laid out. Times are left out, since no run repeats them."""
        content = self.model_dump(exclude={"results": {"__all__": {"train_seconds", "evaluate_seconds"}}})
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def __str__(self) -> str:
        return f"{self.cell.label} on {self.board}"

    def cell_of(self, result: SeedResult) -> Cell:
        return self.cell.model_copy(update={"seed": result.seed})

    def to_bytes(self) -> bytes:
        """A line per seed, which keeps both the file and its diffs small."""
        results = ",\n".join(result.model_dump_json() for result in self.results)
        head = f'{{"format_version":{self.format_version},\n"cell":{self.cell.model_dump_json()},\n'
        return f'{head}"results":[\n{results}\n]}}\n'.encode()


def _slug(name: str) -> str:
    """Safe in a file name on any system. A name that had to change keeps a hash of itself, to stay distinct."""
    plain = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:48]
    return plain if plain == name else f"{plain or 'x'}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} appears twice")
    return dict(pairs)


def read_limited(path: Path, limit: int) -> bytes:
    if path.is_symlink() or not path.is_file():
        raise ValueError(f"{path} is missing, or is not a plain file")
    if (size := path.stat().st_size) > limit:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {limit:,}")
    return path.read_bytes()


def read_entry(path: Path) -> Entry:
    content = read_limited(path, MAX_ENTRY_BYTES)
    try:
        fields = json.loads(content, object_pairs_hook=_unique)
        text = json.dumps(fields, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not strict JSON: {error}") from error
    if isinstance(fields, dict) and isinstance(version := fields.get("format_version"), int) and version > 1:
        raise ValueError(f"{path} has format {version}, which needs a later pyg_bound")
    try:
        return Entry.model_validate_json(text, strict=True)
    except ValidationError as error:
        raise ValueError(f"{path} is not a valid entry: {described(error)}") from error


def described(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, e['loc'])) or 'the entry'}: {e['msg']}" for e in error.errors()[:5])


def schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps({**dialect, **Entry.model_json_schema()}, indent=1) + "\n"
