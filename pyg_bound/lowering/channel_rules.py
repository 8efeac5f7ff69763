"""Rules that join, split and reduce the channels of values."""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from pyg_bound.lowering.conversions import Call, as_value
from pyg_bound.lowering.registry import FUNCTIONS, function_rule
from pyg_bound.lowering.symbols import (
    Fill,
    GraphCount,
    Membership,
    Stack,
    Unsupported,
    Value,
)
from pyg_bound.lowering.value_rules import multiply_matrix


@function_rule("cat", "concat", "concatenate")
def _cat(call: Call, tensors: Any, dim: int = 0, axis: int | None = None) -> Value:
    if not call.is_last_dim(dim if axis is None else axis, call.result.dim()):
        raise Unsupported("concatenates rows")
    return call.builder.concat([as_value(call.builder, symbol) for symbol in tensors])


@function_rule("hstack", "column_stack")
def _hstack(call: Call, tensors: Any) -> Value:
    return _cat(call, tensors, 1)


@function_rule("chunk", "split")
def _split(call: Call, input: Any, pieces: Any, dim: int = 0) -> tuple[Value, ...]:
    if not call.is_last_dim(dim, call.first.dim()):
        raise Unsupported("splits rows")
    value = as_value(call.builder, input)
    columns = torch.arange(call.builder.width(value)).split([piece.size(-1) for piece in call.result])
    return tuple(call.builder.columns(value, index) for index in columns)


@function_rule("stack")
def _stack(call: Call, tensors: Any, dim: int = 0) -> Stack:
    return Stack(tuple(as_value(call.builder, symbol) for symbol in tensors), dim % call.result.dim())


@function_rule("maximum")
def _maximum(call: Call, input: Any, other: Any) -> Value:
    for value, floor in ((input, other), (other, input)):
        if isinstance(floor, Fill):
            return FUNCTIONS["clamp"](call, value, floor)
    return call.builder.maximum(as_value(call.builder, input), as_value(call.builder, other))


def _reduce(name: str, call: Call, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    builder = call.builder
    if name == "max" and isinstance(input, Membership) and dim is None:
        return GraphCount()
    if name == "max" and isinstance(dim, Value | Fill):
        return _maximum(call, input, dim)
    rank = call.first.dim()
    if isinstance(input, Stack) and isinstance(dim, int) and dim % rank == input.dim:
        if name == "max":
            largest = reduce(builder.maximum, input.values)
            return largest if isinstance(call.result, Tensor) else (largest, None)
        return builder.scale(builder.add(input.values), 1 / len(input.values) if name == "mean" else 1)
    if name != "max" and call.is_last_dim(dim, rank):
        width = call.first.size(-1)
        row = builder.fixed(torch.full((1, width), 1 / width if name == "mean" else 1.0, dtype=torch.float64))
        return multiply_matrix(builder, input, row, "out_in")
    if dim is None or dim in (0, -rank):
        raise Unsupported("reduces over all graphs of a batch", "pool with global_mean_pool(x, batch) or the like")
    raise Unsupported("")


FUNCTIONS.update({name: partial(_reduce, name) for name in ("sum", "mean", "max")}, amax=partial(_reduce, "max"))
