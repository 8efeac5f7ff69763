"""Checks of the settings that the measurement and the training share."""

import math
from numbers import Integral, Real

from pyg_bound.errors import unknown_name

#: The mask of a PyG ``Explanation`` that ranks each kind of item.
MASKS = {"edges": "edge_mask", "nodes": "node_mask"}


def require_items(over: str) -> None:
    if over not in tuple(MASKS):
        raise unknown_name("value of over", over, MASKS)


def require_counts(least: int, **counts: int) -> None:
    for name, value in counts.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or not least <= value < 2**31:
            raise ValueError(f"{name} must be a whole number from {least} up and below 2**31, not {value!r}")


def require_sizes(**sizes: float) -> None:
    for name, value in sizes.items():
        if isinstance(value, bool) or not isinstance(value, float | Real) or not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number and not negative, not {value!r}")
