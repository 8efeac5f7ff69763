"""Recognises the paper's two architectures in a program, whoever wrote the model."""

from dataclasses import dataclass, field

import torch

from pyg_bound.program.ops import Activate, Add, Input, Linear, Mix
from pyg_bound.program.program import Program
from pyg_bound.program.wiring import Edges, Wiring

_X = Input((), "x")
_WITH_LOOPS = Edges(keep_loops=False, added_loops=1)


@dataclass
class PaperForm:
    """The blocks of equation (1), one entry per use, and the Lipschitz constants of its activations."""

    inputs: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    lipschitz: list[float] = field(default_factory=list)

    @property
    def is_gcn(self) -> bool:
        return not self.inputs

    @property
    def depth(self) -> int:
        """The paper's l."""
        return len(self.messages) + (not self.is_gcn)


class _Parser:
    """Walks back from the output. Each method returns the step before what it consumed, or None."""

    def __init__(self, program: Program) -> None:
        self.program, self.ops, self.form = program, program.ops, PaperForm()

    def matrix(self, index: int | None, into: list[str]) -> int | None:
        if index is None or not isinstance(op := self.ops[index], Linear) or op.weight not in self.program.roles:
            return None
        into.append(op.weight)
        return op.inputs[0]

    def mix(self, index: int | None, pool: bool) -> int | None:
        if index is None or not isinstance(op := self.ops[index], Mix):
            return None
        wiring = op.wiring
        is_p = wiring.is_normalised and wiring.edges.listing in (_WITH_LOOPS, Edges(added_loops=1))
        return op.inputs[0] if (wiring == Wiring("pool", mean=True) if pool else is_p) else None

    def activations(self, index: int | None, most: int) -> int | None:
        """Up to ``most`` fixed activations that keep 0; the identity stands in for the rest."""
        for _ in range(most):
            if index is None or not isinstance(op := self.ops[index], Activate) or op.weight in self.program.roles:
                self.form.lipschitz.append(1.0)
                continue
            function = op.function(self.program.weights)
            if bool(function(next(iter(self.program.weights.values())).new_zeros(1)).any()):
                return None
            self.form.lipschitz.append(function.lipschitz)
            index = op.inputs[0]
        return index

    def readout(self) -> int | None:
        return self.mix(self.matrix(len(self.ops) - 1, self.form.messages), pool=True)

    def gcn(self) -> bool:
        index = self.readout()
        while index is not None and self.ops[index] != _X:
            op = self.ops[index]
            if op != Activate(op.inputs, "relu"):
                return False
            index = self.matrix(self.mix(op.inputs[0], pool=False), self.form.messages)
        tied = len(set(self.form.messages)) < len(self.form.messages)
        return index is not None and self.form.depth > 1 and not tied

    def mpgnn(self) -> bool:
        index = self.activations(self.readout(), 1)
        while index is not None and isinstance(op := self.ops[index], Add) and len(op.inputs) == 2:
            injection, message = op.inputs if self._injects(op.inputs[0]) else op.inputs[::-1]
            if not self._injects(injection):
                return False
            self.matrix(injection, self.form.inputs)
            before = self.matrix(self.mix(self.activations(message, 1), pool=False), self.form.messages)
            index = self.activations(before, 2)
        return index is not None and self._injects(index) and self.matrix(index, self.form.inputs) is not None

    def _injects(self, index: int) -> bool:
        op = self.ops[index]
        return isinstance(op, Linear) and op.weight in self.program.roles and self.ops[op.inputs[0]] == _X


def paper_form(program: Program) -> PaperForm | None:
    """The program as the paper's GCN or MPGNN, if it is one."""
    for parse in (_Parser.gcn, _Parser.mpgnn):
        parser = _Parser(program)
        with torch.no_grad():
            if parse(parser):
                return parser.form
    return None
