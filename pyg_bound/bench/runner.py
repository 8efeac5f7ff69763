"""Runs a suite: trains each model once, evaluates it on its boards, and stores each result as it arrives."""

import heapq
import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from itertools import count

import pandas as pd
from joblib import cpu_count
from tqdm import tqdm

from pyg_bound.bench.cluster import ClusterPool
from pyg_bound.bench.frame import to_frame
from pyg_bound.bench.plan import Job, plan
from pyg_bound.bench.pools import LocalPool, Pool
from pyg_bound.bench.records import Result
from pyg_bound.bench.runs import Store, Trained, read_run
from pyg_bound.bench.suite import SuiteSource, read_suite
from pyg_bound.bench.worker import Outcome, Task


def run(
    suite: SuiteSource,
    out: str | os.PathLike[str],
    *,
    workers: int | None = None,
    data_root: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Computes the cells that ``out`` does not hold yet, and returns a row for every cell, failed ones included.

    Args:
        suite: ``"quick"``, ``"standard"``, a TOML file, or the same content as a dict.
        workers: Local processes, by default one for each core. With 1 the cells run in this process.
        data_root: A folder of ``NAME/raw/``. Only this process reads it.
        scheduler: The address of a Dask scheduler, whose workers then run the cells.
    """
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise ValueError(f"workers must be a whole number from 1 up, not {workers!r}")
    if workers is not None and scheduler is not None:
        raise ValueError("Give workers or a scheduler, not both: a cluster brings its own workers.")
    if os.path.exists(out) and not os.path.isdir(out):
        raise ValueError(f"{out} is a file, and the results need a folder.")
    jobs, data = plan(read_suite(suite), data_root)
    store = Store(out)
    pending = [job for job in jobs if not store.is_finished(job.key)]
    workers = min(workers or cpu_count(), len(pending))
    if pending and scheduler is not None:
        pool: Pool = ClusterPool(data, scheduler)
    else:
        pool = LocalPool(data, workers) if workers > 1 else Pool(data)
    done = len(jobs) - len(pending)
    with closing(pool), tqdm(total=len(jobs), initial=done, unit="cell", smoothing=0, disable=not progress) as bar:
        store.begin(job.key for job in jobs)
        failed = 0
        for job, result in _results(pending, pool, store):
            store.save_result(job.key, result)
            if result.status == "failed":
                bar.set_postfix(failed=(failed := failed + 1), refresh=False)
            bar.update()
    return to_frame(read_run(out))


def _results(jobs: list[Job], pool: Pool, store: Store) -> Iterator[tuple[Job, Result]]:
    """Dear tasks start first, so that no worker is left alone with one at the end."""
    sharing: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        sharing[job.training_key].append(job)
    ready: list[tuple[float, int, Job, Trained | None]] = []
    order = count()

    def enqueue(group: list[Job], trained: Trained | None) -> None:
        if trained is None:
            cost = group[0].training_cost + max(job.evaluation_cost for job in group)
            heapq.heappush(ready, (-cost, next(order), group[0], None))
        else:
            for job in group:
                heapq.heappush(ready, (-job.evaluation_cost, next(order), job, trained))

    for key, group in sharing.items():
        enqueue(group, store.trained(key))
    running: dict[Future[Outcome], tuple[Job, Trained | None]] = {}
    while ready or running:
        while ready and len(running) < pool.capacity():
            _, _, job, trained = heapq.heappop(ready)
            weights = None if trained is None else (store.folder / trained.weights.file).read_bytes()
            running[pool.submit(Task(job.cell, weights, job.matrix))] = job, trained
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            (job, trained), outcome = running.pop(future), pool.outcome(future)
            group = sharing[job.training_key]
            if trained is None and outcome.error is None:
                enqueue(group, store.save_trained(job.training_key, outcome.value, outcome.seconds))
            else:
                yield from ((each, _result(each, trained, outcome)) for each in (group if trained is None else [job]))


def _result(job: Job, trained: Trained | None, outcome: Outcome) -> Result:
    return Result(
        cell=job.cell,
        status="ok" if outcome.error is None else "failed",
        error=outcome.error,
        train_seconds=outcome.seconds if trained is None else trained.seconds,
        evaluate_seconds=0.0 if trained is None else outcome.seconds,
        versions=outcome.versions,
        weights=None if trained is None else trained.weights,
        **dict(outcome.value or {}),
    )
