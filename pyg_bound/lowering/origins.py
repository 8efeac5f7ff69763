"""Whose a piece of code is, and what it refers to."""

import dis
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

_LIBRARIES = {
    "torch",
    "torch_geometric",
    "torchmetrics",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "logging",
}


def is_library(kind: Any) -> bool:
    name = kind.__name__ if isinstance(kind, ModuleType) else getattr(kind, "__module__", None)
    return (name or "").partition(".")[0] in _LIBRARIES


def own_classes(model: nn.Module) -> set[type]:
    """The classes of its modules, and their bases, that are not a library's."""
    leaves = set(map(type, model.modules()))
    return {kind for leaf in leaves for kind in leaf.__mro__[:-1] if not is_library(kind)}


def home(function: Any) -> str:
    """The module that holds the code. ``functools.wraps`` copies ``__module__`` and attributes, but not this."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def compiled_source(function: Any) -> Any:
    """What a function or method that ``torch.compile`` made runs, and None for anything else."""
    is_compiled = home(function).startswith("torch._dynamo")
    return getattr(function, "_torchdynamo_orig_callable", None) if is_compiled else None


def captured(function: FunctionType) -> list[Any]:
    """Its defaults and what it closes over or, of a library's decorator, just the function inside."""
    if compiled_source(function) is not None or is_library(function):
        return [function.__wrapped__] if hasattr(function, "__wrapped__") else []
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return [*defaults, *map(contents, function.__closure__ or ())]


def contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@lru_cache(maxsize=1024)
def global_names(code: CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in global_names(constant)]
    return tuple(dict.fromkeys(names + inner))


@lru_cache(maxsize=1024)
def all_names(code: CodeType) -> tuple[str, ...]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in all_names(constant)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))
