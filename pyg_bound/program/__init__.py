"""A model as a small acyclic program, and the graphs that it runs on."""

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import Block, Program, margins

__all__ = ["Block", "Graphs", "Program", "margins"]
