"""Rules that limit a value, or mend a degree factor at isolated nodes."""

import math
from dataclasses import replace
from typing import Any

from pyg_bound.lowering.conversions import (
    Call,
    expect,
    number,
    rowwise,
    single_degree,
)
from pyg_bound.lowering.registry import function_rule
from pyg_bound.lowering.symbols import (
    GraphSizes,
    IsolatedMask,
    NodeScalar,
    Unsupported,
    Value,
)


@function_rule("clamp", "clip", "clamp_min")
def _clamp(call: Call, input: Any, min: Any = None, max: Any = None) -> Any:
    builder = call.builder
    if isinstance(input, GraphSizes | NodeScalar):
        if max is not None or not 0 <= number(min) <= 1:
            raise Unsupported("")
        if isinstance(input, GraphSizes):
            return input
        degree = single_degree(input)
        if degree.edges.weight or (degree.power, degree.shift, degree.at_zero) != (1, 0, 0):
            raise Unsupported("")
        return NodeScalar((replace(degree, at_zero=number(min)),))

    def at_least(value: Value, floor: float) -> Value:
        return builder.shift(builder.activate(builder.shift(value, -floor), "relu"), floor)

    def clamped(value: Value) -> Value:
        value = value if min is None else at_least(value, number(min))
        return value if max is None else builder.scale(at_least(builder.scale(value, -1), -number(max)), -1)

    if any(limit is not None and not math.isfinite(number(limit)) for limit in (min, max)):
        raise Unsupported("")
    return rowwise(builder, input, clamped)


@function_rule("hardtanh")
def _hardtanh(call: Call, input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    return _clamp(call, input, min_val, max_val)


@function_rule("relu6")
def _relu6(call: Call, input: Any, inplace: bool = False) -> Any:
    return _clamp(call, input, 0, 6)


@function_rule("eq")
def _eq(call: Call, input: Any, other: Any) -> IsolatedMask:
    degree = single_degree(input)
    if number(other) not in (0, math.inf) or degree.at_zero != number(other):
        raise Unsupported("")
    return IsolatedMask(degree)


@function_rule("isinf", "isposinf")
def _isinf(call: Call, input: Any) -> IsolatedMask:
    return _eq(call, input, math.inf)


@function_rule("masked_fill", "setitem")
def _masked_fill(call: Call, input: Any, mask: Any, value: Any) -> NodeScalar:
    degree, isolated = single_degree(input), expect(mask, IsolatedMask).degree
    if (degree.edges, degree.shift) != (isolated.edges, isolated.shift) or number(value) < 0:
        raise Unsupported("")
    return NodeScalar((replace(degree, at_zero=number(value)),))
