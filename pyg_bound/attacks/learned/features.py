"""What a policy sees of each flip, and of the graph that it would be made in."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_bound.attacks.candidates import estimated_costs
from pyg_bound.attacks.learned.choices import Choices
from pyg_bound.lowering import Subject
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.influence import pair_tiles
from pyg_bound.program.segments import segment_sum, take

Feature = Literal["removal", "degree_sum", "degree_gap", "common", "similarity", "pagerank", "gradient"]
Context = Literal["bias", "log_size", "density", "spent"]
FEATURES: tuple[Feature, ...] = get_args(Feature)
CONTEXT: tuple[Context, ...] = get_args(Context)

#: All pairs of one graph are held at once.
MAX_NODES = 2_000
#: Features are refreshed after every flip, so a trajectory ends here.
MAX_FLIPS = 64
_DAMPING, _PAGERANK_STEPS = 0.85, 30


class Block(NamedTuple):
    """Every flip of some graphs of like size. Column c of the table toggles the local nodes ``pairs[c]``."""

    graphs: Tensor
    pairs: Tensor
    choices: Choices


def pair_counts(graphs: Graphs) -> Tensor:
    return graphs.sizes * (graphs.sizes - 1) // 2


def hides_gradient(subject: Subject) -> bool:
    return subject.program is None or subject.program.has_edge_values


@dataclass(frozen=True)
class State:
    """Graphs on their way from ``clean``. Each has a flip left to make."""

    subject: Subject
    clean: Graphs
    current: Graphs
    budget: int

    def select(self, index: Tensor) -> "State":
        return State(self.subject, self.clean.select(index), self.current.select(index), self.budget)

    def after(self, pairs: Tensor) -> "State":
        """With one pair of local nodes toggled in each graph."""
        return State(self.subject, self.clean, self.current.flipped(self.current.indices, pairs[:, None]), self.budget)

    def blocks(self, gradient: bool) -> Iterator[Block]:
        """Without ``gradient``, or where the model has none, that feature is 0."""
        graphs, program = self.current, self.subject.program
        costs, rank = None, _pagerank(graphs)
        if gradient and program is not None and program.reads_edges and not hides_gradient(self.subject):
            costs = estimated_costs(program, graphs)
        # A large graph comes in several tiles, one after another.
        for _, grouped in groupby(pair_tiles(graphs, costs, graphs.indices), lambda tile: int(tile.graphs[0])):
            tiles = list(grouped)
            index, harm = tiles[0].graphs, -torch.cat([tile.costs[:, 0] for tile in tiles], 1).double()
            yield Block(index, *self.select(index)._table(harm, take(rank, graphs.nodes_of(index))))

    def _table(self, harm: Tensor, rank: Tensor) -> tuple[Tensor, Choices]:
        graphs, size = self.current, int(self.current.sizes.max())
        pairs = torch.triu_indices(size, size, 1, device=graphs.device)
        first, second = pairs

        def upper(matrices: Tensor) -> Tensor:
            return matrices.flatten(1).index_select(1, first * matrices.size(2) + second)

        def ends(values: Tensor) -> tuple[Tensor, Tensor]:
            return values.index_select(1, first), values.index_select(1, second)

        adjacency = _adjacency(graphs, size)
        removal = upper(adjacency)
        made = removal != upper(_adjacency(self.clean, size))
        allowed = (second < graphs.sizes[:, None]) & ~made
        x = rank[:, None] * 0 if graphs.x is None else graphs.x.double()
        unit, degrees = _padded(graphs, F.normalize(x), size), ends(adjacency.sum(2))
        features = [
            removal,
            degrees[0] + degrees[1],
            (degrees[0] - degrees[1]).abs(),
            upper(adjacency @ adjacency),
            upper(unit @ unit.mT),
            torch.add(*ends(_padded(graphs, rank, size))),
            _relative(upper(harm).nan_to_num(0, 0, 0), allowed),
        ]
        count = pair_counts(graphs).double()
        spent = made.sum(1) / count.clamp(max=min(self.budget, MAX_FLIPS))
        context = torch.stack([torch.ones_like(count), graphs.sizes.double().log(), removal.sum(1) / count, spent], 1)
        log_weight = torch.zeros_like(removal).masked_fill(~allowed, -torch.inf)
        return pairs.T, Choices(torch.stack(features, 1), log_weight, context, first[:0])


def _padded(graphs: Graphs, values: Tensor, size: int) -> Tensor:
    return values.new_zeros(len(graphs), size, *values.shape[1:]).index_put_((graphs.batch, graphs.local_index), values)


def _adjacency(graphs: Graphs, size: int) -> Tensor:
    dense = torch.zeros(len(graphs), size, size, dtype=torch.float64, device=graphs.device)
    source, target = graphs.local_index[graphs.links]
    return dense.index_put_((take(graphs.batch, graphs.links[0]), source, target), dense.new_ones(()))


def _pagerank(graphs: Graphs) -> Tensor:
    """PageRank times the number of nodes, less what the degree predicts.

    On an undirected graph it nearly repeats the degree, and an expert's two weights would be large and opposed.
    """
    source, target = graphs.links
    share = _DAMPING / take(graphs.degree, source).double()
    rank = share.new_ones(graphs.num_nodes)
    for _ in range(_PAGERANK_STEPS):
        rank = 1 - _DAMPING + segment_sum(share * take(rank, source), target, len(rank))
    mean_degree = segment_sum(graphs.degree.double(), graphs.batch, len(graphs)).clamp(min=1) / graphs.sizes
    return rank - (1 - _DAMPING + _DAMPING * graphs.degree.double() / take(mean_degree, graphs.batch))


def _relative(harm: Tensor, allowed: Tensor) -> Tensor:
    """0 for the average flip and 1 for the most harmful, so that a policy carries over to other graphs and models."""
    harm = harm * allowed
    centred = (harm - harm.sum(1, keepdim=True) / allowed.sum(1, keepdim=True)) * allowed
    best = centred.amax(1, keepdim=True)
    return (centred / best).where(best > 1e-9 * harm.abs().amax(1, keepdim=True), 0)
