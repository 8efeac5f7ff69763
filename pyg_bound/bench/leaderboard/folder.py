"""A leaderboard on disk: ``entries/*.json``, ``weights/SHA256.safetensors`` and ``retrained/DIGEST``."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from json import JSONDecodeError
from pathlib import Path

import safetensors

from pyg_bound.bench.leaderboard.entry import BoardKey, Entry, read_entry, read_limited
from pyg_bound.bench.runs import write_atomically

MAX_WEIGHTS_BYTES = 2_000_000
_REPAIR = "Restore the file, or delete it and submit its run again."


@dataclass(frozen=True)
class Folder:
    """``repair`` says how to get back a damaged file."""

    root: Path
    repair: str = _REPAIR

    def entry_path(self, entry: Entry) -> Path:
        return self.root / "entries" / entry.file_name

    def entry_files(self) -> list[Path]:
        return sorted((self.root / "entries").glob("[!.]*"))

    def require_no_links(self) -> None:
        """A submitted link could send a write elsewhere, or show the check other files than it shows the build."""
        for name in ("entries", "weights", "retrained", "tables", "site", "schema"):
            for path in (self.root / name, *(self.root / name).glob("*")):
                if path.is_symlink():
                    raise ValueError(f"{path} is a symbolic link, and a leaderboard holds only plain files")

    def weights_path(self, sha256: str) -> Path:
        return self.root / "weights" / f"{sha256}.safetensors"

    def weights(self, sha256: str) -> bytes:
        if not (path := self.weights_path(sha256)).exists():
            raise ValueError(f"{path} is missing. {self.repair}")
        content = read_limited(path, MAX_WEIGHTS_BYTES)
        if hashlib.sha256(content).hexdigest() != sha256:
            raise ValueError(f"{path} does not have the SHA-256 in its name: it was swapped or damaged. {self.repair}")
        # load_weights knows the format by this byte, and takes any other file for a pickle.
        if content[8:9] != b"{":
            raise ValueError(f"{path} is not a safetensors file: its header does not start with a brace")
        try:
            safetensors.deserialize(content)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is not a safetensors file: {error}") from error
        return content

    def unused_weights(self, entries: Iterable[Entry]) -> list[Path]:
        used = {self.weights_path(result.weights) for entry in entries for result in entry.results}
        return sorted(set((self.root / "weights").glob("[!.]*")) - used)

    def mark_path(self, entry: Entry) -> Path:
        """The mark lies outside the entry and is named by its digest, so an edit can only lose it."""
        return self.root / "retrained" / entry.digest

    def is_retrained(self, entry: Entry) -> bool:
        return self.mark_path(entry).is_file()

    def mark_retrained(self, entry: Entry) -> None:
        write_atomically(self.mark_path(entry), f"{entry}\n".encode())


def read_entries(paths: Iterable[Path]) -> tuple[dict[Path, Entry], list[str]]:
    """The entries that can be read, and what is wrong with each other file."""
    entries, faults = {}, []
    for path in paths:
        try:
            entries[path] = read_entry(path)
        except ValueError as error:
            faults.append(
                f"{error}. {_REPAIR}" if isinstance(error.__cause__, JSONDecodeError | UnicodeError) else str(error)
            )
    return entries, faults


def by_board(entries: Iterable[Entry]) -> dict[BoardKey, list[Entry]]:
    def order(entry: Entry) -> tuple[str, str, float]:
        return entry.cell.dataset.casefold(), str(entry.cell.threat.flips), entry.cell.threat.eps

    boards: dict[BoardKey, list[Entry]] = {}
    for entry in sorted(entries, key=order):
        boards.setdefault(entry.board, []).append(entry)
    return boards


def baseline(entries: Iterable[Entry], board: BoardKey, name: str = "majority") -> Entry | None:
    return next((entry for entry in entries if entry.board == board and entry.cell.label == name), None)
