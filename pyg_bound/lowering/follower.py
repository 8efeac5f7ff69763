"""Keeps a lowered copy in step with a model that is still being trained."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from pyg_bound.lowering.blackbox import disagree
from pyg_bound.lowering.lower import Subject
from pyg_bound.lowering.replica import Replica
from pyg_bound.lowering.snapshot import fingerprint
from pyg_bound.lowering.state import reads_changed_setting
from pyg_bound.lowering.wrappers import unwrap
from pyg_bound.program.graphs import Graphs
from pyg_bound.threat import Threat

#: Graphs of the first batch that are kept, to lower the model again after it changes.
_EXAMPLE_GRAPHS = 3


class Follower:
    """Holds the user's model, and reads it again whenever it has changed."""

    def __init__(
        self, model: nn.Module, threat: Threat, blackbox: bool, forward_kwargs: Mapping[str, Any] | None
    ) -> None:
        self._wrapped, self.threat, self.blackbox = model, threat, blackbox
        self.forward_kwargs = dict(forward_kwargs or {})
        self._subject: Subject | None = None
        self._example: Graphs | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A program holds closures. A worker process lowers the model again.
        return {**vars(self), "_wrapped": self.model, "_subject": None, "_example": None}

    @property
    def model(self) -> nn.Module:
        return unwrap(self._wrapped)

    @property
    def device(self) -> torch.device | None:
        return next((tensor.device for tensor in self.model.parameters()), None)

    def fingerprint(self) -> str:
        return fingerprint(self.model, self.forward_kwargs)

    def current(self, graphs: Graphs | None = None) -> Subject:
        """The model as it is now, lowered again if it has changed or the graphs bring other attributes."""
        example = self._example
        if graphs is not None and (example is None or _schema(graphs) != _schema(example)):
            example = graphs.select(graphs.indices[:_EXAMPLE_GRAPHS])
        if example is None:
            raise RuntimeError("the model has not been read yet: pass example=, or call update() first")
        subject = self._subject
        if subject is None or example is not self._example or not subject.replica.is_copy_of(self.model):
            subject = Subject.of(Replica(self.model, self.forward_kwargs), example, self.threat, self.blackbox)
            self._subject, self._example = subject, example
        return subject

    def is_same(self, subject: Subject, other: Subject) -> bool:
        """Whether two copies are the same classifier. Counters and stored activations may differ."""
        if subject is other:
            return True
        if not subject.replica.has_weights_of(other.replica):
            return False
        if subject.program is not None and other.program is not None:
            return subject.program.same_as(other.program)
        assert self._example is not None
        if reads_changed_setting(subject.replica, other.replica, self._example):
            return False
        return not bool(disagree(subject.logits(self._example), other.logits(self._example)).any())


def _schema(graphs: Graphs) -> tuple[Any, ...]:
    """What decides how the model is called. Which level an attribute has can vary by coincidence of sizes."""
    x = None if graphs.x is None else (graphs.x.dtype, graphs.x.size(1), graphs.flat_x)
    return x, graphs.device, sorted([*graphs.node_attrs, *graphs.edge_attrs, *graphs.graph_attrs])
