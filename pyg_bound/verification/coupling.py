"""A relaxation of ReLU that uses the roundness of the ℓ2 ball.

A unit that hurts when it fires is normally replaced by its chord, which is exact only at the two ends of
its range. To push it there the attacker must turn away from the direction that hurts most, and that has a
price. So each such unit keeps a free slope, is split into its two linear pieces, and borrows a share of
the linear term of each node in its receptive field. Shares that sum to at most 1 per node are sound.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyg_bound.program.activations import Activation, Rectifier
from pyg_bound.program.dots import Dots
from pyg_bound.program.ops import Activate
from pyg_bound.program.segments import segment_sum, take
from pyg_bound.program.wiring import row_owner
from pyg_bound.verification.backward import Rows, rival_leads
from pyg_bound.verification.enclosure import Enclosure
from pyg_bound.verification.gated_norms import norm
from pyg_bound.verification.substitution import Cones, find_cones

#: Cones are kept in memory, so they get a fraction of the allowance for streamed ones, and a cap per graph.
_ALLOWANCE_SHARE = 1 / 4
_MAX_NUMBERS = 2**25


Key = tuple[str, int]


@dataclass(eq=False)
class TunableBound:
    """The leads over rivals as a function of ``parameters``. Any values in [0, 1] give a sound bound."""

    enclosure: Enclosure
    functions: dict[int, Activation]
    parameters: dict[Key, Tensor]
    cones: dict[int, Cones]
    _dots: dict[int, Dots] = field(default_factory=dict)

    @staticmethod
    def start(enclosure: Enclosure, cone_rows: int) -> "TunableBound":
        program, graphs, bound = enclosure.program, enclosure.graphs, TunableBound(enclosure, {}, {}, {})
        rivals, features = program.num_classes - 1, 1 if graphs.x is None else graphs.x.size(1)
        allowance = (_MAX_NUMBERS / features / graphs.sizes.float()).clamp(max=cone_rows * _ALLOWANCE_SHARE) / rivals
        for index, op in enumerate(program.ops):
            if not isinstance(op, Activate) or index not in enclosure.steps:
                continue
            function, span = op.function(program.weights), enclosure.spans[op.inputs[0]]
            bound.functions[index] = function
            # At the chord itself a unit's two pieces tie, and rounding, which varies with the batch, would pick one.
            bound.parameters["slope", index] = (function.default_tuning(span) * (1 - 1e-6))[:, None].repeat(
                1, rivals, 1
            )
            if isinstance(function, Rectifier) and enclosure.node_eps is not None:
                cones = find_cones(enclosure, op.inputs[0], function.is_curved(span), allowance)
                if cones is not None:
                    bound.cones[index] = cones
                    bound.parameters["share", index] = cones.slack.new_full((len(cones.row), rivals), 0.6)
        return bound

    def keeping(self, kept: Tensor) -> tuple["TunableBound", dict[Key, Tensor]]:
        """The bound for the graphs in a mask, and the rows of each parameter that stay."""
        enclosure, levels, cones = self.enclosure, self.enclosure.program.levels, {}
        rows = {("slope", index): enclosure.rows(levels[index], kept) for index in self.functions}
        for index, whole in self.cones.items():
            owners = (take(kept, row_owner(level, enclosure.graphs)) for level in (levels[index], "node"))
            cones[index], rows["share", index] = whole.keeping(*owners)
        parameters = {key: take(parameter, rows[key]) for key, parameter in self.parameters.items()}
        return TunableBound(enclosure.keeping(kept), self.functions, parameters, cones), rows

    def __call__(self) -> Tensor:
        enclosure, harms = self.enclosure, {}

        def lines(index: int, coefficient: Tensor) -> tuple[Tensor, Tensor]:
            function, tuning = self.functions[index], self.parameters["slope", index]
            span = enclosure.spans[enclosure.program.ops[index].inputs[0]]
            slope, offset = function.pull_back(coefficient, span, tuning)
            if index not in self.cones or not isinstance(function, Rectifier):
                return slope, offset
            row, channel = self.cones[index].row, self.cones[index].channel
            bend = 1 if function.leak is None else (1 - function.leak).expand(coefficient.size(2))[channel, None]
            harm, free = (-coefficient[row, :, channel] * bend).relu(), tuning[row, :, channel]
            harms[index] = harm, free
            # Swap the chord for the free slope. What that leaves out is added by `_pieces`.
            share = span.positive_share[row, channel, None]
            at = (row[:, None], torch.arange(coefficient.size(1), device=row.device), channel[:, None])
            slope = slope.index_put(at, harm * (share - free), accumulate=True)
            return slope, offset.index_put(at, offset.new_zeros(()))

        leads, features = rival_leads(enclosure, lines)
        return leads + self._pieces(harms, features) if harms else leads

    def _pieces(self, harms: dict[int, tuple[Tensor, Tensor]], features: Rows | None) -> Tensor:
        """For each graph, the sum over units of the worse piece of ``−harm · (relu(z) − slope · z)``."""
        enclosure, graphs = self.enclosure, self.enclosure.graphs
        assert features is not None and enclosure.node_eps is not None
        linear, tiny = features.coefficient, torch.finfo(features.coefficient.dtype).tiny
        linear_norm = norm(linear, 2)
        lengths = {index: self.cones[index].length for index in harms}
        claims = {
            index: take(harm * (0.05 + self.parameters["share", index]) ** 2, self.cones[index].unit) * lengths[index]
            for index, (harm, _) in harms.items()
        }
        claimed = sum(segment_sum(claims[index], self.cones[index].node, graphs.num_nodes) for index in harms)
        claimed = torch.as_tensor(claimed) * (1 + 1e-12) + tiny**0.5
        total = linear.new_zeros(len(graphs), linear.size(1))
        for index, (harm, slope) in harms.items():
            cones, source = self.cones[index], enclosure.program.ops[index].inputs[0]
            share = claims[index] / take(claimed, cones.node)
            borrowed = share * take(linear_norm, cones.node)
            if index not in self._dots:
                self._dots[index] = Dots.at(cones.node, linear)
            overlap = share * self._dots[index](cones.direction, linear)
            weight = torch.stack([harm * slope, harm * (slope - 1)], 2)
            on_entry = take(weight, cones.unit)
            # The length of the borrowed term plus the piece's own, rounded up past any cancellation.
            squares = borrowed[..., None] ** 2 + (on_entry * lengths[index][..., None]) ** 2
            length = (squares * (1 + 1e-13) + 2 * on_entry * overlap[..., None] + tiny).sqrt()
            extra = (length - borrowed[..., None]) * take(enclosure.node_eps, cones.node)[:, None, None]
            centre = enclosure.centres[source][cones.row, cones.channel, None, None]
            pieces = (
                weight * centre - weight.abs() * cones.slack[:, None, None] - segment_sum(extra, cones.unit, len(harm))
            )
            owner = take(row_owner(enclosure.program.levels[source], graphs), cones.row)
            total = total.index_add(0, owner, pieces.amin(2))
        return total
