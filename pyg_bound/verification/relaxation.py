"""The forward half of the verifier: a centre and a range for every value of a program."""

from collections.abc import Callable

from torch import Tensor

from pyg_bound.program.graphs import Graphs
from pyg_bound.program.intervals import Interval
from pyg_bound.program.ops import (
    Activate,
    Add,
    Attend,
    Concat,
    Input,
    Linear,
    Mix,
    Op,
    Scale,
    Select,
    Shift,
    WiredOp,
    is_propagation,
)
from pyg_bound.program.program import Program
from pyg_bound.program.segments import take
from pyg_bound.verification.enclosure import Enclosure
from pyg_bound.verification.linearise import (
    Linearised,
    embedding,
    linearise_activation,
    linearise_attend,
    linearise_select,
)
from pyg_bound.verification.noise import Ball, Noise, Term

#: Given the relaxation so far, a value, and the units that matter, a radius that may be tighter.
Refiner = Callable[[Enclosure, int, Tensor], Tensor]
#: Given a propagation and its input's range, a range that stands in for its output.
Override = Callable[[WiredOp, Interval], Interval]


class Relaxation(Enclosure):
    """Encloses each value when every node of graph g moves by at most ``eps[g]``.

    With ``lean`` it forgets each value that the backward half does not read, and ``span`` may not be called later.
    """

    def __init__(
        self,
        program: Program,
        graphs: Graphs,
        eps: Tensor | None,
        refine: Refiner | None = None,
        override: Override | None = None,
        lean: bool = False,
    ) -> None:
        super().__init__(program, graphs, None if eps is None else take(eps, graphs.batch), [], [], {}, {})
        self._refine = refine
        self.noise: list[Noise] = []
        self._images: dict[int, Callable[[], Interval]] = {}
        curved = {at for index, op in enumerate(program.ops) if isinstance(op, Activate) for at in (index, *op.inputs)}
        for index, op in enumerate(program.ops):
            if override is not None and is_propagation(op):
                box = override(op, self.span(op.inputs[0]))
                centre, noise = box.centre, Noise()
                if not box.is_point:
                    self.steps[index], noise = Linearised(centre, box.radius), Noise.box(box.radius)
            elif isinstance(op, Activate | Select | Attend) and any(self.noise[source] for source in op.inputs):
                centre, noise = self._nonlinear(index, op)
            else:
                centre, noise = program.step(op, [self.centres[i] for i in op.inputs], graphs), self._linear(index, op)
            self.centres.append(centre)
            self.noise.append(noise)
            self.moves.append(bool(noise))
            for source in (at for at in op.inputs if lean and program.last_reader[at] == index):
                self.noise[source] = Noise()
                if source not in curved:
                    self.centres[source] = centre.new_empty(len(self.centres[source]), 0)

    def span(self, index: int) -> Interval:
        if index not in self.spans:
            centre, noise = self.centres[index], self.noise[index]
            span = Interval.around(centre, noise.radius) if noise else Interval.point(centre)
            self.spans[index] = span.intersect(self._images[index]()) if index in self._images else span
        return self.spans[index]

    def _refined(self, index: int, matters: Callable[[Interval], Tensor]) -> Interval:
        span = self.span(index)
        if self._refine is not None and not self.noise[index].is_exact:
            radius = self._refine(self, index, matters(span))
            self.spans[index] = span.intersect(Interval.around(self.centres[index], radius))
        return self.spans[index]

    def _linear(self, index: int, op: Op) -> Noise:
        inputs, weights = [self.noise[source] for source in op.inputs], self.program.weights
        if op == Input((), "x") and self.node_eps is not None:
            return Noise((Term(Ball(self.node_eps, None, self.program.widths[index])),))
        if not any(inputs):
            return Noise()
        match op:
            case Linear():
                return inputs[0].times(op.matrix(weights))
            case Scale():
                return inputs[0].scaled(op.factor(weights))
            case Shift():
                return inputs[0]
            case Add():
                return Noise.total(inputs)
            case Concat():
                widths, like = [self.program.widths[source] for source in op.inputs], self.centres[op.inputs[0]]
                return Noise.total(noise.times(embedding(widths, at, like)) for at, noise in enumerate(inputs))
            case Mix():
                return inputs[0].mixed(op.wiring.pattern(self.graphs, self.program.dtype))
        raise NotImplementedError(f"the verifier has no rule for {op}")

    def _nonlinear(self, index: int, op: Activate | Select | Attend) -> tuple[Tensor, Noise]:
        source = op.inputs[0]
        if isinstance(op, Activate):
            function = op.function(self.program.weights)
            span = self._refined(source, function.is_curved)
            self.steps[index] = step = linearise_activation(function, source, self.centres[source], span)
            self._images[index] = lambda: function.image(span)
            return step.centre, self.noise[source].gated(step.links[0].weight, step.gap)
        pattern = op.wiring.pattern(self.graphs, self.program.dtype)
        if isinstance(op, Select):
            step, image = linearise_select(op, pattern, self.centres[source], self._refined(source, _moves))
        else:
            spans = [self.span(source), *(self._refined(score, _moves) for score in op.inputs[1:])]
            step, image = linearise_attend(op, pattern, [self.centres[i] for i in op.inputs], spans)
        self.steps[index], self._images[index] = step, lambda: image
        radius = step.gap
        for link in step.links:
            radius = radius + link.spread(
                (self.span(link.source) + Interval.point(-self.centres[link.source])).magnitude
            )
        return step.centre, Noise.box(radius)


def _moves(span: Interval) -> Tensor:
    return span.upper > span.lower
