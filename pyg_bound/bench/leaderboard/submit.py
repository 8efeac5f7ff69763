"""Turns a run into entries. Nothing is written unless the leaderboard would then pass its check."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from pyg_bound.bench.leaderboard.check import require_none
from pyg_bound.bench.leaderboard.consistency import board_faults, entry_faults
from pyg_bound.bench.leaderboard.entry import Entry, SeedResult, described
from pyg_bound.bench.leaderboard.folder import Folder, read_entries
from pyg_bound.bench.records import Measurements, Result
from pyg_bound.bench.runs import REPAIR, read_run, write_atomically
from pyg_bound.errors import unknown_name

_REFUSED = "Nothing was submitted"


def _seed_result(result: Result) -> SeedResult:
    assert result.weights is not None
    return SeedResult(
        **result.model_dump(include={*Measurements.model_fields, "versions"}),
        seed=result.cell.seed,
        weights=result.weights.sha256,
        train_seconds=round(result.train_seconds, 2),
        evaluate_seconds=round(result.evaluate_seconds, 2),
    )


def entries_of(results: Sequence[Result]) -> list[Entry]:
    failed = [f"{r.cell.label} on {r.cell.dataset}, seed {r.cell.seed}: {r.error}" for r in results if r.status != "ok"]
    require_none(failed, f"{_REFUSED}, since cells failed. Run them again, or leave them out with --only")
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.cell.model_dump_json(exclude={"seed"}), []).append(result)
    try:
        return [Entry(format_version=1, cell=g[0].cell, results=list(map(_seed_result, g))) for g in groups.values()]
    except ValidationError as error:
        raise ValueError(f"{_REFUSED}: {described(error)}") from error


def submit(run: Path, root: Path, only: Sequence[str] = (), replace: bool = False) -> dict[Path, str]:
    """Each entry's path, and whether it was ``added``, ``replaced`` or ``unchanged``."""
    results, folder, source = read_run(run), Folder(root), Folder(run, REPAIR)
    folder.require_no_links()
    labels = {result.cell.label for result in results}
    if misspelt := [label for label in only if label not in labels]:
        raise unknown_name("label", misspelt[0], labels)
    if not results:
        raise ValueError(f"{run} has no finished cells")
    new = entries_of([result for result in results if not only or result.cell.label in only])
    stored, faults = read_entries(folder.entry_files())
    paths, keys = {entry.key: path for path, entry in stored.items()}, {entry.key for entry in new}
    everything = [entry for entry in stored.values() if entry.key not in keys] + new
    planned = {paths.get(entry.key, folder.entry_path(entry)): entry for entry in new}
    outcome = {}
    for path, entry in planned.items():
        old = stored.get(path)
        outcome[path] = "added" if old is None else "unchanged" if old.digest == entry.digest else "replaced"
        if old is not None and old.key != entry.key:
            faults.append(f"{path} holds another entry, {old}; rename that file")
        elif outcome[path] == "replaced" and not replace:
            faults.append(f"{path} holds a different entry: pass --replace, or leave this one out with --only")
        faults += [f"{entry}: {fault}" for fault in entry_faults(entry, source)]
    require_none([*faults, *board_faults(everything)], _REFUSED)
    unused_before = folder.unused_weights(stored.values())
    # Weights go first, so that a crash leaves no entry without them.
    for sha256 in {result.weights for entry in new for result in entry.results}:
        write_atomically(folder.weights_path(sha256), source.weights(sha256))
    for path, entry in planned.items():
        if outcome[path] != "unchanged":
            write_atomically(path, entry.to_bytes())
        if outcome[path] == "replaced":
            folder.mark_path(stored[path]).unlink(missing_ok=True)
    for path in set(folder.unused_weights(everything)) - set(unused_before):
        path.unlink()
    return outcome
