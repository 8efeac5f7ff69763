"""Rules for activations, and for the softmax or sigmoid that may end a model."""

from functools import partial
from typing import Any

from pyg_bound.lowering.conversions import Call, as_value, number, rowwise
from pyg_bound.lowering.registry import FUNCTIONS, function_rule
from pyg_bound.lowering.symbols import (
    Constant,
    Head,
    Unsupported,
    Value,
)
from pyg_bound.program.ops import Activate

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _activate(call: Call, input: Any, name: str, setting: float = 0.0, leak: Any = None) -> Any:
    return rowwise(call.builder, input, lambda value: call.builder.activate(value, name, setting, leak))


def _plain_activation(name: str, call: Call, input: Any, inplace: bool = False) -> Any:
    return _activate(call, input, name)


FUNCTIONS.update({name: partial(_plain_activation, name) for name in ("relu", "tanh", "sigmoid", "silu")})
FUNCTIONS["special_expit"] = FUNCTIONS["sigmoid"]


@function_rule("leaky_relu")
def _leaky_relu(call: Call, input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    return _activate(call, input, "relu", leak=number(negative_slope))


@function_rule("prelu")
def _prelu(call: Call, input: Any, weight: Any) -> Any:
    return _activate(call, input, "relu", leak=weight if isinstance(weight, Constant) else number(weight))


@function_rule("abs")
def _abs(call: Call, input: Any) -> Any:
    return _activate(call, input, "relu", leak=-1.0)


@function_rule("elu")
def _elu(call: Call, input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    return _activate(call, input, "elu", number(alpha))


@function_rule("selu")
def _selu(call: Call, input: Any, inplace: bool = False) -> Any:
    return FUNCTIONS["mul"](call, _elu(call, input, _SELU_ALPHA), _SELU_SCALE)


@function_rule("celu")
def _celu(call: Call, input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    if number(alpha) <= 0:
        raise Unsupported("")
    return FUNCTIONS["mul"](call, _elu(call, FUNCTIONS["div"](call, input, alpha)), alpha)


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
    op = call.builder.op(input) if isinstance(input, Value) else None
    if isinstance(op, Activate) and op.name == "sigmoid" and call.builder.width(input) == 1:
        input = Head(Value(op.inputs[0]), log=False)
    if not isinstance(input, Head) or input.log == log:
        raise Unsupported("")
    return Head(input.logits, log)


@function_rule("log_sigmoid")
def _log_sigmoid(call: Call, input: Any) -> Any:
    if isinstance(input, Value) and (call.builder.width(input), call.builder.level(input)) == (1, "graph"):
        return Head(input, log=True)
    return FUNCTIONS["neg"](call, _softplus(call, FUNCTIONS["neg"](call, input)))


FUNCTIONS.update(exp=partial(_change_head, False), log=partial(_change_head, True))
