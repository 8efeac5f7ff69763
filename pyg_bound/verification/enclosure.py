"""What the verifier's forward half hands to its backward half."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.intervals import Interval
from pyg_bound.program.ops import Activate, WiredOp
from pyg_bound.program.program import Program
from pyg_bound.program.segments import take
from pyg_bound.program.wiring import Level, row_owner
from pyg_bound.verification.linearise import Linearised, Link


@dataclass(eq=False)
class Enclosure:
    """A program on some graphs, with each nonlinear step replaced by a linear one and a bounded error.

    Attributes:
        node_eps: How far each node's features may move, or None if none does.
        centres: The middle of each value. Only the output's and those around activations need have any columns.
        moves: Which values can differ from their centres.
        steps: The linearisation of each nonlinear step that the attacker can reach.
        spans: The range of each value that feeds an activation in ``steps``, and maybe of others.
    """

    program: Program
    graphs: Graphs
    node_eps: Tensor | None
    centres: list[Tensor]
    moves: list[bool]
    steps: dict[int, Linearised]
    spans: dict[int, Interval]

    def rows(self, level: Level, kept: Tensor) -> Tensor:
        """The rows at a level that belong to the graphs in the mask ``kept``."""
        return take(kept, row_owner(level, self.graphs)).nonzero()[:, 0]

    def keeping(self, kept: Tensor) -> "Enclosure":
        """The same for the graphs in a mask, without working anything out again."""
        program, graphs = self.program, self.graphs.select(kept.nonzero()[:, 0])
        rows = cache(lambda level: self.rows(level, kept))

        def cut(index: int, values: Tensor) -> Tensor:
            return values if graphs is self.graphs else take(values, rows(program.levels[index]))

        def cut_link(index: int, link: Link) -> Link:
            if link.pattern is None:
                return Link(link.source, cut(index, link.weight))
            op = program.ops[index]
            assert isinstance(op, WiredOp)
            entries = take(take(kept, row_owner(program.levels[index], self.graphs)), link.pattern.target)
            return Link(link.source, link.weight[entries], op.wiring.pattern(graphs, program.dtype))

        centres = [cut(index, centre) for index, centre in enumerate(self.centres)]
        steps = {
            index: Linearised(centres[index], cut(index, step.gap), tuple(cut_link(index, at) for at in step.links))
            for index, step in self.steps.items()
        }
        feeding = [program.ops[index].inputs[0] for index in steps if isinstance(program.ops[index], Activate)]
        spans = {at: Interval(cut(at, self.spans[at].lower), cut(at, self.spans[at].upper)) for at in feeding}
        node_eps = None if self.node_eps is None else take(self.node_eps, rows("node"))
        return Enclosure(program, graphs, node_eps, centres, self.moves, steps, spans)

    def mask(self, index: Tensor) -> Tensor:
        return torch.zeros_like(self.graphs.y, dtype=torch.bool).index_fill_(0, index, True)
