"""How hard the verifier tries, counted in work so that results repeat."""

from dataclasses import dataclass

from pyg_bound.errors import unknown_name


@dataclass(frozen=True)
class Effort:
    """Work allowed for each graph. When it runs out the graph counts as not robust.

    Args:
        cone_rows: Rows that back-substitution may visit, per node and layer. 0 turns it off.
        slope_steps: Gradient steps on the relaxation's slopes.
        candidates: Work for the search over flips, in exact evaluations of one flip set.
    """

    cone_rows: int
    slope_steps: int
    candidates: int

    @staticmethod
    def resolve(effort: "str | Effort") -> "Effort":
        if isinstance(effort, Effort):
            return effort
        if effort not in _LEVELS:
            raise unknown_name("effort", effort, _LEVELS)
        return _LEVELS[effort]


_LEVELS = {
    "fast": Effort(cone_rows=0, slope_steps=0, candidates=0),
    "default": Effort(cone_rows=4_000, slope_steps=12, candidates=600_000),
    "thorough": Effort(cone_rows=100_000, slope_steps=60, candidates=100_000_000),
}
