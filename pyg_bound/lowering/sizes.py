"""Watches what a model does with the sizes of a batch, which a recording would otherwise freeze."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyg_bound.lowering.builder import Builder
from pyg_bound.lowering.counts import Count
from pyg_bound.lowering.faults import FaultLog, asked_by_user
from pyg_bound.lowering.shapes import level_of, varying_dims
from pyg_bound.lowering.symbols import Symbol, Unknown
from pyg_bound.program.wiring import Edges, Level


class SizeWatch:
    """Answers questions of size during a recording.

    Attributes:
        read: The levels whose row count the model's own code asked for, and the module that asked.
    """

    def __init__(self, builder: Builder, log: FaultLog, is_watching: Callable[[], bool]) -> None:
        self.builder, self.log, self.is_watching = builder, log, is_watching
        self.read: dict[Level, str] = {}

    def note(self, level: Level) -> None:
        if level not in self.read and asked_by_user():
            self.read[level] = self.log.location()[0]

    def count(self, size: int, level: Level | None) -> Count:
        return Count(size, level, self._used)

    def answer(self, name: str, symbol: Symbol, tensor: Tensor, arguments: tuple[Any, ...], result: Any) -> Any:
        """The true answer, with a ``Count`` wherever that varies between batches."""
        if isinstance(symbol, Unknown):
            # Its shape may follow the features, as that of nonzero() does.
            self.log.fatal = True
            return result
        if "dim" in name:
            return result
        varying, level = varying_dims(symbol, tensor), level_of(self.builder, symbol, tensor)
        if isinstance(result, torch.Size):
            asked = list(range(tensor.dim()))
        else:
            asked = [0] if name == "len" else [arguments[0] % tensor.dim()] if arguments else list(varying[:1])
        if not set(asked) & set(varying):
            return result
        self.note(level or Edges())
        if not isinstance(result, torch.Size):
            return result if name == "len" else self.count(result, level)
        return torch.Size([self.count(n, level) if dim in varying else n for dim, n in enumerate(result)])

    def with_rows(self, symbol: Symbol, tensor: Tensor, squeezed: Tensor) -> Tensor:
        """Gives back the dimension that a squeeze takes from a single row, so that it reads as in any other batch."""
        lost = varying_dims(symbol, tensor) == (0,) and len(tensor) == 1 and squeezed.shape[:1] != (1,)
        return squeezed[None] if lost and not isinstance(symbol, Unknown) else squeezed

    def _used(self, level: Level | None) -> None:
        if self.is_watching():
            what = f"{level}s" if isinstance(level, str) else "edges"
            cause = f"computes with, or branches on, the number of {what} in a batch"
            self.log.refuse(cause, "pass blackbox=True", fatal=True)
