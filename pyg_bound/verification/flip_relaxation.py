"""A lower bound on the margin under a few flips that charges each flip its own cost."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.influence import FlipCosts, flip_costs, pair_tiles
from pyg_bound.program.intervals import Interval
from pyg_bound.program.ops import Mix, Select, is_propagation
from pyg_bound.program.program import Program
from pyg_bound.program.segments import segment_sum
from pyg_bound.verification.features import radii, rival_bounds
from pyg_bound.verification.relaxation import Relaxation
from pyg_bound.verification.rewired import flipped_range
from pyg_bound.verification.secants import interval_gradients, interval_step


@dataclass(frozen=True)
class FlipRelaxation:
    """With up to ``budget`` flips, each lead over a rival is at least ``base`` plus those flips' costs."""

    graphs: Graphs
    budget: int
    base: Tensor
    costs: FlipCosts | None

    @staticmethod
    def trivial(graphs: Graphs, budget: int) -> "FlipRelaxation":
        """Proves nothing, so that every flip is tried."""
        return FlipRelaxation(graphs, budget, graphs.y.double()[:, None] - torch.inf, None)

    def worst_costs(self) -> Tensor:
        """``[graphs, rivals, budget]``: the most harmful flips in order, and 0 for those that cannot harm."""
        worst = self.base.new_zeros(*self.base.shape, self.budget)
        for tile in pair_tiles(self.graphs, self.costs, self.graphs.indices):
            costs = torch.cat([worst[tile.graphs], tile.costs.flatten(2).expand(-1, self.base.size(1), -1)], 2)
            worst = worst.index_copy(0, tile.graphs, costs.topk(self.budget, largest=False).values)
        return worst


def relax_flips(
    program: Program, graphs: Graphs, eps: float, budget: int, known: Tensor | None = None
) -> FlipRelaxation:
    """Differentiable. ``known`` is a bound on each graph's margin without flips that is already proved."""
    relaxation = Relaxation(program, graphs, radii(eps, program, graphs))
    base = rival_bounds(relaxation)
    base = base if known is None else torch.fmax(base, known[:, None])
    spans: dict[int, Interval] = {}

    def span(index: int) -> Interval:
        for earlier in range(len(spans), index + 1):
            op = program.ops[earlier]
            if not program.follows_edges[earlier]:
                spans[earlier] = relaxation.span(earlier)
            elif is_propagation(op):
                spans[earlier] = flipped_range(op, graphs, spans[op.inputs[0]], budget)
            else:
                spans[earlier] = interval_step(program, graphs, op, [spans[source] for source in op.inputs])
        return spans[index]

    parts = []
    for index, op, gradient in interval_gradients(program, graphs, relaxation.span, span, follow_edges=True):
        if isinstance(op, Mix):
            parts.append(flip_costs(op.wiring, graphs, gradient, span(op.inputs[0]), budget))
            continue
        loss = (gradient.magnitude * 2 * span(index).radius[:, None]).sum(2)
        if isinstance(op, Select):
            parts.append(FlipCosts.at_endpoints(graphs, -loss, -loss))
        else:
            # Attention also shifts when a neighbour's value does, so every node pays, flipped or not.
            base = base - segment_sum(loss, graphs.batch, len(graphs))
    return FlipRelaxation(graphs, budget, base, FlipCosts.total(parts) if parts else None)
