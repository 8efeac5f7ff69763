"""What each possible flip can do to a linear function of a propagation's output, in low-rank form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.program.dots import Dots
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.intervals import Interval
from pyg_bound.program.segments import expand, offsets, segment_sum, take
from pyg_bound.program.wiring import Wiring, degree_factor

#: Graphs with more nodes have too many pairs to scan.
MAX_SCANNED_NODES = 20_000
_TILE = 2**20
#: Every tile reads all columns, which a thinner one would not repay.
_LEAST_ROWS = 8


@dataclass(frozen=True)
class Tile:
    """Some rows of the pair matrices of some graphs.

    Attributes:
        costs: ``[graphs, directions, rows, nodes]``; +inf off the pairs ``row < column``.
    """

    graphs: Tensor
    first_row: int
    costs: Tensor


@dataclass(frozen=True)
class FlipCosts:
    """A cost for each pair and direction, such that a flip set changes the function by at least their sum.

    Adding (i, j) costs ``left[i]·right[j] + left[j]·right[i]``. Removing it costs the sum of ``removal``
    over the two directed edges, which are listed as in ``graphs.links``.
    """

    left: Tensor
    right: Tensor
    removal: Tensor

    @staticmethod
    def total(parts: Sequence["FlipCosts"]) -> "FlipCosts":
        left, right = torch.cat([part.left for part in parts], 2), torch.cat([part.right for part in parts], 1)
        return FlipCosts(left, right, torch.stack([part.removal for part in parts]).sum(0))

    @staticmethod
    def at_endpoints(graphs: Graphs, adding: Tensor, removing: Tensor) -> "FlipCosts":
        """Costs that each of a flip's two nodes pays, ``[nodes, directions]``."""
        return FlipCosts(adding[..., None], adding.new_ones(len(adding), 1), take(removing, graphs.links[0]))


