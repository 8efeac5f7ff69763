"""Runs tasks on a Dask cluster. Graphs and weights travel through the scheduler, so no disk is shared."""

import copy
import warnings
from concurrent.futures import Future
from typing import Any

from pyg_bound import __version__
from pyg_bound.bench.data import Packed
from pyg_bound.bench.pools import Pool
from pyg_bound.bench.worker import Outcome, Task, perform
from pyg_bound.errors import UnsupportedModelError


def perform_beside_dask(task: Task, packed: Packed) -> Outcome:
    """Dask's threads draw from Python's generator as they reconnect, which can look like a model that draws."""
    outcome = perform(task, packed)
    is_refused = (outcome.error or "").startswith(UnsupportedModelError.__name__)
    return perform(task, packed) if is_refused else outcome


class ClusterPool(Pool):
    def __init__(self, data: dict[str, Packed], address: str) -> None:
        super().__init__(data)
        try:
            from distributed import Client
        except ImportError as error:
            raise ValueError("A scheduler needs dask[distributed], which is pyg_bound's `cluster` extra") from error
        self.address = address
        try:
            self.client = Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ConnectionError(f"No Dask scheduler answers at {address}: {error}") from error
        self.executor = self.client.get_executor(pure=False)
        self.sent: dict[str, Any] = {}

    def _lost(self) -> ConnectionError:
        return ConnectionError(
            f"The scheduler at {self.address} was lost. Finished cells are kept; run again to go on."
        )

    def capacity(self) -> int:
        if self.client.status != "running":
            raise self._lost()
        try:
            return 2 * max(1, len(self.client.nthreads()))
        except OSError as error:
            raise self._lost() from error

    def submit(self, task: Task) -> Future[Outcome]:
        fingerprint = task.cell.fingerprint
        if fingerprint not in self.sent:
            # Scattered data dies with its workers. A task's input stays on the scheduler, which can send it again.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                self.sent[fingerprint] = self.client.submit(copy.copy, self.data[fingerprint], pure=False)
        return self.executor.submit(perform_beside_dask, task, self.sent[fingerprint])

    def outcome(self, future: Future[Outcome]) -> Outcome:
        if future.cancelled() or self.client.status != "running":
            raise self._lost()
        if (error := future.exception()) is not None:
            return Outcome(error=f"{type(error).__name__}: {error}")
        outcome = future.result()
        if (theirs := outcome.versions["pyg-bound"]) != __version__:
            return Outcome(error=f"The worker has pyg-bound {theirs}, and this machine has {__version__}.")
        return outcome

    def close(self) -> None:
        self.client.close()
