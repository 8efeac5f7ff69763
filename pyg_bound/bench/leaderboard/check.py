"""The steps of ``pyg-bound leaderboard check``."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from pyg_bound.bench.leaderboard.consistency import board_faults, change_faults, entry_faults, ranking_faults
from pyg_bound.bench.leaderboard.entry import Entry
from pyg_bound.bench.leaderboard.folder import Folder, baseline, read_entries


@dataclass(frozen=True)
class Checked:
    """``entries`` are those that were examined."""

    entries: dict[Path, Entry]
    faults: list[str]


def check(
    root: Path,
    files: Sequence[Path] = (),
    *,
    rerun: bool = False,
    retrain: bool = False,
    against: Path | None = None,
    data_root: Path | None = None,
    allow_code: bool = False,
) -> Checked:
    """Checks the leaderboard in ``root``, and with ``retrain`` marks each entry that passes.

    Args:
        files: Only these entries, each with its board. One from elsewhere stands in for the entry of its label.
        against: A trusted copy. Only entries that differ from it are examined, its boards' attacks are used,
            and an entry is retrained if its mark is new.
    """
    folder = Folder(root)
    folder.require_no_links()
    if not files and not folder.entry_files():
        raise ValueError(f"{root / 'entries'} holds no entries. `pyg-bound submit RUN_DIR` makes them.")
    if against is not None and not against.is_dir():
        raise ValueError(f"--against {against} is not a folder")
    stored, faults = read_entries(folder.entry_files())
    if files:
        chosen, faults = read_entries(dict.fromkeys(files))
        everything = _with_their_datasets(chosen, stored, folder)
    else:
        chosen, everything = stored, list(stored.values())
        faults = faults or [f"{path}: no entry names these weights" for path in folder.unused_weights(everything)]
    faults += board_faults(everything)
    trusted = None if against is None else Folder(against)
    known = [] if trusted is None else list(read_entries(trusted.entry_files())[0].values())
    digests = {entry.digest for entry in known}
    faults += change_faults(known, [*stored.values(), *chosen.values()])

    def newly_marked(entry: Entry) -> bool:
        if trusted is None or not folder.is_retrained(entry):
            return False
        # A mark that came before its entry was never checked.
        return not (entry.digest in digests and trusted.is_retrained(entry))

    faults += [f"{path}: {fault}" for path, entry in chosen.items() for fault in entry_faults(entry, folder)]
    faults = faults or list(ranking_faults(chosen.values(), everything))
    chosen = {path: entry for path, entry in chosen.items() if entry.digest not in digests or newly_marked(entry)}
    work = {path: entry for path, entry in chosen.items() if rerun or retrain or newly_marked(entry)}
    if faults or not work:
        return Checked(chosen, faults)

    from pyg_bound.bench.leaderboard.rerun import Rerunner

    rerunner = Rerunner(folder, data_root, allow_code)
    for path, entry in tqdm(work.items(), desc="running entries again", unit="entry"):
        reference = baseline([*known, *stored.values(), *everything], entry.board) or entry
        found = rerunner.faults(entry, reference.cell, retrain or newly_marked(entry))
        faults += [f"{path}: {fault}" for fault in found]
        if retrain and not found:
            folder.mark_retrained(entry)
    return Checked(chosen, faults)


def _with_their_datasets(chosen: dict[Path, Entry], stored: dict[Path, Entry], folder: Folder) -> list[Entry]:
    def others() -> Iterator[Entry]:
        paths, datasets = {path.resolve() for path in chosen}, {entry.cell.dataset for entry in chosen.values()}
        inside = (folder.root / "entries").resolve()
        replaced = {entry.key for path, entry in chosen.items() if path.resolve().parent != inside}
        for path, entry in stored.items():
            if entry.cell.dataset in datasets and path.resolve() not in paths and entry.key not in replaced:
                yield entry

    return [*others(), *chosen.values()]


def valid_entries(root: Path) -> list[Entry]:
    checked = check(root)
    require_none(checked.faults, f"{root} fails its check")
    return list(checked.entries.values())


def require_none(faults: Sequence[str], heading: str) -> None:
    if faults:
        raise ValueError("\n  ".join([f"{heading}:", *faults]))
