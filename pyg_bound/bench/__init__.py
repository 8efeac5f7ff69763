"""Runs suites of datasets × threats × defenses × seeds. Importing this loads no torch."""

from typing import TYPE_CHECKING, Any

from pyg_bound.bench.records import Cell, Result
from pyg_bound.bench.runs import read_run
from pyg_bound.bench.suite import Suite, read_suite

if TYPE_CHECKING:
    from pyg_bound.bench.runner import run

__all__ = ["Cell", "Result", "Suite", "read_run", "read_suite", "run"]


def __getattr__(name: str) -> Any:
    if name == "run":
        from pyg_bound.bench.runner import run

        return run
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
