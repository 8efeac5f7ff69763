"""The tables of rules: for layers, for torch functions and for PyG's utilities."""

import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import nn

R = TypeVar("R", bound=Callable[..., Any])


@dataclass(frozen=True)
class LayerEntry:
    """``rule`` stands in for the layer's forward. Without one, the forward itself is recorded."""

    rule: Callable[..., Any] | None
    note: str


LAYERS: dict[type[nn.Module], LayerEntry] = {}
#: Rules by the name of a torch function or tensor method, without its underscores.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
#: Rules for Python functions that are read as one step, by their code.
UTILITIES: dict[CodeType, Callable[..., Any]] = {}


def register_rule(layer_type: type[nn.Module], note: str = "") -> Callable[[R], R]:
    """Registers a function that computes what ``layer_type.forward`` does, out of supported steps.

    The function takes the layer and then the forward's own arguments. It applies to that exact type,
    since a subclass may override anything. Check it with :func:`pyg_bound.testing.check_rule`.
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, nn.Module)):
        raise TypeError(f"register_rule takes a torch.nn.Module class, not {layer_type!r}")

    def register(rule: R) -> R:
        LAYERS[layer_type] = LayerEntry(rule, note)
        return rule

    return register


def function_rule(*names: str) -> Callable[[R], R]:
    def register(rule: R) -> R:
        FUNCTIONS.update(dict.fromkeys(names, rule))
        return rule

    return register


def utility_rule(function: Callable[..., Any]) -> Callable[[R], R]:
    def register(rule: R) -> R:
        UTILITIES[inspect.unwrap(function).__code__] = rule
        return rule

    return register


def supported_layers() -> str:
    """A Markdown table of the registered layers."""
    rows = [
        f"| `{kind.__module__.partition('.')[0]}.nn.{kind.__name__}` | {entry.note} |"
        for kind, entry in LAYERS.items()
        if kind.__module__.startswith("torch")
    ]
    return "\n".join(["| layer | notes |", "|---|---|", *rows])


def supported_functions() -> str:
    """The torch functions and PyG utilities that have a rule, as Markdown."""
    public = (name for name in FUNCTIONS if any(hasattr(home, name) for home in (torch, torch.Tensor, nn.functional)))
    utilities = (code.co_name for code in UTILITIES if code.co_name not in ("forward", "attend"))
    lists = {"torch": public, "PyG": utilities}
    lines = [f"- **{home}:** " + ", ".join(f"`{name}`" for name in sorted(names)) for home, names in lists.items()]
    return "\n".join(textwrap.fill(line, 120, subsequent_indent="  ") for line in lines)
