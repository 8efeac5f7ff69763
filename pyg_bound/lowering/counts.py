"""Sizes that vary from batch to batch, as integers that notice when they are computed with."""

from collections.abc import Callable
from typing import Any

from pyg_bound.program.wiring import Level

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and")


class Count(int):
    """The number of rows at some level. Passing it on as a size is harmless; anything else is reported."""

    level: Level | None
    report: Callable[[Level | None], None]

    def __new__(cls, value: int, level: Level | None, report: Callable[[Level | None], None]) -> "Count":
        count = super().__new__(cls, value)
        count.level, count.report = level, report
        return count

    __hash__ = int.__hash__

    def _always_compares_alike(self, other: Any) -> bool:
        if isinstance(other, Count):
            return self.level is not None and self.level == other.level
        never_empty = self.level in ("node", "graph")
        return not isinstance(other, int | float) or other < 0 or (never_empty and other == 0)

    def __bool__(self) -> bool:
        return self != 0


def _watched(name: str, comparison: bool) -> Callable[..., Any]:
    def method(self: Count, *others: Any) -> Any:
        if name in ("__add__", "__radd__") and type(others[0]) is int and others[0] == 0:
            return self  # PyG sums the sizes of a graph's stores, of which there is one.
        if not (comparison and self._always_compares_alike(*others)):
            self.report(self.level)
        return getattr(int, name)(self, *others)

    return method


for _name in (*_COMPARISONS, *_BINARY, *(f"r{name}" for name in _BINARY), "neg", "float"):
    setattr(Count, f"__{_name}__", _watched(f"__{_name}__", _name in _COMPARISONS))