def pair_tiles(graphs: Graphs, costs: FlipCosts | None, chosen: Tensor) -> Iterator[Tile]:
    """Streams the pairs of the chosen graphs in bounded memory. Without costs every pair has cost 0."""
    sizes = take(graphs.sizes, chosen)
    directions = 1 if costs is None else costs.left.size(1)
    # Padding to a few sizes lets many graphs share one matrix product.
    padded = sizes if bool((sizes == sizes[:1]).all()) else (sizes + 7) // 8 * 8
    for size in padded.unique().tolist():
        for group in chosen[padded == size].split(max(1, _TILE // (directions * size * size))):
            # A power of two, so that padding never changes how a large graph is cut.
            step = max(_LEAST_ROWS, _TILE // (directions << (size - 1).bit_length()))
            scores = _Scores(graphs, costs, group, size)
            for first_row in range(0, size, step):
                yield scores.tile(slice(first_row, min(first_row + step, size)))


class _Scores:
    """The factors of the pair matrices of some graphs, padded to one size."""

    def __init__(self, graphs: Graphs, costs: FlipCosts | None, group: Tensor, size: int) -> None:
        self.costs, self.group, self.sizes = costs, group, take(graphs.sizes, group)
        self.local, start = torch.arange(size, device=graphs.device), take(graphs.ptr, group)
        if costs is None:
            return
        nodes = (start[:, None] + self.local.minimum(self.sizes[:, None] - 1)).flatten()
        self.left = take(costs.left, nodes).unflatten(0, (len(group), size)).transpose(1, 2)
        self.right = take(costs.right, nodes).unflatten(0, (len(group), 1, size))
        counts = graphs.cached("link_ptr", lambda: offsets(segment_sum(graphs.degree, graphs.batch, len(graphs))))
        self.links, self.position, _ = expand(counts, group)
        self.ends = (graphs.links[:, self.links] - take(start, self.position)).sort(0).values

    def tile(self, rows: slice) -> Tile:
        local = self.local
        if self.costs is None:
            scores = local.new_zeros(len(self.group), 1, len(local[rows]), len(local), dtype=torch.float64)
        else:
            scores = self.left[:, :, rows] @ self.right.mT
            scores = scores + (scores.mT if scores.size(2) == len(local) else self.right[:, :, rows] @ self.left.mT)
            inside = (self.ends[0] >= rows.start) & (self.ends[0] < rows.stop)
            where = (self.position[inside], self.ends[0, inside] - rows.start, self.ends[1, inside])
            by_pair = scores.permute(0, 2, 3, 1)
            by_pair.index_put_(where, scores.new_zeros(()))
            by_pair.index_put_(where, take(self.costs.removal, self.links[inside]), accumulate=True)
            scores = scores.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        no_pair = (local <= local[rows, None]) | (local >= self.sizes[:, None, None])
        return Tile(self.group, rows.start, scores.masked_fill(no_pair[:, None], torch.inf))


def flip_costs(wiring: Wiring, graphs: Graphs, coefficient: Interval, values: Interval, budget: int) -> FlipCosts:
    """Bounds ``Σ coefficient · (P′ − P) values`` from below, for every P′ within ``budget`` flips of P.

    P is ``diag(L)·A·diag(R)`` with L and R functions of the degree, so a flip changes one entry of A and
    the factors of its two nodes.

    Args:
        coefficient: ``[nodes, directions, width]``.
        values: ``[nodes, width]``.
    """
    dtype = values.lower.dtype
    steps = torch.arange(-budget, budget + 1, device=graphs.device)
    degrees = wiring.degrees_after(graphs, steps, dtype)
    # Row `budget + t` holds the factors of a node that gains t neighbours.
    target, source = (degree_factor(factors, graphs, degrees) for factors in (wiring.target_factors, wiring.source))
    target_change, source_change = target - target[budget], source - source[budget]
    sender, receiver = graphs.links
    nodes = torch.arange(graphs.num_nodes, device=graphs.device)
    dots, senders = Dots.at(torch.cat([receiver, nodes]), coefficient.lower), torch.cat([sender, nodes])
    products = coefficient.dot(values, lambda weights, rows: dots(take(rows, senders), weights))
    on_link = products.map(lambda tensor: tensor[: len(sender)])
    on_loop = products.map(lambda tensor: tensor[len(sender) :] * wiring.edges.loops(graphs)[:, None])
    values = values.map(lambda tensor: tensor[:, None])

    def summed(terms: Interval, factor: Tensor, other: Tensor, node: Tensor) -> Interval:
        return terms.map(lambda t: segment_sum(t * take(factor, other)[:, None], node, graphs.num_nodes))

    def least(change: Tensor, term: Interval) -> Tensor:
        return (Interval.point(change[..., None]) * term).lower

    # What a node's changed factors do on its existing edges, for each change of its degree.
    node_cost = least(target_change, summed(on_link, source[budget], sender, receiver))
    node_cost = node_cost + least(source_change, summed(on_link, target[budget], receiver, sender))
    node_cost = node_cost + least(target * source - target[budget] * source[budget], on_loop)
    # The product of two neighbours' changes. One flip touches both only by removing their edge.
    both = take(target_change[0], receiver) * take(source_change[0], sender) * (budget == 1)
    if budget > 1:
        cross = summed(Interval.point(on_link.magnitude), source_change.abs().amax(0), sender, receiver).upper
        node_cost = node_cost - target_change.abs()[..., None] * cross
    per_flip = node_cost / steps.abs().clamp(min=1)[:, None, None]
    adding, removing = per_flip[budget + 1 :].amin(0), per_flip[:budget].amin(0)
    if budget > 1:
        # An addition and a removal at one node cancel, so together they may not count as a gain.
        excess = (adding + removing).relu() / 2
        adding, removing = adding - excess, removing - excess

    def over(table: Tensor, rows: slice) -> Interval:
        return Interval.point(table[rows][0]) if budget == 1 else Interval(table[rows].amin(0), table[rows].amax(0))

    gaining, losing = slice(2, None), slice(None, -2)
    left = coefficient.scaled(over(target, gaining).map(lambda tensor: tensor[:, None, None]))
    right = values.scaled(over(source, gaining).map(lambda tensor: tensor[:, None, None]))
    columns = [(left.centre, right.centre)]
    if not right.is_point:
        columns.append((-left.centre.abs(), right.radius))
    if not left.is_point:
        columns.append((-left.radius, right.magnitude))
    lost = (
        over(target, losing)
        .map(lambda t: take(t, receiver))
        .scaled(over(source, losing).map(lambda t: take(t, sender)))
    )
    removal = ((-lost + Interval.point(both)).map(lambda tensor: tensor[:, None]) * on_link).lower
    ends = FlipCosts.at_endpoints(graphs, adding, removing)
    lefts, rights = (
        [ends.left, *(mine for mine, _ in columns)],
        [ends.right, *(theirs[:, 0] for _, theirs in columns)],
    )
    return FlipCosts(torch.cat(lefts, 2), torch.cat(rights, 1), removal + ends.removal)
