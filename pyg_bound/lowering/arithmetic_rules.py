"""Rules for arithmetic, on values and on the degree factors that normalise messages."""

import math
from dataclasses import replace
from typing import Any

from pyg_bound.lowering.conversions import (
    Call,
    as_edge_scalar,
    as_factor,
    as_number,
    as_value,
    number,
    rowwise,
    shifted,
    single_degree,
)
from pyg_bound.lowering.registry import function_rule
from pyg_bound.lowering.symbols import (
    Constant,
    DegreeScaled,
    EdgeScalar,
    Fill,
    GraphCount,
    GraphSizes,
    Messages,
    NodeScalar,
    Unsupported,
    Value,
)
from pyg_bound.program.ops import Mix
from pyg_bound.program.wiring import Degree, Wiring


@function_rule("add", "radd", "iadd")
def _add(call: Call, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    builder = call.builder
    other = other if alpha == 1 else _mul(call, other, alpha)
    if as_factor(input) is not None and as_factor(other) is None:
        input, other = other, input
    if (offset := as_factor(other)) is not None:
        if isinstance(input, GraphCount):
            return input
        if isinstance(input, Fill) and isinstance(offset, float):
            return Fill(input.number + offset, tuple(call.result.shape))
        if isinstance(input, NodeScalar) and isinstance(offset, float) and offset >= 0:
            degree = single_degree(input)
            if (degree.power, degree.at_zero) == (1, 0):
                return NodeScalar((replace(degree, shift=degree.shift + offset),))
        return shifted(builder, input, offset)
    if isinstance(input, Messages) and isinstance(other, Messages) and input.endpoint == other.endpoint:
        return replace(input, terms=input.terms + other.terms)
    return builder.add([as_value(builder, input), as_value(builder, other)])


@function_rule("sub", "subtract", "isub")
def _sub(call: Call, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return _add(call, input, other, alpha=-number(alpha))


@function_rule("rsub")
def _rsub(call: Call, input: Any, other: Any) -> Any:
    return _sub(call, other, input)


@function_rule("neg", "negative")
def _neg(call: Call, input: Any) -> Any:
    return _mul(call, input, -1)


@function_rule("mul", "multiply", "rmul", "imul")
def _mul(call: Call, input: Any, other: Any) -> Any:
    for left, right in ((input, other), (other, input)):
        if (product := _product(call, left, right)) is not None:
            return product
    raise Unsupported("multiplies two values that both depend on the graph")


def _product(call: Call, left: Any, right: Any) -> Any:
    builder = call.builder
    if isinstance(left, Constant) and isinstance(right, Fill) and call.result.shape != left.value.shape:
        return None  # The product has a row for each node, so it is no constant.
    plain = as_number(right)
    if plain is not None and (scaled := _times_number(call, left, plain)) is not None:
        return scaled
    if (factor := as_factor(right)) is not None and not isinstance(left, Constant | int | float):
        return rowwise(builder, left, lambda value: builder.scale(value, factor), linear=True)
    match left, right:
        case NodeScalar(), NodeScalar():
            return NodeScalar(left.degrees + right.degrees, left.scale * right.scale)
        case Value(), NodeScalar():
            op = builder.op(left)
            if isinstance(op, Mix) and op.wiring.kind == "neighbours":
                if any(math.isinf(d.at_zero) and not (d.shift or d.edges.added_loops) for d in right.degrees):
                    cause = "divides by a degree that is 0 at an isolated node, which gives NaN"
                    raise Unsupported(cause, "divide by degree.clamp(min=1)")
                wiring = replace(op.wiring, target=op.wiring.target + right.degrees)
                return builder.scale(builder.aggregate(Value(op.inputs[0]), wiring), right.scale)
            return DegreeScaled(left, right)
        case EdgeScalar(), _ if weight := as_edge_scalar(builder, right, left.edges.listing):
            return left.times(weight)
        case Messages(), _ if weight := as_edge_scalar(builder, right, left.endpoint.listing):
            return replace(left, terms=tuple((value, mine.times(weight)) for value, mine in left.terms))
    return None


def _times_number(call: Call, symbol: Any, factor: float) -> Any:
    match symbol:
        case int() | float():
            return number(symbol) * factor
        case Fill():
            return replace(symbol, number=symbol.number * factor)
        case Constant():
            return call.builder.derive(f"times {factor}", lambda tensor: tensor * factor, symbol)
        case NodeScalar() | EdgeScalar():
            return replace(symbol, scale=symbol.scale * factor)
    return None


@function_rule("div", "divide", "truediv", "true_divide", "itruediv", "idiv")
def _div(call: Call, input: Any, other: Any) -> Any:
    if isinstance(other, GraphSizes) and isinstance(input, Value):
        op = call.builder.op(input)
        if isinstance(op, Mix) and op.wiring == Wiring("pool"):
            return call.builder.aggregate(Value(op.inputs[0]), op.wiring, "mean")
    return _mul(call, input, _pow(call, other, -1))


@function_rule("rdiv", "rtruediv")
def _rdiv(call: Call, input: Any, other: Any) -> Any:
    return _div(call, other, input)


def _power(base: float, exponent: float) -> float:
    if base < 0 and exponent % 1:
        raise Unsupported("")
    return math.inf if base == 0 and exponent < 0 else base**exponent


@function_rule("pow", "ipow")
def _pow(call: Call, input: Any, exponent: Any) -> Any:
    power = number(exponent)

    def raised(degrees: tuple[Degree, ...]) -> tuple[Degree, ...]:
        return tuple(replace(d, power=d.power * power, at_zero=_power(d.at_zero, power)) for d in degrees)

    match input:
        case int() | float():
            return _power(number(input), power)
        case Fill():
            return replace(input, number=_power(input.number, power))
        case Constant():
            return call.builder.derive(f"power {power}", lambda tensor: tensor**power, input)
        case NodeScalar(degrees, scale):
            return NodeScalar(raised(degrees), _power(scale, power))
        case EdgeScalar(edges, ends, scale) if edges.weight is None:
            return EdgeScalar(edges, (raised(ends[0]), raised(ends[1])), _power(scale, power))
    raise Unsupported("divides by, or takes a power of, a value that depends on the features")


for _name, _exponent in (("sqrt", 0.5), ("rsqrt", -0.5), ("reciprocal", -1.0)):
    function_rule(_name)(lambda call, input, exponent=_exponent: _pow(call, input, exponent))
