"""The steps of a program. Each reads earlier values by position and yields a ``[rows, width]`` value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_bound.program.activations import SMOOTH, Activation, Rectifier
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.pattern import Pattern
from pyg_bound.program.segments import take
from pyg_bound.program.wiring import Wiring

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Op:
    inputs: tuple[int, ...]

    @property
    def block(self) -> str | None:
        """The name of the block that this step reads."""
        return getattr(self, "weight", None)


@dataclass(frozen=True)
class Source(Op):
    """A value read from the graph."""

    def read(self, graphs: Graphs, weights: Weights, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Input(Source):
    """The features (which alone the attacker moves), a column of ones, or another attribute."""

    kind: Literal["x", "ones", "node", "edge", "graph"]
    name: str = ""

    def read(self, graphs: Graphs, weights: Weights, dtype: torch.dtype) -> Tensor:
        if self.kind == "ones":
            return torch.ones(graphs.num_nodes, 1, dtype=dtype, device=graphs.device)
        value = graphs.features if self.kind == "x" else getattr(graphs, f"{self.kind}_attrs")[self.name]
        return (value if value.dim() > 1 else value[:, None]).to(dtype)


@dataclass(frozen=True)
class Lookup(Source):
    """The rows of a table that one column of integer features names."""

    weight: str
    column: int

    def read(self, graphs: Graphs, weights: Weights, dtype: torch.dtype) -> Tensor:
        return take(weights[self.weight], graphs.features[:, self.column].long())


@dataclass(frozen=True)
class RowOp(Op):
    """A step that treats each row on its own."""

    def apply(self, inputs: Sequence[Tensor], weights: Weights) -> Tensor:
        raise NotImplementedError

    def consume(self, inputs: Sequence[Tensor], weights: Weights) -> Tensor:
        """The same, where the inputs may be overwritten."""
        return self.apply(inputs, weights)


@dataclass(frozen=True)
class Linear(RowOp):
    """A matrix product. With the layout ``heads``, row h of the block scores the h-th slice of the input."""

    weight: str
    layout: Literal["out_in", "in_out", "heads"] = "out_in"

    def matrix(self, weights: Weights) -> Tensor:
        """``[in, out]``."""
        block = weights[self.weight]
        if self.layout == "heads":
            return torch.block_diag(*block.flatten(0, -2)).T
        return block.T if self.layout == "out_in" else block

    def apply(self, inputs: Sequence[Tensor], weights: Weights) -> Tensor:
        return inputs[0] @ self.matrix(weights)


@dataclass(frozen=True)
class Scale(RowOp):
    """Multiplies by one number, or by one for each channel."""

    weight: str

    def factor(self, weights: Weights) -> Tensor:
        return weights[self.weight].reshape(-1)

    def apply(self, inputs: Sequence[Tensor], weights: Weights) -> Tensor:
        return inputs[0] * self.factor(weights)


@dataclass(frozen=True)
class Shift(RowOp):
    """Adds one number, or one for each channel."""

    weight: str

    def apply(self, inputs: Sequence[Tensor], weights: Weights) -> Tensor:
        return inputs[0] + weights[self.weight].reshape(-1)

    def consume(self, inputs: Sequence[Tensor], weights: Weights) -> Tensor:
        return inputs[0].add_(weights[self.weight].reshape(-1))


@dataclass(frozen=True)
class Add(RowOp):
    def apply(self, inputs: Sequence[Tensor], weights: Weights) -> Tensor:
        return reduce(torch.add, inputs)


@dataclass(frozen=True)
class Concat(RowOp):
    def apply(self, inputs: Sequence[Tensor], weights: Weights) -> Tensor:
        return torch.cat(list(inputs), dim=1)


@dataclass(frozen=True)
class Activate(RowOp):
    """``relu``, whose leak is the block ``weight`` if there is one, or a function in ``SMOOTH``."""

    name: str
    setting: float = 0.0
    weight: str | None = None

    def function(self, weights: Weights) -> Activation:
        if self.name == "relu":
            return Rectifier(None if self.weight is None else weights[self.weight].reshape(-1))
        return SMOOTH[self.name](self.setting)

    def apply(self, inputs: Sequence[Tensor], weights: Weights) -> Tensor:
        return self.function(weights)(inputs[0])

    def consume(self, inputs: Sequence[Tensor], weights: Weights) -> Tensor:
        return inputs[0].relu_() if self.name == "relu" and self.weight is None else self.apply(inputs, weights)


@dataclass(frozen=True)
class WiredOp(Op):
    """A step that combines the rows which its wiring connects."""

    wiring: Wiring

    def combine(self, inputs: Sequence[Tensor], pattern: Pattern) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Mix(WiredOp):
    """A weighted sum of rows: propagation, or sum and mean pooling."""

    def combine(self, inputs: Sequence[Tensor], pattern: Pattern) -> Tensor:
        return pattern @ inputs[0]


@dataclass(frozen=True)
class Select(WiredOp):
    """The channelwise maximum or lower median of rows, and 0 of none."""

    statistic: Literal["max", "median"]

    def combine(self, inputs: Sequence[Tensor], pattern: Pattern) -> Tensor:
        entries = take(inputs[0], pattern.source)
        if pattern.presence is not None:
            return self._relaxed(entries, pattern, pattern.presence[:, None])
        return pattern.largest(entries) if self.statistic == "max" else pattern.median(entries)

    def _relaxed(self, entries: Tensor, pattern: Pattern, presence: Tensor) -> Tensor:
        """The statistic of the edges that are at least half there, with the gradient of their mean."""
        there = presence[:, 0] >= 0.5
        shape = (pattern.num_targets, len(entries))
        hard = Pattern.from_entries(pattern.target[there], there.nonzero()[:, 0], pattern.weight[there], shape)
        mean = pattern.total(entries.detach() * presence) / pattern.total(presence).clamp(min=1)
        return self.combine([entries], hard) + (mean - mean.detach())


@dataclass(frozen=True)
class Attend(WiredOp):
    """GAT's aggregation of values ``[nodes, heads · channels]`` by source and target scores ``[nodes, heads]``."""

    leak: float

    def combine(self, inputs: Sequence[Tensor], pattern: Pattern) -> Tensor:
        values, source, target = inputs
        scores = F.leaky_relu(take(source, pattern.source) + take(target, pattern.target), self.leak)
        shares = pattern.softmax(scores).repeat_interleave(values.size(1) // source.size(1), dim=1)
        return pattern.total(shares * take(values, pattern.source))


def is_propagation(op: Op) -> TypeGuard[WiredOp]:
    """The step runs along the edges."""
    return isinstance(op, WiredOp) and op.wiring.kind != "pool"
