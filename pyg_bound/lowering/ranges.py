"""Tells a single output that is a logit from one that cannot change sign, such as a probability."""

from collections.abc import Callable
from math import inf, isnan
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pyg_bound.errors import Fault
from pyg_bound.lowering.precision import RESHAPES, Float64
from pyg_bound.lowering.replica import Replica
from pyg_bound.program.graphs import Graphs

Range = tuple[float, float]

_ANY: Range = (-inf, inf)
_FIXED: dict[str, Range] = {
    **dict.fromkeys(("sigmoid", "hardsigmoid", "softmax", "special_expit", "special_ndtr"), (0, 1)),
    **dict.fromkeys(("relu", "softplus", "exp", "abs", "sqrt", "square", "norm", "bincount"), (0, inf)),
    **dict.fromkeys(("log_softmax", "log_sigmoid"), (-inf, 0)),
    **dict.fromkeys(("tanh", "erf", "softsign"), (-1, 1)),
    **dict.fromkeys(("zeros", "new_zeros", "zeros_like"), (0, 0)),
    **dict.fromkeys(("ones", "new_ones", "ones_like"), (1, 1)),
}
_WITHIN = {"getitem", "select", "narrow", "index_select", "mean", "amax", "amin", "dropout", "expand_as", *RESHAPES}
_SUMS = {"sum", "scatter_add", "scatter_reduce", "index_add"}
_HULLS = {"stack", "cat", "max", "min", "maximum", "minimum", "chunk", "split", "unbind"}


def _hull(numbers: Any) -> Range:
    ends = [0 if isnan(end) else end for end in numbers]
    return min(ends), max(ends)


def _combined(name: str, a: Range, b: Range) -> Range:
    if name in ("add", "sub", "rsub"):
        a, b = (b, a) if name == "rsub" else (a, b)
        return (a[0] + b[0], a[1] + b[1]) if name == "add" else (a[0] - b[1], a[1] - b[0])
    if name != "mul":
        a, b = (b, a) if name == "rdiv" else (a, b)
        b = (1 / b[1], 1 / b[0] if b[0] else inf) if b[0] >= 0 and b[1] > 0 else _ANY
    return _hull(p * q for p in a for q in b)


class _Ranges(Float64):
    """Follows the range that each tensor has whatever the weights and the graph."""

    def __init__(self) -> None:
        super().__init__()
        self._ranges = WeakIdKeyDictionary()

    def of(self, value: Any) -> Range:
        if isinstance(value, list | tuple):
            return _hull(end for item in value for end in self.of(item)) if value else _ANY
        if isinstance(value, Tensor):
            return self._ranges.get(value, _ANY)
        return (value, value) if isinstance(value, int | float) else _ANY

    def run(self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = self._range(name, args or (kwargs.get("input"),), kwargs)
        result = super().run(func, name, args, kwargs)
        for tensor in result if isinstance(result, tuple) else (result,):
            if isinstance(tensor, Tensor):
                self._ranges[tensor] = found
        return result

    def _range(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Range:
        low, high = first = self.of(args[0])
        name = {"truediv": "div", "radd": "add", "rmul": "mul", "rtruediv": "rdiv"}.get(name, name)
        if name in ("add", "sub", "rsub", "mul", "div", "rdiv") and len(args) == 2 and not kwargs:
            return _combined(name, first, self.of(args[1]))
        if name in ("clamp", "clip"):
            limits = {**dict(zip(("min", "max"), args[1:], strict=False)), **kwargs}
            floor, ceiling = self.of(limits.get("min"))[0], self.of(limits.get("max"))[1]
            return min(max(low, floor), ceiling), min(max(high, floor), ceiling)
        if name in _SUMS or name in _HULLS:
            low, high = self.of([arg for arg in args if isinstance(arg, list | tuple) or _is_real(arg)])
            return (low, high) if name in _HULLS else (0 if low >= 0 else -inf, 0 if high <= 0 else inf)
        if name == "log":
            return -inf, 0 if high <= 1 else inf
        return first if name in _WITHIN else _FIXED.get(name, _ANY)


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def output_faults(replica: Replica, example: Graphs) -> list[Fault]:
    """Read as a logit, an output of one sign would always name the same class, and so be certified for it."""
    pair, mode = example.select(example.indices[:1].repeat(2)), _Ranges()
    output = replica.scores(pair, mode)
    low, high = mode.of(output)
    if output.numel() != len(pair) or mode.logits(output, binary=True) is not output or low < 0 < high:
        return []
    cause = "returns one score that never changes sign, so it is no logit, and is not a plain sigmoid of one"
    return [Fault("model", cause, "return the logit, its sigmoid, or one score for each class")]
