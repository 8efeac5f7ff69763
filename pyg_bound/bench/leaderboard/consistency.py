"""What can be checked without data: each entry against itself, and against the rest of its board."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pyg_bound.bench.leaderboard.certificates import PROVED, PUBLISHED, recomputed
from pyg_bound.bench.leaderboard.entry import MAX_ENTRY_BYTES, BoardKey, Entry, SeedResult
from pyg_bound.bench.leaderboard.folder import Folder, baseline, by_board
from pyg_bound.bench.leaderboard.ranking import entry_figures
from pyg_bound.bench.records import Cell

BASELINES = ("majority", "structure-blind")
MAX_GRAPHS = 10_000_000


def close(first: Any, second: Any) -> bool:
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-7, abs_tol=1e-12)
    return bool(first == second)


def entry_faults(entry: Entry, folder: Folder) -> Iterator[str]:
    cell = entry.cell
    if len(entry.to_bytes()) > MAX_ENTRY_BYTES:
        yield f"it takes more than {MAX_ENTRY_BYTES:,} bytes"
    if entry.key[1] in BASELINES and (cell.defense, cell.model) != (cell.label, None):
        yield f"the label {cell.label!r} is kept for that baseline, with its own architecture"
    if set(entry.results[0].attack_matrix) != set(cell.matrix.attacks):
        yield f"the first seed's attack_matrix must hold exactly the cell's matrix attacks, {cell.matrix.attacks}"
    if any(result.attack_matrix for result in entry.results[1:]):
        yield "only the first seed has an attack_matrix"
    for result in entry.results:
        faults = list(_count_faults(result, cell)) or list(_bound_faults(result, cell.delta))
        try:
            folder.weights(result.weights)
        except ValueError as error:
            faults.append(str(error))
        yield from (f"seed {result.seed}: {fault}" for fault in faults)


def _count_faults(result: SeedResult, cell: Cell) -> Iterator[str]:
    size = result.num_graphs
    if max(size, result.not_verified) > MAX_GRAPHS:
        yield f"it counts more than {MAX_GRAPHS:,} graphs"
        return
    if not result.clean_error <= result.attacked_error <= result.verified_error:
        yield "clean_error ≤ attacked_error ≤ verified_error does not hold"
    if not close(result.verified_error, result.not_verified / size):
        yield f"verified_error is {result.verified_error}, but not_verified is {result.not_verified} of {size}"
    for name in ("majority_error", "clean_error", "attacked_error"):
        if not close(count := getattr(result, name) * size, round(count)):
            yield f"{name} is {getattr(result, name)}, which is no whole number of the {size} graphs"
    for name, alone in result.attack_matrix.items():
        if alone.num_graphs != min(size, cell.matrix.graphs) or alone.clean_error > alone.attacked_error:
            yield f"the attack_matrix of {name!r} has the wrong num_graphs, or an attacked error below the clean one"


def _bound_faults(result: SeedResult, delta: float) -> Iterator[str]:
    if "holdout" not in result.bounds:
        yield "the holdout bound is missing"
    for name, stored in result.bounds.items():
        if name not in PROVED + PUBLISHED:
            yield f"there is no bound named {name!r}"
            continue
        try:
            expected = recomputed(result, name, delta)
        except (ValueError, ArithmeticError) as error:
            yield f"the {name} bound cannot be recomputed: {error}"
            continue
        for field in ("value", "raw", "log10_raw", "proved"):
            if not close(claimed := getattr(stored, field), found := getattr(expected, field)):
                yield f"the {name} bound's {field} is {claimed}, but its counts and terms give {found}"
        repeated = {"delta": delta}
        if name == "holdout":
            repeated |= {key: getattr(result, key) for key in ("num_graphs", "not_verified", "verified_error")}
            repeated["sampling_slack"] = expected.value - result.verified_error
        for key, value in repeated.items():
            if not close(stored.terms.get(key), value):
                yield f"the {name} bound's term {key} is {stored.terms.get(key)!r}, but the entry gives {value}"


def _protocol(entry: Entry) -> dict[str, Any]:
    """What a board's entries share. With a free choice of seeds, a submitter could send only the lucky ones."""
    return {
        "fingerprint": entry.cell.fingerprint,
        "split_seed": entry.cell.split_seed,
        "num_graphs": sorted({result.num_graphs for result in entry.results}),
        "majority_error": sorted({round(result.majority_error, 9) for result in entry.results}),
        "delta": entry.cell.delta,
        "seeds": entry.seeds,
        "matrix.graphs": entry.cell.matrix.graphs,
    }


def board_faults(entries: Sequence[Entry]) -> Iterator[str]:
    first_boards: dict[str, Entry] = {}
    titles: dict[str, BoardKey] = {}
    for board, members in by_board(entries).items():
        if (twin := titles.setdefault(str(board), board)) != board:
            yield f"{board}: the boards {twin.slug} and {board.slug} would show under this one title"
        for name in BASELINES:
            if baseline(members, board, name) is None:
                yield f"{board}: every board needs the baseline {name!r}, and this one has none"
        model = baseline(members, board) or members[0]
        first = first_boards.setdefault(board.dataset.casefold(), model)
        if (model.cell.fingerprint, model.cell.split_seed) != (first.cell.fingerprint, first.cell.split_seed):
            yield f"{board}: a dataset has one fingerprint and one split_seed, but those of {first.board} differ"
        for entry in members:
            for (key, own), shared in zip(_protocol(entry).items(), _protocol(model).values(), strict=True):
                if own != shared:
                    yield f"{entry}: its {key} is {own}, but the board's is {shared}"
        yield from _duplicates(members)


def _duplicates(members: Sequence[Entry]) -> Iterator[str]:
    labels: set[str] = set()
    by_weights: dict[tuple[str, ...], list[Entry]] = {}
    for entry in members:
        alike = by_weights.setdefault(tuple(result.weights for result in entry.results), [])
        if entry.key[1] in labels:
            yield f"{entry}: two entries have this label"
        elif other := next((other for other in alike if _recipe(other) == _recipe(entry)), None):
            yield f"{entry}: it is a duplicate of {other.cell.label!r}, with the same settings and weights"
        else:
            alike.append(entry)
        labels.add(entry.key[1])


def change_faults(known: Sequence[Entry], entries: Sequence[Entry]) -> Iterator[str]:
    """Dropping rivals, or moving a whole board to a luckier split, would improve ranks and certificates."""
    now = {entry.key: entry for entry in entries}
    for old in known:
        if (new := now.get(old.key)) is None:
            yield f"{old}: the trusted leaderboard has this entry, and it was removed"
        elif changed := [key for key, value in _protocol(old).items() if _protocol(new)[key] != value]:
            yield f"{old}: it differs from the trusted leaderboard in {', '.join(changed)}"


def ranking_faults(chosen: Iterable[Entry], entries: Sequence[Entry]) -> Iterator[str]:
    """Terms that work for one candidate can overflow for a whole board, and would stop everyone's build."""
    boards = by_board(entries)
    for entry in chosen:
        try:
            entry_figures(entry, sum(len(member.results) for member in boards[entry.board]))
        except (ValueError, ArithmeticError) as error:
            yield f"{entry}: its bounds are too extreme to rank ({type(error).__name__})"


def _recipe(entry: Entry) -> tuple[Any, ...]:
    cell = entry.cell
    return cell.defense, cell.model, cell.settings
