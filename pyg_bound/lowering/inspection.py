"""Faults that show in a model's modules without running it."""

from collections.abc import Iterator

import torch
from torch import nn
from torch_geometric.nn import MessagePassing

from pyg_bound.errors import Fault
from pyg_bound.lowering.registry import LAYERS
from pyg_bound.lowering.snapshot import GENERATED

_BEHAVIOUR = {"forward", "__call__", "message", "aggregate", "update", "message_and_aggregate", "edge_update"}
_BEHAVIOUR |= {"__norm__", "propagate", "edge_updater"}


def describe(path: str, module: nn.Module) -> str:
    return f"{path or 'model'} ({type(module).__name__})"


def state_faults(model: nn.Module) -> Iterator[Fault]:
    """What makes a model no fixed function of one graph, so that not even a black box can be certified."""
    for path, module in model.named_modules():
        if isinstance(module, MessagePassing) and getattr(module, "cached", False):
            cause = "has cached=True, so it keeps the first adjacency that it sees"
            yield Fault(describe(path, module), cause, "set cached=False")


def reading_faults(model: nn.Module) -> Iterator[Fault]:
    """What would make a module differ from the layer that it looks like."""
    for path, module in model.named_modules():
        where = describe(path, module)
        if isinstance(module, torch.jit.ScriptModule):
            yield Fault(where, "is TorchScript, which cannot be recorded", "pass the module before scripting")
        known = next((kind for kind in type(module).__mro__ if kind in LAYERS), None)
        if known is None:
            continue
        if overridden := _overridden(module, known):
            yield Fault(where, f"overrides {', '.join(sorted(overridden))} of {known.__name__}")
        if LAYERS[known].rule and isinstance(module, MessagePassing):
            inner = [key for key, hooks in vars(module).items() if hooks and key.endswith("_hooks")]
            if module.explain or any(not key.startswith(("_forward", "_backward", "_load", "_state")) for key in inner):
                yield Fault(where, "has message-passing hooks or an explainer's mask", "remove them")


def _overridden(module: nn.Module, known: type) -> set[str]:
    lineage = type(module).__mro__
    names: set[str] = set()
    for owner in (module, *lineage[: lineage.index(known)]):
        if not getattr(owner, "__module__", "").startswith("torch.") or owner is module:
            for name in _BEHAVIOUR & vars(owner).keys():
                # PyG compiles `propagate` and `edge_updater` into each class, from a template.
                source = getattr(vars(owner)[name], "__module__", None) or ""
                if not source.endswith(GENERATED) and source != MessagePassing.__module__:
                    names.add(name)
    return names
