"""Exact contributions: the altered paths of AxiomPath, grouped by the changed edge nearest the output.

The change in each of the program's values is written as a linear function of the switches. The derivative of the
last with respect to a switch is then the sum over that switch's paths, for one backward pass a class.
"""

from dataclasses import replace

import torch
from torch import Tensor

from pyg_bound.explain.change.predictor import target_logits
from pyg_bound.explain.change.versions import Change
from pyg_bound.program.activations import Activation
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.ops import Activate, Mix, Shift, Source
from pyg_bound.program.pattern import Pattern
from pyg_bound.program.program import Program
from pyg_bound.program.segments import segment_sum, take
from pyg_bound.program.wiring import Wiring


def has_paths(program: Program) -> bool:
    return all(isinstance(op, Mix) for op in program.wired_ops)


def relaxed(change: Change, side: int, switches: Tensor) -> Graphs:
    """Copies of one side's features, with each edge as far there as a row of ``switches`` says."""
    copies = change.both.select(change.both.indices[side].repeat(len(switches)))
    return replace(copies, presence=change.presence(switches), structure_cache={})


def by_class(logits: Tensor, switches: Tensor) -> Tensor:
    """``[*switches.shape, classes]``: the derivatives of each class's summed logits."""
    return torch.stack([torch.autograd.grad(total, switches, retain_graph=True)[0] for total in logits.sum(0)], -1)


@torch.enable_grad()
def path_contributions(program: Program, change: Change) -> Tensor:
    """``[changed edges + 1, classes]``. The last row holds the unaltered paths from changed features."""
    sides = [relaxed(change, side, change.ends[side, None]) for side in (0, 1)]
    switches = torch.ones(len(change) + 1, dtype=torch.float64, device=change.both.device, requires_grad=True)
    # An edge list carries presence through its loops and reversals, and gives appended loops a 1.
    tagged = replace(sides[0], presence=change.item.double() + 2, structure_cache={})
    mixers = {op.wiring: _Mixer(op.wiring, sides, tagged, switches) for op in _distinct(program)}
    old: list[Tensor] = []
    new: list[Tensor] = []
    moves: list[Tensor] = []
    for op in program.ops:
        before, after, moved = ([values[index] for index in op.inputs] for values in (old, new, moves))
        if isinstance(op, Mix):
            start, end, move = mixers[op.wiring](before[0], after[0], moved[0])
        else:
            start, end = program.step(op, before, sides[0]), program.step(op, after, sides[1])
            if isinstance(op, Source):
                move = (end - start) * switches[-1]
            elif isinstance(op, Activate):
                move = moved[0] * _secant(op.function(program.weights), before[0], after[0], end - start)
            else:
                move = moved[0] if isinstance(op, Shift) else program.step(op, moved, sides[0])
        old.append(start)
        new.append(end)
        moves.append(move)
    return by_class(target_logits(moves[-1], sides[0]), switches)


def _distinct(program: Program) -> list[Mix]:
    return list({op.wiring: op for op in program.ops if isinstance(op, Mix)}.values())


def _secant(function: Activation, before: Tensor, after: Tensor, rise: Tensor) -> Tensor:
    """The slope between two inputs, or the derivative where rounding would swamp that quotient."""
    middle = ((before + after) / 2).requires_grad_()
    (derivative,) = torch.autograd.grad(function(middle).sum(), middle)
    run = after - before
    return derivative.where(run.abs() <= 1e-11 * (1 + middle.detach().abs()), rise / run)


class _Mixer:
    """``P1·h1 − P0·h0 = P̄·(h1 − h0) + (P1 − P̄)·h1 − (P0 − P̄)·h0``, with each last term under its switches."""

    def __init__(self, wiring: Wiring, sides: list[Graphs], tagged: Graphs, switches: Tensor) -> None:
        self.old, self.new = (_settled(wiring.pattern(side, torch.float64)) for side in sides)
        old, new = self.old.weight, self.new.weight
        shared = old.where(old.abs() < new.abs(), new) * (old * new > 0)
        self.shared = replace(self.old, weight=shared)
        altered = (old != new).nonzero()[:, 0]
        self.source, self.target = take(self.old.source, altered), take(self.old.target, altered)
        self.lost, self.gained = (take(weight - shared, altered)[:, None] for weight in (old, new))
        self.share = (switches[:0] if wiring.kind == "pool" else _shares(wiring, tagged, switches)[altered])[:, None]

    def __call__(self, before: Tensor, after: Tensor, moved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        terms = self.gained * take(after, self.source) - self.lost * take(before, self.source)
        return self.old @ before, self.new @ after, (self.shared @ moved).index_add(0, self.target, terms * self.share)


def _settled(pattern: Pattern) -> Pattern:
    """Absent entries weigh 0, even where a degree of 0 made their weight infinite."""
    assert pattern.presence is not None
    return replace(pattern, weight=(pattern.weight * pattern.presence).nan_to_num(0, 0, 0), presence=None)


def _shares(wiring: Wiring, tagged: Graphs, switches: Tensor) -> Tensor:
    """For each entry of the pattern its own switch, or else the mean of those that alter a degree it is weighed by."""
    source, target, _, tags = wiring.edges.resolve(tagged, torch.float64)
    own = _switch_and_count(tags, switches)
    around = torch.zeros_like(own)
    for factors, end in ((wiring.source, source), (wiring.target_factors, target)):
        for factor in factors:
            _, arrival, _, tags = factor.edges.resolve(tagged, torch.float64)
            around = around + take(segment_sum(_switch_and_count(tags, switches), arrival, tagged.num_nodes), end)
    total, count = own.where(own[:, 1:] > 0, around).T
    shares = total / count.detach().clamp(min=1)
    return shares if wiring.kind == "gather" else take(shares, target.argsort(stable=True))


def _switch_and_count(tags: Tensor | None, switches: Tensor) -> Tensor:
    assert tags is not None
    item = tags.long() - 2
    return torch.stack([switches[item], torch.ones_like(tags)], 1) * (item >= 0)[:, None]
