"""Rounding for print."""

import math


def rounded_up(bound: float, digits: int = 3) -> float:
    """An upper bound is rounded up, so that the printed figure still holds."""
    return math.ceil(round(bound * 10**digits, 9)) / 10**digits
