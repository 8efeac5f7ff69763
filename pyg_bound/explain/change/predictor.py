"""The prediction to explain: a graph's, or one node's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import global_add_pool

from pyg_bound.errors import InvalidGraphError, UnsupportedModelError
from pyg_bound.explain.change.versions import Change
from pyg_bound.lowering import Replica
from pyg_bound.lowering.blackbox import disagree
from pyg_bound.lowering.calling import arguments, parameters_of
from pyg_bound.lowering.lower import subject_or_black_box
from pyg_bound.lowering.precision import Float64
from pyg_bound.lowering.wrappers import unwrap
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.ops import is_propagation
from pyg_bound.program.program import Program, as_logits
from pyg_bound.threat import Threat

#: The node attribute that marks each graph's node of interest.
_TARGET = "pyg_bound_target"
#: Numbers that one batch of versions may hold in a layer.
_BATCH_ENTRIES = 2**21


class NotOfNodesError(Exception):
    """Of its own kind, so that it is not taken for a failure of the model."""


class _Pooled(nn.Module):
    """A node classifier as a graph classifier: the marked node's logits or, for the lowering, the sum of all."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.signature = model, parameters_of(model)

    def forward(self, data: Batch, **given: Any) -> Tensor:
        args, kwargs = arguments(self.signature, data, given)
        with Float64() as mode:
            output = self.model(*args, **kwargs)
        if _TARGET in data and not (isinstance(output, Tensor) and output.shape[:1] == data.batch.shape):
            raise NotOfNodesError
        logits = mode.logits(output, binary=output.dim() == 1 or output.size(1) == 1)
        logits = logits.unsqueeze(1) if logits.dim() == 1 else logits
        return logits[data[_TARGET]] if _TARGET in data else global_add_pool(logits, data.batch)


def replica_of(model: nn.Module, of_nodes: bool, forward_kwargs: Mapping[str, Any] | None) -> Replica:
    return Replica(_Pooled(unwrap(model)) if of_nodes else model, forward_kwargs)


def marked(graphs: Graphs, node: int | None) -> Graphs:
    if node is None:
        return graphs
    return replace(graphs, node_attrs={**graphs.node_attrs, _TARGET: graphs.local_index == node})


def target_logits(output: Tensor, graphs: Graphs) -> Tensor:
    """``[graphs, classes]``, from the last value of a predictor's program."""
    return as_logits(output[graphs.node_attrs[_TARGET]] if _TARGET in graphs.node_attrs else output)


def versions_per_batch(change: Change) -> int:
    features = 0 if change.both.x is None else change.both.x.size(1)
    return max(1, _BATCH_ENTRIES // (change.exists.size(1) * (features + 32) + len(change.item) * 32))


@dataclass(frozen=True)
class Predictor:
    """The model's copy, and its program if it has one. For nodes, the program yields every node's logits."""

    replica: Replica
    program: Program | None

    @staticmethod
    def of(replica: Replica, graphs: Graphs, of_nodes: bool) -> "Predictor":
        try:
            subject = subject_or_black_box(replica, graphs, Threat())
        except UnsupportedModelError as refusal:
            if not any(fault.cause.startswith("returns node-level") for fault in refusal.faults):
                raise
            raise ValueError("the model returns a row for each node; pass node= to say which to explain") from None
        subject.checked_logits(graphs, Threat())
        program = subject.program
        if program is not None and of_nodes:
            program = replace(program, ops=program.ops[:-1], widths=program.widths[:-1], levels=program.levels[:-1])
        return Predictor(replica, program)

    @property
    def hops(self) -> int:
        """The longest chain of propagations in the program."""
        assert self.program is not None
        depths: list[int] = []
        for op in self.program.ops:
            moves = is_propagation(op) and op.wiring.kind != "gather"
            depths.append(moves + max((depths[index] for index in op.inputs), default=0))
        return depths[-1]

    def logits(self, graphs: Graphs, fast: bool = False) -> Tensor:
        """The program is ``fast``, for searching. What is reported comes from the model itself."""
        if fast and self.program is not None:
            return target_logits(self.program.values(graphs)[-1], graphs)
        return self.replica.logits(graphs)

    def rerun(self, change: Change, switches: Tensor, padded: bool = True, fast: bool = False) -> Tensor:
        """The logits of versions of the graph."""
        batches = switches.split(versions_per_batch(change))
        return torch.cat([self.logits(change.versions(batch, padded), fast) for batch in batches])

    def misses(self, reduced: Graphs, logits: Tensor) -> bool:
        """The model needs something that ``reduced`` lacks, to give these logits."""
        try:
            return bool(disagree(logits, self.replica.logits(reduced)).any())
        except (InvalidGraphError, UnsupportedModelError):
            return True
