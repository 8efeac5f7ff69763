"""Rules for the torch functions that act on each row: layers, activations and changes of shape.

A rule takes the call, then the function's own arguments with symbols in place of tensors.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from pyg_bound.lowering.builder import Builder
from pyg_bound.lowering.conversions import as_factor, as_value, expect, filled, number, rowwise, shifted
from pyg_bound.lowering.registry import FUNCTIONS, function_rule
from pyg_bound.lowering.symbols import (
    Categories,
    Constant,
    Endpoint,
    Fill,
    GraphCount,
    Head,
    Membership,
    Stack,
    Unsupported,
    Value,
)
from pyg_bound.program.ops import Input


@dataclass(frozen=True)
class Call:
    """One recorded call: the program so far, and the real first argument and result."""

    builder: Builder
    first: Any
    result: Any

    def is_last_dim(self, dim: Any, rank: int) -> bool:
        return rank > 1 and dim in (-1, rank - 1)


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
        if isinstance(input, Value) and call.builder.op(input) == Input((), "x"):
            return Categories(tuple(range(call.builder.width(input))))
        raise Unsupported("rounds a value to integers")
    if call.result.dtype != call.first.dtype and call.result.dtype not in (torch.float64, torch.int64, torch.int32):
        raise Unsupported("")
    return as_value(call.builder, input) if isinstance(input, Categories) and call.result.is_floating_point() else input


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
    product = _multiply_matrix(call.builder, input, weight, "out_in")
    return shifted(call.builder, product, None if bias is None else _factor(bias))


@function_rule("matmul", "mm")
def _matmul(call: Call, input: Any, other: Any) -> Any:
    return _multiply_matrix(call.builder, input, other, "in_out")


def _multiply_matrix(builder: Builder, input: Any, weight: Any, layout: Any) -> Any:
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


def _activate(call: Call, input: Any, name: str, setting: float = 0.0, leak: Any = None) -> Any:
    return rowwise(call.builder, input, lambda value: call.builder.activate(value, name, setting, leak))


def _plain_activation(name: str, call: Call, input: Any, inplace: bool = False) -> Any:
    return _activate(call, input, name)


FUNCTIONS.update({name: partial(_plain_activation, name) for name in ("relu", "tanh", "sigmoid", "silu")})


@function_rule("leaky_relu")
def _leaky_relu(call: Call, input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    return _activate(call, input, "relu", leak=number(negative_slope))


@function_rule("prelu")
def _prelu(call: Call, input: Any, weight: Any) -> Any:
    return _activate(call, input, "relu", leak=_factor(weight))


@function_rule("abs")
def _abs(call: Call, input: Any) -> Any:
    return _activate(call, input, "relu", leak=-1.0)


@function_rule("elu")
def _elu(call: Call, input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    return _activate(call, input, "elu", number(alpha))


@function_rule("gelu")
def _gelu(call: Call, input: Any, approximate: str = "none") -> Any:
    return _activate(call, input, "gelu" if approximate == "none" else "gelu_tanh")


@function_rule("softplus")
def _softplus(call: Call, input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    if threshold < 20:
        raise Unsupported("has a threshold below 20, where it jumps")
    return _activate(call, input, "softplus", number(beta))


def _head(log: bool, call: Call, input: Any, dim: int | None = None, *args: Any, **kwargs: Any) -> Head:
    logits = input.logits if isinstance(input, Head) and input.log else as_value(call.builder, input)
    if not call.is_last_dim(1 if dim is None else dim, call.first.dim()) or call.builder.width(logits) == 1:
        raise Unsupported("takes a softmax over something other than the classes")
    return Head(logits, log)


FUNCTIONS.update(softmax=partial(_head, False), log_softmax=partial(_head, True))


def _change_head(log: bool, call: Call, input: Any) -> Head:
    if not isinstance(input, Head) or input.log == log:
        raise Unsupported("")
    return Head(input.logits, log)


FUNCTIONS.update(exp=partial(_change_head, False), log=partial(_change_head, True))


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
    return call.builder.maximum(as_value(call.builder, input), as_value(call.builder, other))


def _reduce(name: str, call: Call, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    builder = call.builder
    if name == "max" and isinstance(input, Membership) and dim is None:
        return GraphCount()
    if name == "max" and isinstance(dim, Value):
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
        return _multiply_matrix(builder, input, row, "out_in")
    if dim is None or dim in (0, -rank):
        raise Unsupported("reduces over all graphs of a batch", "pool with global_mean_pool(x, batch) or the like")
    raise Unsupported("")


FUNCTIONS.update({name: partial(_reduce, name) for name in ("sum", "mean", "max")}, amax=partial(_reduce, "max"))
