"""From a model to a checked program, or to a refusal that lists every cause."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_bound.errors import Fault, InvalidGraphError, UnsupportedModelError
from pyg_bound.intake import read_graphs, refuse_graphs
from pyg_bound.lowering.blackbox import black_box_logits, disagree, random_state, reads_edge_attributes
from pyg_bound.lowering.inspection import reading_faults, state_faults
from pyg_bound.lowering.probes import probe
from pyg_bound.lowering.ranges import output_faults
from pyg_bound.lowering.recording import Recording, record
from pyg_bound.lowering.replica import Replica
from pyg_bound.lowering.state import copy_faults, memory_faults
from pyg_bound.modes import own_modes
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.ops import Input, Lookup
from pyg_bound.program.program import Program
from pyg_bound.program.wiring import Edges
from pyg_bound.randomness import private_randomness
from pyg_bound.threat import Threat

_VARIES = Fault("model", "takes different steps on different batches", "pass blackbox=True")
_NOT_FINITE = Fault("model", "gives NaN on some graphs (isolated nodes?)", "guard its divisions, or pass blackbox=True")
_DIFFERS = Fault("model", "does not compute what its recording does (hidden state, or a wrong rule?)")


@dataclass(frozen=True)
class Subject:
    """A model under study: its copy, and its program unless it is a black box.

    Attributes:
        reads_sizes: The model's own code asks for the number of nodes, edges or graphs.
    """

    replica: Replica
    program: Program | None
    reads_sizes: bool = False

    @staticmethod
    def of(replica: Replica, example: Graphs, threat: Threat, blackbox: bool = False) -> "Subject":
        replica.require_room(example)
        with private_randomness():
            faults = _behaviour_faults(replica, example)
            if blackbox:
                return _refuse(faults) if faults else Subject(replica, None)
            return _lowered(replica, example, threat, [*faults, *reading_faults(replica.module)])

    def logits(self, graphs: Graphs) -> Tensor:
        """The fastest forward pass there is. Results that are reported come from the replica."""
        return self.replica.logits(graphs) if self.program is None else self.program.logits(graphs)

    def checked_logits(self, graphs: Graphs, threat: Threat) -> Tensor:
        """The model's own logits, refusing the model if they show that it was misread."""
        if self.program is None:
            with private_randomness():
                return black_box_logits(self.replica, graphs, threat)
        logits = self.replica.logits(graphs)
        if bool(disagree(logits, self.program.logits(graphs)).any()):
            _refuse([_DIFFERS])
        return logits

    def require_fit(self, graphs: Graphs) -> None:
        """Refuses graphs on which the program would not stand for the model."""
        self.replica.require_room(graphs)
        if self.program is None:
            return
        read = {(op.kind, op.name) for op in self.program.ops if isinstance(op, Input) and op.name}
        for kind, name in read | {("edge", name) for name in self.program.edge_attributes}:
            if name not in getattr(graphs, f"{kind}_attrs"):
                raise InvalidGraphError(
                    f"{name!r} had a row for each {kind} when the model was read, and cannot be told to have in this "
                    "batch; batch these graphs with others, or start the names of edge attributes with 'edge'"
                )
        for op in self.program.ops:
            if isinstance(op, Lookup):
                column, size = graphs.features[:, op.column], len(self.program.weights[op.weight])
                refuse_graphs(
                    (column < 0) | (column >= size), f"has a feature outside the table {op.weight}", graphs.batch
                )
        # A size can reach Python unseen, so a model that asks for one is recorded again on each batch.
        if self.reads_sizes:
            with private_randomness():
                again = record(self.replica, graphs, thorough=False)
            if again.program is None or not again.program.same_as(self.program):
                _refuse(again.faults or [_VARIES])


def subject_or_black_box(replica: Replica, graphs: Graphs, threat: Threat) -> Subject:
    """For uses that a black box serves too, if less well."""
    replica.require_room(graphs)
    example = graphs.select(graphs.indices[:3])
    try:
        return Subject.of(replica, example, threat)
    except UnsupportedModelError:
        return Subject.of(replica, example, threat, blackbox=True)


def _refuse(faults: list[Fault]) -> NoReturn:
    raise UnsupportedModelError(faults)


def _behaviour_faults(replica: Replica, example: Graphs) -> list[Fault]:
    """What makes a model no fixed classifier, so that not even a black box can be certified."""
    before = random_state()
    faults = [*state_faults(replica.module), *copy_faults(replica, example), *memory_faults(replica, example)]
    if random_state()[:-1] != before[:-1]:
        faults.append(Fault("model", "draws from Python's or NumPy's random generator", "draw only if self.training"))
    try:
        return faults + output_faults(replica, example)
    except UnsupportedModelError as refusal:
        return faults + refusal.faults
    except InvalidGraphError:
        if not faults:
            raise
        return faults


def _lowered(replica: Replica, example: Graphs, threat: Threat, faults: list[Fault]) -> Subject:
    integral = example.x is None or (not threat.eps and torch.equal(example.x, example.x.long().to(example.x)))
    probes = [
        probe(example, sizes, 0.0 if integral else noise)
        for sizes, noise in (((7, 1, 15), 0.1), ((5, 9, 2, 8, 13), 3.0))
    ]
    first = record(replica, probes[0])
    if first.program is not None:
        faults += _threat_faults(first, threat)
    if faults or first.program is None:
        # The example has already shown what is wrong with the output.
        seen = {fault.advice for fault in faults if fault.cause.startswith("returns")}
        _refuse(faults + [fault for fault in first.faults if fault.advice not in seen])
    second = record(replica, probes[1])
    if second.program is None or not second.program.same_as(first.program):
        _refuse(second.faults or [_VARIES])
    subject = Subject(replica, first.program, bool(first.sizes_read))
    for graphs in probes:
        # Elsewhere a NaN only makes its graph wrong. Here it would let a program pass uncompared.
        if not torch.equal(subject.checked_logits(graphs, threat).isfinite(), subject.logits(graphs).isfinite()):
            _refuse([_NOT_FINITE])
    subject.checked_logits(example, threat)
    return subject


def _threat_faults(recording: Recording, threat: Threat) -> list[Fault]:
    program, faults = recording.program, []
    assert program is not None
    if threat.eps and any(isinstance(op, Lookup) for op in program.ops):
        faults.append(Fault("model", "reads its features as integers, which eps > 0 cannot move", "use eps=0"))
    if threat.flips and program.edge_attributes:
        faults.append(reads_edge_attributes(program.edge_attributes))
    if threat.flips:
        cause = "reads the number of edges, which a flip changes"
        readers = [where for level, where in recording.sizes_read.items() if isinstance(level, Edges)]
        faults += [Fault(where, cause, "use flips=0, or pass blackbox=True") for where in readers]
    return faults


def lower(
    model: nn.Module, example: Data, threat: Threat | None = None, forward_kwargs: Mapping[str, Any] | None = None
) -> Program:
    """The program of ``model``, recorded on graphs like ``example``.

    Raises:
        UnsupportedModelError: With every cause, if the model cannot be read soundly under ``threat``.
    """
    threat = threat or Threat()
    with own_modes():
        replica = Replica(model, forward_kwargs)
        program = Subject.of(replica, read_graphs(example, threat, replica.device), threat).program
    assert program is not None
    return program
