"""Rules for the torch functions that act on each row: layers and changes of shape.

A rule takes the call, then the function's own arguments with symbols in place of tensors.
"""

from typing import Any

import torch

from pyg_bound.lowering.builder import Builder
from pyg_bound.lowering.conversions import Call, as_factor, as_value, expect, filled, rowwise, shifted
from pyg_bound.lowering.registry import FUNCTIONS, function_rule
from pyg_bound.lowering.symbols import (
    Categories,
    Constant,
    Endpoint,
    Fill,
    Membership,
    Stack,
    Unsupported,
    Value,
)
from pyg_bound.program.ops import Input, Linear


@function_rule("view", "reshape", "squeeze", "unsqueeze", "flatten", "view_as", "reshape_as")
@function_rule("clone", "detach", "contiguous", "requires_grad", "cpu", "cuda", "pos")
@function_rule("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int")
def _same_numbers(call: Call, input: Any, *args: Any, **kwargs: Any) -> Any:
    # The recorder checks that rows and columns stay where they were.
    if call.result.dtype == torch.bool or isinstance(input, Stack):
        raise Unsupported("")
    if isinstance(input, Fill):
        return filled(input.number, call.result)
    if call.first.is_floating_point() and not call.result.is_floating_point():
        if (columns := _feature_columns(call.builder, input)) is not None:
            return Categories(columns)
        raise Unsupported("rounds a value to integers")
    if call.result.dtype != call.first.dtype and call.result.dtype not in (torch.float64, torch.int64, torch.int32):
        raise Unsupported("")
    return as_value(call.builder, input) if isinstance(input, Categories) and call.result.is_floating_point() else input


def _feature_columns(builder: Builder, symbol: Any) -> tuple[int, ...] | None:
    """The columns of ``x`` that the symbol is a plain copy of."""
    op = builder.op(symbol) if isinstance(symbol, Value) else None
    if isinstance(op, Linear) and op.layout == "out_in" and builder.ops[op.inputs[0]] == Input((), "x"):
        matrix = builder.constants[op.weight]
        columns = matrix.value.argmax(1)
        is_selection = torch.equal(matrix.value, torch.eye(matrix.value.size(1)).to(matrix.value)[columns])
        return tuple(columns.tolist()) if is_selection and not matrix.trained else None
    return tuple(range(builder.width(symbol))) if op == Input((), "x") else None


@function_rule("expand", "expand_as", "repeat")
def _expand(call: Call, input: Any, *args: Any) -> Any:
    if not isinstance(input, Endpoint | Membership) or len(call.first) != len(call.result):
        raise Unsupported("")
    return input


@function_rule("dropout", "alpha_dropout", "dropout1d", "feature_alpha_dropout")
def _dropout(call: Call, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if training and p > 0:
        raise Unsupported("has dropout that is still active in eval mode", "pass training=self.training")
    return input


@function_rule("linear")
def _linear(call: Call, input: Any, weight: Any, bias: Any = None) -> Any:
    product = multiply_matrix(call.builder, input, weight, "out_in")
    return shifted(call.builder, product, None if bias is None else _factor(bias))


@function_rule("matmul", "mm")
def _matmul(call: Call, input: Any, other: Any) -> Any:
    return multiply_matrix(call.builder, input, other, "in_out")


def multiply_matrix(builder: Builder, input: Any, weight: Any, layout: Any) -> Any:
    if not isinstance(weight, Constant):
        raise Unsupported("multiplies by a matrix that depends on the graph")
    if weight.value.dim() == 1:
        weight, layout = builder.derive("row", lambda vector: vector[None], weight), "out_in"
    return rowwise(builder, input, lambda value: builder.linear(value, weight, layout), linear=True)


def _factor(symbol: Any) -> Constant | float:
    factor = as_factor(symbol)
    if factor is None:
        raise Unsupported("")
    return factor


@function_rule("addmm")
def _addmm(call: Call, input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = FUNCTIONS["mul"](call, _matmul(call, mat1, mat2), alpha)
    return FUNCTIONS["add"](call, product, input, alpha=beta)


@function_rule("batch_norm")
def _batch_norm(
    call: Call,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training or running_mean is None:
        cause = "uses batch statistics in eval mode, so graphs influence each other"
        raise Unsupported(cause, "use track_running_stats=True")
    if call.first.dim() != 2:
        raise Unsupported("")
    builder = call.builder
    mean, variance = expect(running_mean, Constant), expect(running_var, Constant)
    gain = builder.fixed(1.0) if weight is None else expect(weight, Constant)
    offset = builder.fixed(0.0) if bias is None else expect(bias, Constant)
    path = mean.label.removesuffix("running_mean")
    scale = builder.derive(f"fold {eps}", lambda g, v: g * (v + eps).rsqrt(), gain, variance, label=f"{path}scale")
    shift = builder.derive("fold", lambda b, m, s: b - m * s, offset, mean, scale, label=f"{path}shift")
    return shifted(builder, rowwise(builder, input, lambda v: builder.scale(v, scale), linear=True), shift)


@function_rule("embedding")
def _embedding(call: Call, input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, **_: Any) -> Value:
    if max_norm is not None or not isinstance(input, Categories) or len(input.columns) != 1:
        raise Unsupported("embeds something other than one column of x, or has a max_norm")
    return call.builder.lookup(expect(weight, Constant), input.columns[0])


@function_rule("one_hot")
def _one_hot(call: Call, input: Any, num_classes: int = -1) -> Value:
    if num_classes < 0:
        raise Unsupported("lets the batch decide the number of classes", "pass num_classes")
    return _embedding(call, input, call.builder.fixed(torch.eye(num_classes, dtype=torch.float64)))
