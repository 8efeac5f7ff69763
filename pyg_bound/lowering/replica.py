"""A private float64 copy of the user's model, in eval mode, and the way to call it."""

import copy
import hashlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import Sequential

from pyg_bound.errors import Fault, InvalidGraphError, UnsupportedModelError
from pyg_bound.intake import to_batch
from pyg_bound.lowering.precision import Float64
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import as_logits
from pyg_bound.randomness import private_randomness

_POSITIONAL = ("x", "edge_index", "batch")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside ``torch.compile`` and data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(model._modules["_orig_mod"]) if "_orig_mod" in model._modules else model  # type: ignore[arg-type]


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by path."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _attributes(model: nn.Module) -> dict[str, Any]:
    """Whatever else a module holds, by path."""
    return {
        f"{path}.{key}".lstrip("."): value
        for path, module in model.named_modules()
        for key, value in vars(module).items()
        if key != "training"
    }


def all_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and plain tensor attributes by path."""
    plain = {path: value for path, value in _attributes(model).items() if isinstance(value, Tensor)}
    return {**plain, **stored_tensors(model)}


def _settings(model: nn.Module) -> dict[str, Any]:
    """What, besides the weights, may change a model's behaviour."""
    settings: dict[str, Any] = {path: type(module) for path, module in model.named_modules()}
    for path, value in _attributes(model).items():
        if isinstance(value, Tensor):
            settings[path] = value.detach().clone()
        elif path.endswith("_hooks") and isinstance(value, dict):
            settings[path] = tuple(value)
        elif isinstance(value, list | tuple):
            settings[path] = tuple(item for item in value if isinstance(item, int | float | str))
        elif value is None or isinstance(value, int | float | str) or inspect.isroutine(value):
            settings[path] = value
    return settings


def _same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    def equal(old: Any, new: Any) -> bool:
        if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
            return type(old) is type(new) and (old is new or old == new)
        if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            return False
        return torch.equal(old, new) or torch.allclose(old, new, rtol=0, atol=0, equal_nan=True)

    return first.keys() == second.keys() and all(equal(value, second[key]) for key, value in first.items())


def _require_initialised(model: nn.Module) -> None:
    lazy = [path for path, tensor in stored_tensors(model).items() if nn.parameter.is_lazy(tensor)]
    if lazy:
        advice = "run the model once, or load its weights, before certifying it"
        raise UnsupportedModelError(Fault(path, "is a lazy weight with no values yet", advice) for path in lazy)


def fingerprint(model: nn.Module, forward_kwargs: Mapping[str, Any] | None = None) -> str:
    """A hash of the model's weights and plain settings that is the same in every process."""
    digest = hashlib.sha256(repr(forward_kwargs or {}).encode())
    for path, tensor in stored_tensors(model).items():
        values = b"" if nn.parameter.is_lazy(tensor) else tensor.detach().double().cpu().numpy().tobytes()
        digest.update(path.encode() + values)
    for path, value in _settings(model).items():
        if isinstance(value, int | float | str | type) and "._" not in f".{path}":
            digest.update(f"{path}={value}".encode())
    return digest.hexdigest()[:16]


