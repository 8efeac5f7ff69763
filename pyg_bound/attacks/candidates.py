"""Which single flips to try, and their exact margins."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyg_bound.attacks.seeding import mix, uniform
from pyg_bound.lowering import Subject
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.influence import MAX_SCANNED_NODES, FlipCosts, flip_costs, pair_tiles
from pyg_bound.program.intervals import Interval
from pyg_bound.program.local import FlipEvaluator, on_flipped
from pyg_bound.program.ops import Mix, is_propagation
from pyg_bound.program.program import Program, as_logits, margins
from pyg_bound.program.segments import smallest, take
from pyg_bound.program.wiring import Wiring

#: Each candidate's graph, and its pair of local nodes.
Candidates = tuple[Tensor, Tensor]
#: Estimates that differ only in these last bits of a float32 are taken for symmetric flips, and tried once.
_COARSENESS = 2**8
#: How many symmetric copies of each candidate are expected at most.
_REPEATS = 32


def distinct_best(margin: Tensor, origin: Tensor, count: int) -> Tensor:
    """Each graph's best candidates. Equal margins mean the same flips in another order, or symmetric ones."""
    order = smallest(margin, origin, len(margin))
    repeated = (margin[order].float().diff() == 0) & (origin[order].diff() == 0)
    order = torch.cat([order[:1], order[1:][~repeated]])
    return order[smallest(margin[order], origin[order], count)]


def flip_scorer(subject: Subject, graphs: Graphs) -> Callable[[Tensor, Tensor], Tensor]:
    """A function from candidates to their exact margins."""
    if subject.program is None:
        return lambda owner, pairs: on_flipped(graphs, owner, pairs[:, None], lambda g: margins(subject.logits(g), g.y))
    evaluator = FlipEvaluator(subject.program, graphs)
    return lambda owner, pairs: margins(evaluator.logits(owner, pairs[:, None]), take(graphs.y, owner))


def estimated_costs(program: Program, graphs: Graphs) -> FlipCosts:
    """Each flip's effect on the margin: exact in the degrees, and linear in what follows each layer."""
    values: list[Tensor] = []
    layers = {index: op for index, op in enumerate(program.ops) if is_propagation(op)}
    with torch.enable_grad():
        for index, op in enumerate(program.ops):
            value = program.step(op, [values[source] for source in op.inputs], graphs)
            values.append(value.requires_grad_() if index in layers else value)
        gradients = torch.autograd.grad(margins(as_logits(values[-1]), graphs.y).sum(), [values[i] for i in layers])
    parts = []
    for op, gradient in zip(layers.values(), gradients, strict=True):
        # Attention and order statistics are ranked as if they were means.
        wiring = op.wiring if isinstance(op, Mix) else Wiring("neighbours", op.wiring.edges, mean=True)
        sent = Interval.point(values[op.inputs[0]].detach())
        parts.append(flip_costs(wiring, graphs, Interval.point(gradient[:, None]), sent, budget=1))
    return FlipCosts.total(parts)


def promising(subject: Subject, graphs: Graphs, seeds: Tensor, count: int) -> Candidates:
    """Up to ``count`` pairs of each graph by estimated harm, or more at random where there is no estimate."""
    program = subject.program
    if program is None or program.has_edge_values or not program.reads_edges:
        return sampled(graphs, graphs.indices, seeds, 8 * count)
    scanned = graphs.sizes <= MAX_SCANNED_NODES
    found = [sampled(graphs, (~scanned).nonzero()[:, 0], seeds, 8 * count)]
    scores = [torch.arange(len(found[0][0]), device=graphs.device).float()]
    for tile in pair_tiles(graphs, estimated_costs(program, graphs), scanned.nonzero()[:, 0]):
        costs = (tile.costs.flatten(1).float().view(torch.int32) & -_COARSENESS).view(torch.float32)
        limit = costs.topk(min(_REPEATS * count, costs.size(1)), largest=False).values[:, -1:]
        position, flat = (costs <= limit.clamp(max=torch.finfo(costs.dtype).max)).nonzero().T
        kept = distinct_best(costs[position, flat], position, count)
        position, flat = position[kept], flat[kept]
        size = tile.costs.size(3)
        found.append((tile.graphs[position], torch.stack([flat // size + tile.first_row, flat % size], 1)))
        scores.append(costs[position, flat])
    owner, pairs = (torch.cat(parts) for parts in zip(*found, strict=True))
    best = distinct_best(torch.cat(scores), owner, count)
    return owner[best], pairs[best]


def sampled(graphs: Graphs, chosen: Tensor, seeds: Tensor, count: int) -> Candidates:
    """All pairs of each chosen graph that has at most ``count``, else that many random ones, half of them edges."""
    sizes = take(graphs.sizes, chosen)
    small = sizes * (sizes - 1) // 2 <= count
    found = [(chosen[:0], chosen.new_zeros(0, 2))]
    for tile in pair_tiles(graphs, None, chosen[small]):
        position, row, column = tile.costs[:, 0].isfinite().nonzero().T
        found.append((tile.graphs[position], torch.stack([row + tile.first_row, column], 1)))
    owner = chosen[~small].repeat_interleave(count)
    draw = torch.arange(count, device=owner.device).repeat(int((~small).sum()))
    states, sizes = mix(take(seeds, owner), draw), take(graphs.sizes, owner)
    pairs = torch.stack([(uniform(mix(states, end)) * sizes).long() for end in (0, 1)], 1)
    edges = take(graphs.edge_ptr.diff(), owner)
    on_edge = (draw % 2 == 0) & (draw < 2 * edges)
    keys = graphs.edge_keys[(take(graphs.edge_ptr, owner) + (uniform(states) * edges).long())[on_edge]]
    pairs[on_edge] = (
        torch.stack([keys // graphs.num_nodes, keys % graphs.num_nodes], 1) - graphs.ptr[owner[on_edge], None]
    )
    rows = torch.cat([owner[:, None], pairs.sort(1).values], 1)[pairs[:, 0] != pairs[:, 1]].unique(dim=0)
    owner, pairs = (torch.cat(parts) for parts in zip(*found, (rows[:, 0], rows[:, 1:]), strict=True))
    return owner, pairs
