"""What the attacker may do."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real


@dataclass(frozen=True)
class Threat:
    """The attacker moves each node's features and toggles edges. Nodes stay.

    Args:
        eps: Largest ℓ2 distance that each node's feature row may move. Nothing is clipped.
        flips: How many unordered pairs of distinct nodes may be toggled: a count, a share of each
            graph's undirected edges such as ``"5%"`` (rounded up), or ``"any"``.
    """

    eps: float = 0.0
    flips: int | str = 0

    def __post_init__(self) -> None:
        if isinstance(self.eps, bool) or not isinstance(self.eps, float | Real) or not 0 <= self.eps < math.inf:
            raise ValueError(f"eps must be a finite number and not negative, not {self.eps!r}")
        object.__setattr__(self, "eps", float(self.eps))
        flips = self.flips
        if isinstance(flips, Integral) and not isinstance(flips, bool) and int(flips) >= 0:
            object.__setattr__(self, "flips", int(flips))
        elif not isinstance(flips, str) or not re.fullmatch(r"any|[0-9]+(\.[0-9]+)?%", flips):
            raise ValueError(f"flips must be a count from 0 up, a share such as '5%', or 'any', not {flips!r}")

    def budget(self, num_nodes: int, num_edges: int) -> int:
        """The flips allowed in a graph with that many nodes and undirected edges, self-loops aside."""
        pairs = num_nodes * (num_nodes - 1) // 2
        if isinstance(self.flips, int):
            return min(self.flips, pairs)
        if self.flips == "any":
            return pairs
        return min(math.ceil(Fraction(self.flips[:-1]) * num_edges / 100), pairs)

    def __str__(self) -> str:
        parts = [f"eps = {self.eps:g}"] if self.eps else []
        if self.flips == "any":
            parts.append("any adjacency")
        elif isinstance(self.flips, str):
            parts.append(f"flips of {self.flips} of the edges")
        elif self.flips:
            parts.append(f"{self.flips} edge flip{'s' * (self.flips > 1)}")
        return " and ".join(parts) or "no attack"
