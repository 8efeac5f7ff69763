"""Results as a table."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from pyg_bound.bench.records import Result
from pyg_bound.rounding import rounded_up

ERRORS = ["majority_error", "clean_error", "attacked_error", "verified_error"]
BOUNDS = ["holdout", "self-certified", "spectral", "paper", "isotropic"]


def _row(result: Result) -> dict[str, Any]:
    cell = result.cell
    row = {"dataset": cell.dataset, "threat": str(cell.threat.resolve()), **cell.threat.model_dump()}
    row |= {name: getattr(cell, name) for name in ("label", "defense", "model", "seed", "part")}
    row |= {name: getattr(result, name) for name in ("status", "error", "num_graphs", *ERRORS)}
    for name in BOUNDS:
        bound = result.bounds.get(name)
        row |= {name: bound and bound.value, f"{name}_log10_raw": bound and bound.log10_raw}
    row |= {"train_seconds": result.train_seconds, "evaluate_seconds": result.evaluate_seconds}
    row["weights"] = result.weights and result.weights.file
    return row | {f"attack:{name}": found.attacked_error for name, found in result.attack_matrix.items()}


def to_frame(results: Iterable[Result]) -> pd.DataFrame:
    """A row per cell. A number that was not measured, or does not apply, is NaN."""
    numbers = [*ERRORS, *BOUNDS, *(f"{name}_log10_raw" for name in BOUNDS)]
    frame = pd.DataFrame(map(_row, results))
    return frame.astype({name: float for name in numbers if name in frame})


def summary(frame: pd.DataFrame) -> str:
    """Each board's means over the seeds that finished."""
    boards = []
    for (dataset, threat), board in frame[frame["status"] == "ok"].groupby(["dataset", "threat"], sort=False):
        matrix = [name for name in map(str, board) if name.startswith("attack:") and board[name].notna().any()]
        means = board.groupby("label", sort=False)[[*ERRORS[1:], "holdout", *matrix]].mean().rename_axis(None)
        means = means.sort_values("holdout", kind="stable")
        table = means.assign(holdout=means["holdout"].map(rounded_up)).to_string(
            float_format="{:.3f}".format, na_rep=""
        )
        boards.append(f"{dataset}, {threat}\n{table}")
    return "\n\n".join(boards)
