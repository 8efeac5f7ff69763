"""Runs suites of datasets × threats × defenses × seeds. Importing this loads no torch."""

from pyg_bound.bench.records import Cell, Result
from pyg_bound.bench.runs import read_run

__all__ = ["Cell", "Result", "read_run"]
