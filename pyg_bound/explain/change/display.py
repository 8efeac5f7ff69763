"""An explanation of a change as text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyg_bound.explain.change.explanation import ChangeExplanation

_MAX_ROWS = 12
_NEGLIGIBLE = 1e-9


def headline(result: "ChangeExplanation") -> str:
    before, after = (logits.softmax(0).max(0) for logits in (result.logits_before, result.logits_after))
    subject = "The graph" if result.node is None else f"Node {result.node}"
    start, end = (f"class {best.indices} ({best.values:.1%})" for best in (before, after))
    return f"{subject} goes from {start} to {end}."


def listed(result: "ChangeExplanation", names: Sequence[Any]) -> list[tuple[str, float, bool]]:
    """The name, effect and selection of the edges that matter most, and then of all else that adds to the change."""
    effects, chosen, kinds = result.effects.tolist(), set(result.selection.index.tolist()), result.kinds
    order = sorted(range(len(effects)), key=lambda row: (row not in chosen, -abs(effects[row])))
    rows, shown = [], min(_MAX_ROWS, sum(row in chosen or abs(effects[row]) > _NEGLIGIBLE for row in order))
    for row in order[:shown]:
        ends = ("→" if result.directed else "–").join(str(names[end]) for end in result.edges[:, row].tolist())
        rows.append((f"{kinds[row]} {ends}", effects[row], row in chosen))
    if rest := order[shown:]:
        rows.append((f"{len(rest)} more", sum(effects[row] for row in rest), False))
    rising, falling = result.contrast
    shares = {"features": result.feature_share, "nodes": result.node_share, "residual": result.residual}
    others = [(name, float(share[rising] - share[falling]), False) for name, share in shares.items()]
    return rows + [row for row in others if abs(row[1]) > _NEGLIGIBLE]


def effect_name(result: "ChangeExplanation") -> str:
    return "logit {} − logit {}".format(*result.contrast)


def describe(result: "ChangeExplanation") -> str:
    rows, selection = listed(result, range(result.num_nodes)), result.selection
    width = max(len(name) for name in ["change", *(row[0] for row in rows)])
    table = [f"{'*' if chosen else ' '} {name:<{width}}  {effect:+.4f}" for name, effect, chosen in rows]
    return "\n".join(
        [
            headline(result),
            f"  {'change':<{width}}  {effect_name(result)}",
            *table,
            f"* {len(selection.index)} of {result.edges.size(1)} changed edges: KL {selection.kl_applied:.2g} when "
            f"applied, {selection.kl_undone:.2g} when undone.",
            f"By {result.method}, with a residual of {result.residual.abs().max():.1g}.",
        ]
    )
