"""Where tasks run on this machine: in the caller's process, or in one process for each core."""

import os
import signal
import threading
import time
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor
from tqdm import tqdm

from pyg_bound.attacks import ATTACKS
from pyg_bound.bench.data import Packed
from pyg_bound.bench.worker import Outcome, Task, perform
from pyg_bound.defenses import DEFENSES
from pyg_bound.models import MODELS

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_REGISTRIES: tuple[dict[str, Any], ...] = (DEFENSES, MODELS, ATTACKS)


class Pool:
    """Runs each task at once, in this process."""

    def __init__(self, data: dict[str, Packed]) -> None:
        self.data = data

    def capacity(self) -> int:
        """How many tasks may be in flight."""
        return 1

    def submit(self, task: Task) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        future.set_result(perform(task, self.data[task.cell.fingerprint]))
        return future

    def outcome(self, future: Future[Outcome]) -> Outcome:
        """Called once for each finished future."""
        return future.result()

    def close(self) -> None:
        """Abandons the tasks in flight."""


def _start_worker(parent: int, registries: tuple[dict[str, Any], ...]) -> None:
    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    # Ctrl-C is the caller's to handle, and a caller that is killed must leave no worker behind.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()
    # tqdm's own lock is a semaphore, which a worker would leak when it is killed.
    tqdm.set_lock(threading.RLock())
    for own, callers in zip(_REGISTRIES, registries, strict=True):
        own.update(callers)


def _new_process() -> ProcessPoolExecutor:
    """An executor of its own for each worker, so that a crash fails one task and no other."""
    return ProcessPoolExecutor(1, initializer=_start_worker, initargs=(os.getpid(), _REGISTRIES), env=_ONE_THREAD)


class LocalPool(Pool):
    def __init__(self, data: dict[str, Packed], workers: int) -> None:
        super().__init__(data)
        self.workers = workers
        self.idle: list[ProcessPoolExecutor] = []
        self.busy: dict[Future[Outcome], ProcessPoolExecutor] = {}

    def capacity(self) -> int:
        return self.workers

    def submit(self, task: Task) -> Future[Outcome]:
        process = self.idle.pop() if self.idle else _new_process()
        try:
            # The data goes with every task, since loky silently replaces a worker whose memory has grown.
            future = process.submit(perform, task, self.data[task.cell.fingerprint])
        except BrokenExecutor:  # It died while idle.
            return self.submit(task)
        self.busy[future] = process
        return future

    def outcome(self, future: Future[Outcome]) -> Outcome:
        process = self.busy.pop(future)
        if (error := future.exception()) is not None:
            process.shutdown(kill_workers=True)
            return Outcome(error=f"{type(error).__name__}: {' '.join(str(error).split())}")
        self.idle.append(process)
        return future.result()

    def close(self) -> None:
        for process in [*self.idle, *self.busy.values()]:
            process.shutdown(kill_workers=True)
