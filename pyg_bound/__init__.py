"""Proved bounds on how often an attacker can fool a PyTorch Geometric graph classifier."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyg_bound.effort import Effort
from pyg_bound.errors import InvalidGraphError, UnsupportedModelError
from pyg_bound.threat import Threat

if TYPE_CHECKING:
    from pyg_bound.bounds import Limits
    from pyg_bound.hook import BoundHook
    from pyg_bound.lowering import register_rule
    from pyg_bound.report import Report

__version__ = "0.2.0"
__all__ = [
    "BoundHook",
    "Effort",
    "InvalidGraphError",
    "Limits",
    "Report",
    "Threat",
    "UnsupportedModelError",
    "register_rule",
]

# Loaded on first use, so that `pyg-bound --help` does not wait for torch.
_HOMES = {"BoundHook": "hook", "Limits": "bounds", "Report": "report", "register_rule": "lowering"}
_SUBPACKAGES = ("attacks", "datasets", "defenses", "explain", "models", "testing", "uncertainty")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
