"""The range of a propagation's output over every structure that the attacker can reach."""

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.intervals import Interval
from pyg_bound.program.ops import Mix, WiredOp
from pyg_bound.program.segments import take
from pyg_bound.program.wiring import Degree, Edges, Wiring, degree_factor

#: Up to this budget each change of a node's degree is its own case.
_SEPARATE_CASES = 3
_LINKS = Wiring("neighbours", Edges(keep_loops=False))


def _factor_range(factors: tuple[Degree, ...], graphs: Graphs, least: Tensor, most: Tensor) -> Interval:
    """``[nodes, 1]``. Each factor is monotone in the degree from 1 up."""
    product = Interval.point(torch.ones_like(least)[:, None])
    for factor in factors:
        degrees = (least,) if least is most else (least, most, most.minimum(least.clamp(min=1)))
        product = product * Interval.spanning(
            *(degree_factor((factor,), graphs, degree)[:, None] for degree in degrees)
        )
    return product


def _extremes(values: Interval, wiring: Wiring, graphs: Graphs) -> Interval:
    pattern = wiring.pattern(graphs, values.lower.dtype)
    return Interval(
        -pattern.largest(-take(values.lower, pattern.source)), pattern.largest(take(values.upper, pattern.source))
    )


def _graph_hull(values: Interval, graphs: Graphs) -> Interval:
    return _extremes(values, Wiring("pool"), graphs).map(lambda rows: take(rows, graphs.batch))


def any_range(op: WiredOp, graphs: Graphs, values: Interval) -> Interval:
    """Holds for every simple undirected graph on these nodes with the same self-loops."""
    wiring, dtype = op.wiring, values.lower.dtype
    loops = wiring.edges.loops(graphs).to(dtype)[:, None]
    if not isinstance(op, Mix) or wiring.is_average:
        hull = _graph_hull(values, graphs)
        # A node without a loop can be cut off, and then gets 0.
        return hull.hull(values.map(lambda rows: rows * loops.sign()))
    most = (take(graphs.sizes, graphs.batch) - 1).to(dtype)
    none, one = torch.zeros_like(most), most.clamp(max=1)
    own = values.scaled(_factor_range(wiring.target_factors + wiring.source, graphs, none, most)).map(loops.mul)
    sent = values.scaled(_factor_range(wiring.source, graphs, one, most)).with_zero()
    largest = _factor_range(wiring.target_factors, graphs, one, most).upper
    pool = Wiring("pool").pattern(graphs, dtype)
    from_all = sent.map(lambda rows: (take(pool @ rows, graphs.batch) - rows) * largest)
    # Unless the factors fall faster than 1 / degree, a node receives most when all others are neighbours.
    if sum(min(factor.power, 0) for factor in wiring.target_factors) >= -1:
        largest = degree_factor(wiring.target_factors, graphs, most)[:, None]
    return own + from_all.intersect(_graph_hull(sent, graphs).map((largest * most[:, None]).mul))


def flipped_range(op: WiredOp, graphs: Graphs, values: Interval, budget: int) -> Interval:
    """Holds for every graph within ``budget`` flips."""
    if not isinstance(op, Mix):
        return any_range(op, graphs, values)
    wiring, dtype = op.wiring, values.lower.dtype
    degree, most = graphs.degree.to(dtype), (take(graphs.sizes, graphs.batch) - 1).to(dtype)
    loops = wiring.edges.loops(graphs).to(dtype)[:, None]

    def after(change: int) -> Tensor:
        return (degree + change).clamp(min=0).minimum(most)

    # Whoever sends along an edge has at least that edge, before the flips or after them.
    sent = values.scaled(_factor_range(wiring.source, graphs, after(-budget).maximum(most.clamp(max=1)), after(budget)))
    kept = sent.mixed(_LINKS.pattern(graphs, dtype))
    gained = _graph_hull(sent, graphs).with_zero()
    # A removed edge takes back its own end of the interval, not the opposite one.
    lost = -_extremes(sent, _LINKS, graphs).with_zero()
    changes = range(-budget, budget + 1)
    cases = [(change, change) for change in changes] if budget <= _SEPARATE_CASES else [(-budget, budget)]
    result = None
    for low, high in cases:
        least = after(low)
        greatest = least if low == high else after(high)
        total = kept + values.scaled(_factor_range(wiring.source, graphs, least, greatest)).map(loops.mul)
        for term, count in ((gained, (budget + high) // 2), (lost, (budget - low) // 2)):
            total = total + term.map(lambda rows, count=count: rows * count) if count else total  # type: ignore[misc]
        total = total.scaled(_factor_range(wiring.target_factors, graphs, least, greatest))
        result = total if result is None else result.hull(total)
    assert result is not None
    return result.intersect(any_range(op, graphs, values)) if budget > 1 or wiring.is_average else result
