"""Ranks the entries of one board by attacked error, certificate and tightness."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pyg_bound.bench.leaderboard.certificates import PUBLISHED, recomputed
from pyg_bound.bench.leaderboard.entry import BoardKey, Entry, SeedResult
from pyg_bound.bench.leaderboard.folder import baseline, by_board
from pyg_bound.bench.records import BoundRecord

UNPROVED_GAP = 0.10
#: Means of equal counts can differ in their last bits.
_ROUNDING = 1e-9


class Figure(NamedTuple):
    """The mean over seeds, and their sample standard deviation."""

    mean: float
    spread: float


@dataclass(frozen=True)
class Row:
    """``figures`` lacks what does not apply to every seed, and ``ranks`` what the entry does not compete for."""

    entry: Entry
    figures: dict[str, Figure]
    ranks: dict[str, int]
    marks: list[str]
    retrained: bool

    @property
    def status(self) -> str:
        return "retrained" if self.retrained else "self-reported"


@dataclass(frozen=True)
class Board:
    """``rows`` go by certificate, best first."""

    key: BoardKey
    candidates: int
    majority: Entry
    rows: list[Row]

    @property
    def majority_error(self) -> float:
        return _mean_attacked(self.majority)

    @property
    def attacks(self) -> list[str]:
        return sorted({name for row in self.rows for name in row.entry.results[0].attack_matrix})


def shared_ranks(figures: Mapping[str, Figure]) -> dict[str, int]:
    """Lowest first. An entry joins the rank before it if it is closer to that rank's best than either's spread.

    Comparing with the best, and not with the neighbour, keeps a chain of small steps from tying a whole board.
    """
    ranks: dict[str, int] = {}
    best, rank = Figure(-math.inf, 0.0), 0
    for place, (label, figure) in enumerate(sorted(figures.items(), key=lambda item: item[1]), 1):
        if figure.mean - best.mean >= max(best.spread - _ROUNDING, figure.spread - _ROUNDING, _ROUNDING):
            best, rank = figure, place
        ranks[label] = rank
    return ranks


def _log_gap(bound: BoundRecord, attacked: float) -> float | None:
    if bound.raw is None:
        return bound.log10_raw
    return math.log10(bound.raw - attacked) if bound.raw > attacked else None


def _numbers(result: SeedResult, delta: float, candidates: int) -> dict[str, float | None]:
    bounds = {name: recomputed(result, name, delta, candidates) for name in result.bounds}
    attacked, verified, certificate = result.attacked_error, result.verified_error, bounds["holdout"].value
    return {
        "clean": result.clean_error,
        "attacked": attacked,
        "verified": verified,
        "certificate": certificate,
        "tightness": certificate - attacked,
        "verifier_gap": verified - attacked,
        "sampling_slack": certificate - verified,
        **{name: bounds[name].value for name in ("spectral", "self-certified") if name in bounds},
        **{
            f"log10_{name}_gap": _log_gap(bounds[name], attacked) for name in ("spectral", *PUBLISHED) if name in bounds
        },
    }


def entry_figures(entry: Entry, candidates: int) -> dict[str, Figure]:
    seeds = [_numbers(result, entry.cell.delta, candidates) for result in entry.results]
    figures = {}
    for name in seeds[0]:
        values = [value for numbers in seeds if (value := numbers.get(name)) is not None]
        if len(values) == len(seeds):
            figures[name] = Figure(statistics.mean(values), statistics.stdev(values) if len(values) > 1 else 0.0)
    return figures


def _mean_attacked(entry: Entry) -> float:
    return statistics.mean(result.attacked_error for result in entry.results)


def rank_board(entries: Sequence[Entry], is_retrained: Callable[[Entry], bool]) -> Board:
    key, candidates = entries[0].board, sum(len(entry.results) for entry in entries)
    if (majority := baseline(entries, key)) is None:
        raise ValueError(f"{key} cannot be ranked without the baseline 'majority'")
    figures = {entry.cell.label: entry_figures(entry, candidates) for entry in entries}
    # A constant is perfectly tight, and so is a model that attacks always break.
    limit = _mean_attacked(majority) - _ROUNDING
    useful = {label: found for label, found in figures.items() if found["attacked"].mean < limit}
    ranks = {
        name: shared_ranks({label: found[name] for label, found in field.items()})
        for name, field in {"attacked": figures, "certificate": figures, "tightness": useful}.items()
    }
    rows = []
    for entry in entries:
        label = entry.cell.label
        marks = {
            "no better than majority": label not in useful,
            "unproved": figures[label]["verifier_gap"].mean > UNPROVED_GAP + _ROUNDING,
        }
        own = {name: ranked[label] for name, ranked in ranks.items() if label in ranked}
        rows.append(Row(entry, figures[label], own, [mark for mark in marks if marks[mark]], is_retrained(entry)))
    rows.sort(key=lambda row: (row.figures["certificate"], row.figures["attacked"], row.entry.cell.label))
    return Board(key, candidates, majority, rows)


def rank_boards(entries: Sequence[Entry], is_retrained: Callable[[Entry], bool]) -> list[Board]:
    return [rank_board(members, is_retrained) for members in by_board(entries).values()]
