"""Sees through ``torch.compile`` and data-parallel wrappers, as long as they leave the outputs alone."""

from typing import Any

from torch import nn

from pyg_bound.errors import Fault, UnsupportedModelError
from pyg_bound.lowering.inspection import describe
from pyg_bound.lowering.snapshot import is_library


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside ``torch.compile`` and data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    if (key := "module" if is_parallel else "_orig_mod") not in model._modules:
        return model
    require_transparent(model)
    return unwrap(getattr(model, key))


def require_transparent(wrapper: nn.Module, path: str = "") -> None:
    """A wrapper is left out of the copy, and with it whatever it adds."""
    where = describe(path, wrapper)
    if wrapper._forward_hooks or wrapper._forward_pre_hooks:
        advice = "remove the hook, or register it on the module inside"
        raise UnsupportedModelError([Fault(where, "is a wrapper with a forward hook of its own", advice)])
    if not (_is_stock(wrapper.__call__) and (_is_stock(wrapper.forward) or compiled_source(wrapper.forward))):
        advice = "move its steps into the module inside"
        raise UnsupportedModelError([Fault(where, "is a wrapper with a forward of its own", advice)])


def compiled_source(function: Any) -> Any:
    """What a function or method that ``torch.compile`` made runs, and None for anything else."""
    is_compiled = _home(function).startswith("torch._dynamo")
    return getattr(function, "_torchdynamo_orig_callable", None) if is_compiled else None


def _is_stock(function: Any) -> bool:
    return is_library(function) and _home(function).startswith(("torch.", "torch_geometric."))


def _home(function: Any) -> str:
    """The module that holds the code. ``functools.wraps`` copies ``__module__`` and attributes, but not this."""
    return getattr(function, "__globals__", {}).get("__name__", "")
