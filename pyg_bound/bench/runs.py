"""A run's folder: ``run.json``, ``cells/KEY.json``, ``trained/KEY.json`` and ``weights/SHA256.safetensors``."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from pyg_bound.bench.records import Record, Result, Sha256, Weights

R = TypeVar("R", bound=Record)
REPAIR = "Run the same `pyg-bound bench` command again, which remakes it and keeps the rest."


class Manifest(Record):
    """The cells of the suite that last ran. The folder may cache others."""

    format_version: Literal[1] = 1
    cells: list[Sha256]


class Trained(Record):
    weights: Weights
    seconds: float


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash or a full disk ``path`` is whole, or as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def _checksum(fields: Any) -> str:
    """Of the content, however the file is laid out."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _read(path: Path, kind: type[R]) -> R:
    try:
        fields = json.loads(path.read_bytes())
        # Older files have none.
        checksum = fields.pop("checksum", None) if isinstance(fields, dict) else None
        record = kind.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "the file"
        raise ValueError(f"{path} is damaged, or from a later pyg_bound ({place}: {fault['msg']}).") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or cut short ({error}).") from error
    if checksum not in (None, _checksum(fields)):
        raise ValueError(f"{path} is damaged or was edited: its content does not match its checksum.")
    return record


class Store:
    """The cache. Whatever is missing or damaged reads as None, and so is computed again."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._reported: set[str] = set()

    def _report(self, damage: str) -> None:
        if damage not in self._reported:
            self._reported.add(damage)
            logging.getLogger(__name__).warning("%s It is made again.", damage)

    def _save(self, name: str, record: Record) -> None:
        fields = json.loads(record.model_dump_json())
        write_atomically(self.folder / name, json.dumps({**fields, "checksum": _checksum(fields)}, indent=1).encode())

    def _load(self, name: str, kind: type[R]) -> R | None:
        try:
            return _read(self.folder / name, kind)
        except FileNotFoundError:
            return None
        except ValueError as error:
            self._report(str(error))
            return None

    def begin(self, keys: Iterable[str]) -> None:
        if (manifest := self.folder / "run.json").exists() and not (self.folder / "cells").is_dir():
            try:
                _read(manifest, Manifest)
            except ValueError as error:
                raise ValueError(f"{manifest} may be another program's. Move it, or choose another folder.") from error
        self._save("run.json", Manifest(cells=list(keys)))

    def save_result(self, key: str, result: Result) -> None:
        self._save(f"cells/{key}.json", result)

    def is_finished(self, key: str) -> bool:
        result = self._load(f"cells/{key}.json", Result)
        return result is not None and result.status == "ok" and self._is_whole(result.weights)

    def save_weights(self, content: bytes) -> Weights:
        digest = hashlib.sha256(content).hexdigest()
        weights = Weights(file=f"weights/{digest}.safetensors", sha256=digest)
        write_atomically(self.folder / weights.file, content)
        return weights

    def save_trained(self, key: str, content: bytes, seconds: float) -> Trained:
        trained = Trained(weights=self.save_weights(content), seconds=seconds)
        self._save(f"trained/{key}.json", trained)
        return trained

    def trained(self, key: str) -> Trained | None:
        trained = self._load(f"trained/{key}.json", Trained)
        return trained if trained is not None and self._is_whole(trained.weights) else None

    def _is_whole(self, weights: Weights | None) -> bool:
        if weights is None or not (path := self.folder / weights.file).is_file():
            return False
        if not (whole := hashlib.sha256(path.read_bytes()).hexdigest() == weights.sha256):
            self._report(f"{path} is damaged: it does not have the SHA-256 in its name.")
        return whole


def read_run(folder: str | os.PathLike[str]) -> list[Result]:
    """The results so far of the suite that last ran in ``folder``, in its order, failed ones included."""
    if not (manifest := Path(folder) / "run.json").is_file():
        raise ValueError(f"{folder} is not the --out folder of `pyg-bound bench`: it has no run.json")
    try:
        paths = (Path(folder) / "cells" / f"{key}.json" for key in _read(manifest, Manifest).cells)
        return [_read(path, Result) for path in paths if path.exists()]
    except ValueError as error:
        raise ValueError(f"{error} {REPAIR}") from error
