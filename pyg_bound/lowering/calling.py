"""How a model is called on a batch, and where its scores are in what it returns."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import Sequential

from pyg_bound.errors import Fault, UnsupportedModelError
from pyg_bound.export import to_batch
from pyg_bound.program.graphs import Graphs

_POSITIONAL = ("x", "edge_index", "batch")
_ALWAYS_KNOWN = {*_POSITIONAL, "edge_attr", "edge_weight", "num_graphs", "batch_size", "num_nodes"}


def parameters_of(model: nn.Module) -> list[inspect.Parameter]:
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    if isinstance(model, Sequential):
        return [inspect.Parameter(name, kind) for name in model.signature.param_dict]
    if isinstance(model, torch.jit.ScriptModule):
        schema = model.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        return [inspect.Parameter(a.name, kind, default=None if a.has_default_value() else empty) for a in schema]
    return list(inspect.signature(model.forward).parameters.values())


def arguments(
    parameters: list[inspect.Parameter], batch: Batch, given: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Fills the forward's parameters: by name from the graph, else as ``(data)`` or ``(x, edge_index, batch)``."""
    open_ = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in given]
    if not open_ and any(p.kind == p.VAR_POSITIONAL for p in parameters):
        return [batch.x, batch.edge_index, batch.batch], dict(given)
    names, required = [p.name for p in open_], [p.name for p in open_ if p.default is p.empty]
    values = dict(given)
    if len(required) == 1 and (required == ["data"] or not {"edge_index", "batch"} & set(names[1:])):
        values[required[0]], names = batch, []
    known = {*batch.keys(), *_ALWAYS_KNOWN} if names else set()
    unclaimed = [name for name in _POSITIONAL if name not in names]
    for name in names:
        if name in known and (name in required or getattr(batch, name) is not None):
            values[name] = getattr(batch, name)
        elif name in required and unclaimed:
            values[name] = getattr(batch, unclaimed.pop(0))
        elif name in required:
            cause = f"its forward needs {name!r}, which the graphs do not have"
            raise UnsupportedModelError([Fault("model", cause, f"pass forward_kwargs={{{name!r}: ...}}")])
    leading = []
    for parameter in parameters:
        if parameter.name not in values or parameter.kind == parameter.KEYWORD_ONLY:
            break
        leading.append(values.pop(parameter.name))
    return leading, values


def call(model: nn.Module, graphs: Graphs) -> Tensor:
    """The scores of the model itself, in its own dtype and mode."""
    args, kwargs = arguments(parameters_of(model), to_batch(graphs), {})
    return scores_in(model(*args, **kwargs), graphs)


def scores_in(output: Any, graphs: Graphs) -> Tensor:
    """The output, or the one member of a tuple that is not a scalar such as an auxiliary loss."""
    if isinstance(output, tuple | list):
        members = [item for item in output if not _is_scalar(item)]
        output = members[0] if len(members) == 1 else output
    if not isinstance(output, Tensor):
        cause = f"returns a {type(output).__name__} in which the logits cannot be told from the rest"
        raise UnsupportedModelError([Fault("model", cause, "wrap it in a module that returns the logits alone")])
    rows_dropped = len(graphs) == 1 and output.dim() < 2
    if output.dim() > 2 or not (rows_dropped or output.shape[:1] == (len(graphs),)):
        what = "node-level outputs" if output.shape[:1] == (graphs.num_nodes,) else "outputs"
        cause = f"returns {what} of shape {list(output.shape)} for {len(graphs)} graph(s), not one row per graph"
        advice = "end the model with a pooling step such as global_mean_pool(x, batch)"
        raise UnsupportedModelError([Fault("model", cause, advice)])
    if not output.is_floating_point():
        cause = f"returns decisions ({output.dtype}), which have no margin"
        raise UnsupportedModelError([Fault("model", cause, "return the logits")])
    return output


def _is_scalar(item: Any) -> bool:
    return item.dim() == 0 if isinstance(item, Tensor) else item is None or isinstance(item, int | float)
