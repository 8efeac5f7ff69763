"""Screens the flip sets of one graph in float32, and redoes in float64 whatever rounding could decide."""

import math
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from pyg_bound.program.composed import ComposedEvaluator
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.local import FlipEvaluator
from pyg_bound.program.norms import Drift, Population, obstacle
from pyg_bound.program.program import Program, margins
from pyg_bound.verification.proved import proved

#: Graphs with fewer nodes have too few flip sets for screening to pay.
_SMALL = 16


def _float32_is_exact_enough(device: torch.device) -> bool:
    """The error bound is for true float32, and not for TF32 or bfloat16 in its place."""
    plain = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    return device.type == "cpu" and plain and not torch.is_autocast_enabled("cpu")


def rounding_error(program: Program, graph: Graphs, budget: int) -> float:
    """A bound on float32's error in a margin.

    A rounded sum of n terms is the exact sum of terms that each moved by n units in the last place. So the
    result is that of slightly other weights, constants included, which the drift bounds. The factor of 8
    covers the sums in which a flip's terms cancel.
    """
    if obstacle(program):
        return math.inf
    degree = int((graph.degree + graph.loops).max()) + budget
    norm = 0.0 if graph.x is None else float(graph.x.double().norm(dim=1).max())
    drift = Drift(
        replace(program, roles=dict.fromkeys(program.weights, "W")), Population(norm, graph.num_nodes, degree)
    )
    terms = max(program.widths) + graph.num_nodes + len(program.ops)
    radii = [[8 * terms * 2.0**-24 * float(program.weights[name].norm())] for name in drift.names]
    return math.sqrt(2) * float(drift(torch.tensor(radii, dtype=torch.float64))) if radii else math.inf


class Screen:
    """Proved margins of one graph under sets of several flips."""

    def __init__(self, program: Program, graph: Graphs, threshold: float) -> None:
        self.program, self.graph, self.threshold = program, graph, threshold

    @cached_property
    def _exact(self) -> ComposedEvaluator:
        return ComposedEvaluator(self.program, self.graph)

    @cached_property
    def _rough(self) -> ComposedEvaluator:
        weights = {name: weight.float() for name, weight in self.program.weights.items()}
        return ComposedEvaluator(replace(self.program, weights=weights, dtype=torch.float32), self.graph)

    def _margins(self, logits: Tensor) -> Tensor:
        return proved(margins(logits, self.graph.y.expand(len(logits))).double())

    def bounds(self, flips: Tensor) -> Tensor:
        if self.graph.num_nodes < _SMALL or not _float32_is_exact_enough(flips.device):
            return self._margins(self._exact.logits(flips))
        error = rounding_error(self.program, self.graph, flips.size(1))
        clean = float(self._margins(self.program.logits(self.graph)))
        if not 4 * error < clean - self.threshold:
            return self._margins(self._exact.logits(flips))
        rough = self._margins(self._rough.logits(flips))
        near = ((rough - error <= self.threshold) | (rough == rough.min())).nonzero()[:, 0]
        exact = FlipEvaluator(self.program, self.graph).logits(near * 0, flips[near])
        return (rough - error).index_copy(0, near, self._margins(exact))
