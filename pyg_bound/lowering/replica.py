"""The copy of the user's model on which every forward pass runs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch

from pyg_bound.errors import InvalidGraphError, UnsupportedModelError
from pyg_bound.export import to_batch
from pyg_bound.intake import refuse_graphs
from pyg_bound.lowering.calling import arguments, parameters_of, scores_in
from pyg_bound.lowering.copying import private_copy, require_initialised
from pyg_bound.lowering.precision import Float64
from pyg_bound.lowering.snapshot import same, settings, stored_tensors
from pyg_bound.lowering.wrappers import unwrap
from pyg_bound.modes import default_device
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import as_logits

_FAILURES = (RuntimeError, LookupError, AttributeError, TypeError, ValueError, AssertionError)
#: One graph's nodes and edges, times the model's width.
MAX_GRAPH_NUMBERS = 2**28
_LEAST_WIDTH = 16


class Replica:
    """A private float64 copy in eval mode, so that the user's model is never called or changed."""

    def __init__(self, model: nn.Module, forward_kwargs: Mapping[str, Any] | None = None) -> None:
        model = unwrap(model)
        require_initialised(model)
        self._weights = {path: tensor.detach().clone() for path, tensor in stored_tensors(model).items()}
        self.forward_kwargs = dict(forward_kwargs or {})
        self.device = next((tensor.device for tensor in self._weights.values()), None)
        self.module, self.lost = private_copy(model)
        self.settings = settings(model)
        self._parameters = parameters_of(self.module)

    def is_copy_of(self, model: nn.Module) -> bool:
        return same(self._weights, stored_tensors(model)) and same(self.settings, settings(model))

    def has_weights_of(self, other: "Replica") -> bool:
        return same(self._weights, other._weights)

    def require_room(self, graphs: Graphs) -> None:
        """Refuses a graph that is too large. A batch is cut into parts, but a graph never is."""
        width = max([_LEAST_WIDTH, *(min(weight.shape) for weight in self._weights.values() if weight.dim() in (1, 2))])
        most = MAX_GRAPH_NUMBERS // width
        cause = f"has more than {most:,} nodes and edges together, which is the limit at a width of {width}"
        refuse_graphs(graphs.sizes + graphs.edge_ptr.diff() > most, cause)

    def arguments(self, batch: Batch) -> tuple[list[Any], dict[str, Any]]:
        return arguments(self._parameters, batch, self.forward_kwargs)

    def logits(self, graphs: Graphs) -> Tensor:
        """``[graphs, classes]``, before any softmax."""
        try:
            return self._logits(graphs)
        except (InvalidGraphError, UnsupportedModelError):
            if len(graphs) > 1:
                raise
        # A squeeze() drops the rows of a lone graph, which attacks and proofs meet even if the user never does.
        return self._logits(graphs.select(graphs.indices.repeat(2)))[:1]

    def _logits(self, graphs: Graphs) -> Tensor:
        mode = Float64()
        output = self.scores(graphs, mode)
        return as_logits(mode.logits(output, binary=output.numel() == len(graphs)).reshape(len(graphs), -1).double())

    def scores(self, graphs: Graphs, mode: Float64) -> Tensor:
        """What the model returns for each graph, computed under ``mode``."""
        args, kwargs = self.arguments(to_batch(graphs))
        try:
            with default_device(graphs.device), torch.compiler.set_stance("force_eager"), mode:
                output = self.module(*args, **kwargs)
        except _FAILURES as error:
            found = "no x" if graphs.x is None else f"{graphs.x.size(1)} feature(s) per node"
            cause = f"the model's forward fails on this batch ({found}): {type(error).__name__}: {error}"
            raise InvalidGraphError(cause) from error
        return scores_in(output, graphs)
