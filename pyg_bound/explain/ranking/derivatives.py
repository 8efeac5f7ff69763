"""A program whose second derivatives are fit for use. Its values and first derivatives stay as they are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyg_bound.program.ops import Activate, Op, Select, Weights, is_propagation
from pyg_bound.program.program import Program

#: A kink is felt over about this share of the size of its row.
_KINK_WIDTH = 0.15


@dataclass(frozen=True)
class _FeltKink(Activate):
    """A rectifier with the second derivative of a softplus, so that an attack can tell where its slope jumps."""

    def apply(self, inputs: Sequence[Tensor], weights: Weights) -> Tensor:
        z = inputs[0].detach()
        width = _KINK_WIDTH * z.abs().mean(1, keepdim=True) + torch.finfo(z.dtype).eps
        share = (z / width).sigmoid()
        jump = 1 if self.weight is None else 1 - weights[self.weight].reshape(-1)
        return super().apply(inputs, weights) + (jump * share * (1 - share) / (2 * width)) * (inputs[0] - z).square()


def twice_differentiable(program: Program, over: str, feel_kinks: bool = False) -> Program:
    if over == "edges" and any(isinstance(op, Select) and is_propagation(op) for op in program.ops):
        raise ValueError(
            "the model takes a maximum, minimum or median over neighbours, which has no derivative "
            "in an edge's weight; use over='nodes'"
        )

    def adapted(op: Op) -> Op:
        return _FeltKink(**vars(op)) if feel_kinks and isinstance(op, Activate) and op.name == "relu" else op

    return replace(program, ops=tuple(map(adapted, program.ops)))
