"""Sees through ``torch.compile`` and data-parallel wrappers, as long as they leave the outputs alone."""

from typing import Any

from torch import nn
from torch._dynamo import OptimizedModule

from pyg_bound.errors import Fault, UnsupportedModelError
from pyg_bound.lowering.inspection import describe
from pyg_bound.lowering.origins import compiled_source, home, is_library


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside ``torch.compile`` and data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(model, OptimizedModule | nn.DataParallel | nn.parallel.DistributedDataParallel):
        return model
    require_transparent(model)
    return unwrap(model._orig_mod if isinstance(model, OptimizedModule) else model.module)


def require_transparent(wrapper: nn.Module, path: str = "") -> None:
    """A wrapper is left out of the copy, and with it whatever it adds."""
    where = describe(path, wrapper)
    if wrapper._forward_hooks or wrapper._forward_pre_hooks:
        advice = "remove the hook, or register it on the module inside"
        raise UnsupportedModelError([Fault(where, "is a wrapper with a forward hook of its own", advice)])
    for name in ("__call__", "forward", "train", "eval"):
        if not (_is_stock(getattr(wrapper, name)) or (name == "forward" and _runs_its_module(wrapper))):
            advice = "move its steps into the module inside"
            raise UnsupportedModelError([Fault(where, f"is a wrapper with a {name} of its own", advice)])


def _runs_its_module(wrapper: nn.Module) -> bool:
    source = compiled_source(wrapper.forward)
    runs = getattr(source, "__wrapped__" if home(source).startswith("torch._dynamo") else "__self__", None)
    return isinstance(wrapper, OptimizedModule) and runs is wrapper._orig_mod


def _is_stock(function: Any) -> bool:
    return is_library(function) and home(function).startswith(("torch.", "torch_geometric."))
