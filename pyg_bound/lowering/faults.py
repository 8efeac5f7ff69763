"""Collects the causes of a refusal, each with the module and the line at which it arose."""

import os
import sys
from collections.abc import Iterator
from types import FrameType

import torch
import torch_geometric
from torch import nn

from pyg_bound.errors import BLACKBOX_ADVICE, Fault
from pyg_bound.lowering.inspection import describe
from pyg_bound.lowering.origins import is_library
from pyg_bound.lowering.snapshot import GENERATED

_TORCH, _PYG = (os.path.dirname(module.__file__ or "") + os.sep for module in (torch, torch_geometric))
_OWN_CODE = os.path.dirname(__file__) + os.sep
_LAYER_CODE = tuple(os.path.join(_PYG, folder, "") for folder in ("nn", "utils"))
_RULES = ("layer_rules.py", "primitives.py")


class FaultLog:
    """The faults of one recording.

    Attributes:
        fatal: A fault counts even if its result never reaches the output.
    """

    def __init__(self, model: nn.Module) -> None:
        self.fatal = False
        self._faults: dict[tuple[str, str], Fault] = {}
        self._paths = {id(module): describe(path, module) for path, module in model.named_modules()}

    @property
    def faults(self) -> list[Fault]:
        return list(self._faults.values())

    def add(self, *faults: Fault) -> None:
        self.fatal = True
        self._faults.update({fault[:2]: fault for fault in faults})

    def refuse(self, cause: str, advice: str = BLACKBOX_ADVICE, *, fatal: bool = False) -> None:
        where, line, in_library = self.location()
        self.fatal |= fatal
        # One entry is enough for a library's layer or a line of code, however many of its steps have no rule.
        key = cause if "in eval mode" in cause else "" if in_library else f"{line or cause} {advice}"
        self._faults.setdefault((where, key), Fault(where, cause + line, advice))

    def location(self) -> tuple[str, str, bool]:
        """The innermost module that is running, the line of the user's code, and whether it is a library's module."""
        line = ""
        for frame in _stack():
            filename = frame.f_code.co_filename
            if not line and not filename.startswith((_TORCH, _PYG, _OWN_CODE)):
                line = f" ({os.path.basename(filename)}, line {frame.f_lineno})"
            module = frame.f_locals.get("self")
            if id(module) in self._paths:
                in_library = is_library(type(module))
                return self._paths[id(module)], "" if in_library else line, in_library
        return "model", "", False


def asked_by_user() -> bool:
    """The running torch call comes from the model's own code, not from a layer of PyG or a rule of ours."""
    for frame in _stack():
        filename = frame.f_code.co_filename
        if filename.startswith(_OWN_CODE) and filename.endswith(_RULES):
            return False
        if not filename.startswith((_TORCH, _OWN_CODE)):
            return not (filename.startswith(_LAYER_CODE) or frame.f_globals.get("__name__", "").endswith(GENERATED))
    return True


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
