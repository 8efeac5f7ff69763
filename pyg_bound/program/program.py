"""A model as a list of ops and named blocks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.ops import Input, Op, RowOp, Source, WiredOp, is_propagation
from pyg_bound.program.wiring import Edges, Level

Reader = Callable[[Mapping[str, Tensor]], Tensor]


@dataclass(frozen=True)
class Block:
    """Numbers that data or training could have set.

    Attributes:
        role: ``U`` for a matrix that reads the raw features without propagation, ``W`` for any other
            matrix, else ``bias``, ``scale``, ``slope``, ``attention`` or ``embedding``.
        spectral_norm: The largest singular value. For a scale or slope, which acts as a diagonal
            matrix, the largest entry.
        uses: How many steps read it. More than one means that it is tied.
    """

    name: str
    role: str
    shape: tuple[int, ...]
    spectral_norm: float
    frobenius_norm: float
    uses: int


@dataclass(frozen=True, eq=False)
class Program:
    """The last op yields each graph's logits, or its one binary logit.

    Attributes:
        widths, levels: Each value's number of columns, and what its rows stand for.
        weights: Every tensor that the ops name.
        roles: The role of each weight that is a block. The others are constants of the architecture.
        readers: Recompute each weight from a model's tensors by path.
    """

    ops: tuple[Op, ...]
    widths: tuple[int, ...]
    levels: tuple[Level, ...]
    weights: Mapping[str, Tensor]
    roles: Mapping[str, str]
    readers: Mapping[str, Reader] = field(repr=False)
    dtype: torch.dtype = torch.float64

    @property
    def num_classes(self) -> int:
        return max(2, self.widths[-1])

    @cached_property
    def wired_ops(self) -> list[WiredOp]:
        return [op for op in self.ops if isinstance(op, WiredOp)]

    @property
    def reads_edges(self) -> bool:
        return self.follows_edges[-1]

    @cached_property
    def follows_edges(self) -> list[bool]:
        """Which values can change with the edges."""
        follows: list[bool] = []
        for op in self.ops:
            follows.append(is_propagation(op) or any(follows[index] for index in op.inputs))
        return follows

    @cached_property
    def last_reader(self) -> dict[int, int]:
        """The last step that reads each value."""
        return {source: index for index, op in enumerate(self.ops) for source in op.inputs}

    def spends_inputs(self, index: int) -> bool:
        return all(self.last_reader[source] == index for source in self.ops[index].inputs)

    @property
    def has_edge_values(self) -> bool:
        """Some value has a row per edge, so that a flip changes its shape."""
        return any(isinstance(level, Edges) for level in self.levels)

    @cached_property
    def edge_attributes(self) -> set[str]:
        read = {op.name for op in self.ops if isinstance(op, Input) and op.kind == "edge"}
        return read.union(*(op.wiring.edge_attributes for op in self.wired_ops))

    @cached_property
    def blocks(self) -> list[Block]:
        return [self._describe(name, role) for name, role in self.roles.items()]

    def _describe(self, name: str, role: str) -> Block:
        value = self.weights[name].detach().double()
        norm = spectral_norm(value, diagonal=role in ("scale", "slope"))
        uses = sum(op.block == name for op in self.ops)
        return Block(name, role, tuple(value.shape), float(norm), float(value.norm()), uses)

    def with_weights(self, weights: Mapping[str, Tensor]) -> "Program":
        return replace(self, weights={**self.weights, **weights})

    def reading(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> "Program":
        """The same program on another copy of the model's tensors, differentiable with respect to them."""
        weights = {name: read(tensors).to(dtype) for name, read in self.readers.items()}
        return replace(self, weights=weights, dtype=dtype)

    def same_as(self, other: "Program") -> bool:
        return self.ops == other.ops and all(
            torch.equal(value.nan_to_num(), other.weights[name].nan_to_num()) for name, value in self.weights.items()
        )

    def step(self, op: Op, inputs: Sequence[Tensor], graphs: Graphs) -> Tensor:
        if isinstance(op, RowOp):
            return op.apply(inputs, self.weights)
        if isinstance(op, WiredOp):
            return op.combine(inputs, op.wiring.pattern(graphs, self.dtype))
        assert isinstance(op, Source)
        return op.read(graphs, self.weights, self.dtype)

    def values(self, graphs: Graphs) -> list[Tensor]:
        values: list[Tensor] = []
        for op in self.ops:
            values.append(self.step(op, [values[i] for i in op.inputs], graphs))
        return values

    def logits(self, graphs: Graphs) -> Tensor:
        """``[graphs, classes]``, before any softmax."""
        return as_logits(self.values(graphs)[-1])


def as_matrix(block: Tensor) -> Tensor:
    return block.flatten(0, -2) if block.dim() > 1 else block.view(1, -1)


def spectral_norm(block: Tensor, diagonal: bool = False) -> Tensor:
    """By SVD, since power iteration errs low."""
    if diagonal or not bool(block.isfinite().all()):
        return block.abs().max()
    return torch.linalg.matrix_norm(as_matrix(block), 2)


def as_logits(output: Tensor) -> Tensor:
    """Reads one binary logit z as the two logits (0, z)."""
    return F.pad(output, (1, 0)) if output.size(1) == 1 else output


def rival_directions(y: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """``[graphs, rivals, width]``: the true class's output less each other class's."""
    if width == 1:
        return (2 * y - 1).to(dtype).view(-1, 1, 1)
    rivals = torch.arange(width - 1, device=y.device).expand(len(y), -1)
    return (F.one_hot(y, width)[:, None] - F.one_hot(rivals + (rivals >= y[:, None]), width)).to(dtype)


def margins(logits: Tensor, y: Tensor) -> Tensor:
    """The true class's logit less the best other."""
    others = logits.scatter(1, y[:, None], -torch.inf)
    return logits.gather(1, y[:, None])[:, 0] - others.amax(1)
