"""The boards as CSV."""

import csv
import io
from collections.abc import Iterable, Sequence

from pyg_bound.bench.leaderboard.ranking import Board, Row
from pyg_bound.bench.leaderboard.text import ERRORS, TIGHTNESS, csv_text

_NAMES = ("dataset", "eps", "flips", "label")


def _names(row: Row) -> tuple[object, ...]:
    cell = row.entry.cell
    return cell.dataset, cell.threat.eps, cell.threat.flips, cell.label


def _csv(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(header)
    writer.writerows([csv_text(cell) if isinstance(cell, str) else cell for cell in line] for line in lines)
    return text.getvalue()


def boards_csv(boards: Sequence[Board]) -> str:
    ranked, keys = [column.key for column in ERRORS if column.ranked], [column.key for column in ERRORS + TIGHTNESS]
    header = [*_NAMES, "defense", "status", "marks", "seeds", "candidates", *(f"{key}_rank" for key in ranked)]
    header += [key + suffix for key in keys for suffix in ("", "_spread")]
    lines = (
        [
            *_names(row),
            *(row.entry.cell.defense, row.status, ", ".join(row.marks), len(row.entry.results), board.candidates),
            *(row.ranks.get(key) for key in ranked),
            *(number for key in keys for number in row.figures.get(key, (None, None))),
        ]
        for board in boards
        for row in board.rows
    )
    return _csv(header, lines)


def attacks_csv(boards: Sequence[Board]) -> str:
    lines = (
        [*_names(row), name, alone.num_graphs, alone.clean_error, alone.attacked_error, sum(alone.failures.values())]
        for board in boards
        for row in board.rows
        for name, alone in sorted(row.entry.results[0].attack_matrix.items())
    )
    return _csv([*_NAMES, "attack", "num_graphs", "clean", "attacked", "failures"], lines)
