"""What runs in a worker. It is sent all that it needs, and only the caller writes to the run's folder."""

import threading
import time
from dataclasses import dataclass, field
from typing import Any

from pyg_bound.bench.cells import evaluate_cell, train_cell, versions
from pyg_bound.bench.data import Packed
from pyg_bound.bench.records import Cell
from pyg_bound.datasets import Dataset

#: Seeds and thread counts are global, so the threads of a Dask worker take turns.
_LOCK = threading.Lock()
_KEPT_DATASETS = 8
_datasets: dict[str, Dataset] = {}


@dataclass(frozen=True)
class Task:
    """Trains the cell, or with ``weights`` evaluates it."""

    cell: Cell
    weights: bytes | None = None
    matrix: bool = False


@dataclass(frozen=True)
class Outcome:
    """``value`` is the weights or the measurements, unless there is an ``error``."""

    value: Any = None
    error: str | None = None
    seconds: float = 0.0
    versions: dict[str, str] = field(default_factory=dict)


def _unpacked(packed: Packed) -> Dataset:
    dataset = _datasets.pop(packed.fingerprint, None) or packed.unpack()
    _datasets[packed.fingerprint] = dataset
    if len(_datasets) > _KEPT_DATASETS:
        del _datasets[next(iter(_datasets))]
    return dataset


def perform(task: Task, packed: Packed) -> Outcome:
    with _LOCK:
        dataset = _unpacked(packed)
        start = time.perf_counter()
        try:
            if task.weights is None:
                value: Any = train_cell(task.cell, dataset)
            else:
                value = evaluate_cell(task.cell, dataset, task.weights, task.matrix)
        except (Exception, SystemExit) as error:  # Whatever one cell raises, the others go on.
            return Outcome(None, f"{type(error).__name__}: {error}", time.perf_counter() - start, versions())
        return Outcome(value, None, time.perf_counter() - start, versions())
