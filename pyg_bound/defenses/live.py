"""A model in training, called and read with its gradients intact."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from pyg_bound.errors import UnsupportedModelError
from pyg_bound.intake import with_targets
from pyg_bound.lowering import Replica, Subject
from pyg_bound.lowering.calling import call
from pyg_bound.lowering.precision import Float64
from pyg_bound.lowering.snapshot import all_tensors
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import Program, as_logits
from pyg_bound.threat import Threat


class LiveModel:
    """The model is lowered once. After that its program reads the parameters as they are."""

    def __init__(self, model: nn.Module, threat: Threat) -> None:
        self.model, self.threat = model, threat
        self._replica: Replica | None = None
        self._lowered: Subject | UnsupportedModelError | None = None
        self._gives_probabilities = False

    def _example(self, graphs: Graphs) -> Graphs:
        return graphs.select(graphs.indices[:3]).to(graphs.device, torch.float64)

    def replica(self, graphs: Graphs) -> Replica:
        if self._replica is None:
            self._replica, example = Replica(self.model), self._example(graphs)
            with torch.no_grad():
                logits = self._replica.logits(example)
                output = self._replica.scores(example, Float64()).reshape(len(example), -1)
            self._gives_probabilities = torch.allclose(
                output, logits.softmax(1)[:, -output.size(1) :], rtol=1e-9, atol=0
            )
        return self._replica

    def logits(self, graphs: Graphs) -> Tensor:
        """The model's own forward pass, in whichever mode it is in."""
        self.replica(graphs)
        output = call(self.model, graphs).reshape(len(graphs), -1)
        if self._gives_probabilities:
            output = output.logit(1e-7) if output.size(1) == 1 else output.clamp(min=1e-30).log()
        logits = as_logits(output)
        with_targets(graphs, logits, graphs.indices)
        return logits

    def _lower(self, graphs: Graphs) -> Subject | UnsupportedModelError:
        if self._lowered is None:
            try:
                with torch.no_grad():
                    self._lowered = Subject.of(self.replica(graphs), self._example(graphs), self.threat)
            except UnsupportedModelError as refusal:
                self._lowered = refusal
        return self._lowered

    def program(self, graphs: Graphs) -> Program:
        """The model in eval mode, differentiable with respect to its parameters."""
        lowered = self._lower(graphs)
        if isinstance(lowered, UnsupportedModelError):
            raise lowered
        assert lowered.program is not None
        return lowered.program.reading(all_tensors(self.model), next(self.model.parameters()).dtype)

    def subject(self, graphs: Graphs) -> Subject:
        """Something to attack: the program if there is one, else a fresh copy as a black box."""
        lowered = self._lower(graphs)
        if isinstance(lowered, UnsupportedModelError):
            return Subject(Replica(self.model), None)
        program = self.program(graphs)
        return replace(lowered, program=program.with_weights({k: v.detach() for k, v in program.weights.items()}))
