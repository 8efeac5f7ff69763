"""The norm recursion: how far the output can drift when every block moves by a given spectral norm."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.program import ops
from pyg_bound.program.program import Program, spectral_norm
from pyg_bound.program.wiring import Degree


@dataclass(frozen=True)
class Population:
    """Limits on every graph that the threat allows.

    Attributes:
        feature_norm: B + ε, the largest norm of a feature row.
        degree: The largest in- or out-degree, counting repeats and the graph's own self-loops.
    """

    feature_norm: float
    num_nodes: int
    degree: int


def obstacle(program: Program) -> str | None:
    """Why the recursion does not cover this program, if it does not."""
    if program.has_edge_values:
        return "the model computes a separate message for each edge"
    extra = [op.name for op in program.ops if isinstance(op, ops.Input) and op.kind not in ("x", "ones")]
    return f"the model reads {extra[0]}, whose size is not bounded" if extra else None


def _largest(factors: tuple[Degree, ...], degree: int) -> float:
    tried = torch.tensor([0, 1, degree], dtype=torch.float64)
    return math.prod(float(factor.of(tried).max()) for factor in factors)


def _gains(op: ops.WiredOp, population: Population) -> tuple[float, float]:
    """What the step can multiply the rms norm and the largest row norm by."""
    wiring = op.wiring
    if wiring.kind == "pool":
        size = population.num_nodes
        gain = math.sqrt(size) if isinstance(op, ops.Select) else 1 if wiring.mean else size
        return gain, gain
    listings = [wiring.edges, *(factor.edges for factor in wiring.source + wiring.target)]
    degree = population.degree + max(1, *(edges.added_loops for edges in listings))
    if isinstance(op, ops.Select):
        return math.sqrt(degree), math.sqrt(degree)
    if wiring.is_normalised:
        return 1, math.sqrt(degree)
    if wiring.is_average:
        return math.sqrt(degree), 1
    gain = degree * _largest(wiring.source + wiring.target_factors, degree)
    return gain, gain


class Drift:
    """D(t), differentiable with respect to the weights. It is exact, not a linearisation.

    Each value carries N, a bound on its norm, and D, a bound on its move, each in two norms: the root mean
    square of its rows' norms, and the largest of them.
    """

    def __init__(self, program: Program, population: Population) -> None:
        self.program, self.population = program, population
        self.names = list(program.roles)
        self._norms: dict[int, Tensor] = {}
        for index, op in enumerate(program.ops):
            if op.block is not None:
                diagonal = isinstance(op, ops.Scale | ops.Activate)
                self._norms[index] = spectral_norm(program.weights[op.block].double(), diagonal).cpu()

    def __call__(self, radii: Tensor) -> Tensor:
        """``[blocks, cases]`` to ``[cases]``."""
        moves = dict(zip(self.names, radii, strict=True))
        values: list[Tensor] = []
        for index, op in enumerate(self.program.ops):
            value = self._step(index, op, [values[source] for source in op.inputs], moves, radii.size(1))
            if isinstance(op, ops.WiredOp):
                rms, row = value.unbind(1)
                rms = row if isinstance(op, ops.Attend) else rms.minimum(row)
                rows = self.population.num_nodes if self.program.levels[index] == "node" else 1
                value = torch.stack([rms, row.minimum(math.sqrt(rows) * rms)], 1)
            values.append(value)
        return values[-1][1, 0]

    def _step(self, index: int, op: ops.Op, inputs: list[Tensor], moves: Mapping[str, Tensor], cases: int) -> Tensor:
        """A value is ``[(N, D), (rms, row), cases]``."""
        zero = torch.zeros(2, cases, dtype=torch.float64)
        norm, move = self._norms.get(index, zero), moves.get(op.block or "", zero)
        size, drift = inputs[0] if inputs else (zero, zero)
        root_width = math.sqrt(self.program.widths[index])
        match op:
            case ops.Input():
                size = zero + (self.population.feature_norm if op.kind == "x" else 1)
            case ops.Lookup():
                size, drift = zero + norm + move, zero + move
            case ops.Linear() | ops.Scale():
                size, drift = (norm + move) * size, norm * drift + move * size
            case ops.Shift():
                copies = root_width if self.program.weights[op.weight].numel() == 1 else 1
                size, drift = size + copies * (norm + move), drift + copies * move
            case ops.Activate(name="relu"):
                size, drift = (norm + move).clamp(min=1) * size, norm.clamp(min=1) * drift + move * size
            case ops.Activate():
                function = op.function(self.program.weights)
                at_zero = abs(float(function(zero.new_zeros(()))))
                size, drift = function.lipschitz * size + at_zero * root_width, function.lipschitz * drift
            case ops.Add():
                return torch.stack(inputs).sum(0)
            case ops.Concat():
                return (torch.stack(inputs).square().sum(0) + torch.finfo(torch.float64).tiny).sqrt()
            case ops.Attend():
                shift = max(1, abs(op.leak)) * (inputs[1][1] + inputs[2][1])
                root_heads = math.sqrt(self.program.widths[op.inputs[1]])
                size, drift = root_heads * size, root_heads * (drift + shift.clamp(max=2) * size)
            case ops.WiredOp():
                return inputs[0] * zero.new_tensor(_gains(op, self.population))[:, None]
        return torch.stack([size, drift])

    def slopes(self) -> Tensor:
        """∂D/∂t at t = 0 for each block, by one-sided differences. D(0) = 0, so nothing cancels."""
        step = 2.0**-100
        return self(step * torch.eye(len(self.names), dtype=torch.float64)) / step