class Replica:
    """Every forward pass runs on this copy, so the user's model is never called or changed."""

    def __init__(self, model: nn.Module, forward_kwargs: Mapping[str, Any] | None = None) -> None:
        model = unwrap(model)
        _require_initialised(model)
        self._weights = {path: tensor.detach().clone() for path, tensor in stored_tensors(model).items()}
        self._settings = _settings(model)
        self.forward_kwargs = dict(forward_kwargs or {})
        self.device = next((tensor.device for tensor in self._weights.values()), None)
        # Activations kept on a module cannot be deep-copied while they carry gradients.
        kept = [value for value in _attributes(model).values() if isinstance(value, Tensor | list | tuple)]
        kept = [item for value in kept for item in ([value] if isinstance(value, Tensor) else value)]
        memo = {id(item): item.detach().clone() for item in kept if isinstance(item, Tensor) and not item.is_leaf}
        with private_randomness():
            self.module = copy.deepcopy(model, memo).double().eval().requires_grad_(False)
        for module in self.module.modules():
            plain = {key: value for key, value in vars(module).items() if isinstance(value, Tensor)}
            vars(module).update({key: value.double() for key, value in plain.items() if value.is_floating_point()})

    def is_copy_of(self, model: nn.Module) -> bool:
        return _same(self._weights, stored_tensors(model)) and _same(self._settings, _settings(model))

    def has_weights_of(self, other: "Replica") -> bool:
        return _same(self._weights, other._weights)

    def arguments(self, batch: Batch) -> tuple[list[Any], dict[str, Any]]:
        """Fills the forward's parameters: by name from the graph, else as ``(data)`` or ``(x, edge_index, batch)``."""
        if isinstance(self.module, Sequential):
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            parameters = [inspect.Parameter(name, kind) for name in self.module.signature.param_dict]
        else:
            parameters = list(inspect.signature(self.module.forward).parameters.values())
        open_ = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        open_ = [p for p in open_ if p.name not in self.forward_kwargs]
        required = [p.name for p in open_ if p.default is p.empty]
        if not open_ and any(p.kind == p.VAR_POSITIONAL for p in parameters):
            return [batch.x, batch.edge_index, batch.batch], dict(self.forward_kwargs)
        names = [p.name for p in open_]
        if len(required) == 1 and not {"edge_index", "batch"} & set(names[1:]):
            return [batch], dict(self.forward_kwargs)
        known = {*batch.keys(), *_POSITIONAL, "edge_attr", "edge_weight", "num_graphs", "num_nodes"}
        unclaimed = [name for name in _POSITIONAL if name not in names]
        arguments = dict(self.forward_kwargs)
        for name in names:
            if name in known and (name in required or getattr(batch, name) is not None):
                arguments[name] = getattr(batch, name)
            elif name in required and unclaimed:
                arguments[name] = getattr(batch, unclaimed.pop(0))
            elif name in required:
                cause = f"its forward needs {name!r}, which the graphs do not have"
                raise UnsupportedModelError([Fault("model", cause, f"pass forward_kwargs={{{name!r}: ...}}")])
        leading = []
        for parameter in parameters:
            if parameter.name not in arguments or parameter.kind == parameter.KEYWORD_ONLY:
                break
            leading.append(arguments.pop(parameter.name))
        return leading, arguments

    def logits(self, graphs: Graphs) -> Tensor:
        """``[graphs, classes]``, before any softmax."""
        args, kwargs = self.arguments(to_batch(graphs))
        with Float64() as mode:
            try:
                output = self.module(*args, **kwargs)
            except (RuntimeError, IndexError, AttributeError, TypeError, AssertionError) as error:
                found = "no x" if graphs.x is None else f"{graphs.x.size(1)} feature(s) per node"
                cause = f"the model's forward fails on this batch ({found}): {type(error).__name__}: {error}"
                raise InvalidGraphError(cause) from error
        require_graph_level(output, graphs)
        return as_logits(mode.logits(output, binary=output.numel() == len(graphs)).reshape(len(graphs), -1).double())


def require_graph_level(output: Any, graphs: Graphs) -> None:
    if not isinstance(output, Tensor):
        cause = f"returns a {type(output).__name__}, not a tensor"
        raise UnsupportedModelError([Fault("model", cause, "wrap it in a module that returns the logits alone")])
    if output.dim() > 2 or ((len(graphs) > 1 or output.dim() == 2) and output.shape[:1] != (len(graphs),)):
        raise UnsupportedModelError([not_graph_level(output, graphs)])


def not_graph_level(output: Tensor, graphs: Graphs) -> Fault:
    what = "node-level outputs" if output.shape[:1] == (graphs.num_nodes,) else "outputs"
    cause = f"returns {what} of shape {list(output.shape)} for {len(graphs)} graph(s), not one row per graph"
    return Fault("model", cause, "end the model with a pooling step such as global_mean_pool(x, batch)")
