"""Finds which attributes a forward pass reads: those left by the last pass, lost in copying, or changed since."""

from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

from torch import nn

from pyg_bound.errors import Fault, InvalidGraphError, UnsupportedModelError
from pyg_bound.lowering.inspection import describe
from pyg_bound.lowering.origins import own_classes
from pyg_bound.lowering.replica import Replica
from pyg_bound.lowering.snapshot import Key, Settings, differences, settings
from pyg_bound.program.graphs import Graphs


def memory_faults(replica: Replica, example: Graphs) -> list[Fault]:
    """Storing activations or counting calls is harmless. Reading them back in a later pass is not."""
    before, written = _written(replica, example)
    modules = dict(replica.module.named_modules())
    return [
        Fault(
            describe(path, modules[path]),
            f"keeps {name!r} from one forward pass to the next (a cache, or hidden state)",
            "compute it afresh in each pass, or update it only if self.training",
        )
        for path, name in written
        if path in modules
        and not name.endswith("_hooks")  # A hook's closure is where it collects activations.
        and not type(modules[path]).__module__.startswith("torch.")
        and not (getattr(modules[path], "cached", False) and name.startswith("_cached"))  # Reported as cached=True.
        and _is_read_back(replica, example, modules[path], name, before.get((path, name)) is not None)
    ]


def copy_faults(replica: Replica, example: Graphs) -> list[Fault]:
    """The copy may lack an attribute only if the forward pass does not read it."""
    cause = "which a deep copy does not keep, or which reaches the original through a global"
    advice = "keep it in __getstate__ and __deepcopy__, and reach the model through self"
    places: dict[Any, str] = {path: describe(path, module) for path, module in replica.module.named_modules()}
    places |= {kind: kind.__name__ for kind in own_classes(replica.module)}
    return [
        Fault(places[owner], f"reads {name!r}, {cause}", advice)
        for owner, name in replica.lost
        if owner in places and _is_read(replica, example, (owner, name))
    ]


def reads_changed_setting(replica: Replica, other: Replica, example: Graphs) -> bool:
    """Whether the copies were made under different settings, other than counters, logs and those that go unread."""
    if not (changed := differences(replica.settings, other.settings)):
        return False
    _, written = _written(replica, example)
    return any(_is_read(replica, example, key) for key in changed if key not in written)


def _written(replica: Replica, example: Graphs) -> tuple[Settings, list[Key]]:
    """The state as it was, and what two passes changed in it."""
    before, written = _state(replica.module), []
    for graphs in (example, example.select(example.indices[:1].repeat(len(example) + 1))):
        with suppress(InvalidGraphError, UnsupportedModelError):
            replica.logits(graphs)
        written += differences(before, _state(replica.module))
    return before, list(dict.fromkeys(written))


def _is_read(replica: Replica, example: Graphs, key: Key) -> bool:
    """True too for whatever can be read without being looked up on a module."""
    (owner, name), modules = key, dict(replica.module.named_modules())
    if owner in modules and name not in ("__class__", "_modules"):
        return _is_read_back(replica, example, modules[owner], name, existed=False)
    if isinstance(owner, type) and isinstance(vars(owner).get(name), FunctionType) and name != "__call__":
        users = (module for module in modules.values() if owner in type(module).__mro__)
        return any(_is_read_back(replica, example, module, name, existed=False) for module in users)
    return True


def _state(model: nn.Module) -> Settings:
    buffers = {
        (path, name): tensor.clone()
        for path, module in model.named_modules()
        for name, tensor in module.named_buffers(recurse=False)
    }
    return {**settings(model), **buffers}


class _Sink:
    """Stands in for a counter or a log. It can be added to, and any other use is reported."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report
        self._fresh: dict[Any, Any] = {}

    def __add__(self, other: Any) -> "_Sink":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self._fresh[key] = value

    def __getitem__(self, key: Any) -> Any:
        return self._fresh[key]

    def __eq__(self, other: Any = None) -> bool:
        self._report()
        return False

    def append(self, item: Any) -> None:
        """Forgets the item."""

    __bool__ = __contains__ = __eq__
    extend = append


def _is_read_back(replica: Replica, example: Graphs, module: nn.Module, name: str, existed: bool) -> bool:
    """Runs a pass in which the module reports any use of the attribute before it is assigned."""
    kind, events = type(module), []
    sink = _Sink(lambda: events.append("read"))

    def get(self: nn.Module, key: str) -> Any:
        if key == name and not events:
            if existed and type(vars(self).get(key)) in (int, float, list, dict):
                return sink
            events.append("read")
        return kind.__getattribute__(self, key)

    def assign(self: nn.Module, key: str, value: Any) -> None:
        if value is not sink:
            events.extend(["written"] * (key == name))
            kind.__setattr__(self, key, value)

    module.__class__ = type(kind.__name__, (kind,), {"__getattribute__": get, "__setattr__": assign})
    try:
        replica.logits(example)
    except InvalidGraphError:
        events.append("read")
    except UnsupportedModelError:
        pass  # The output is at fault, which is reported on its own.
    finally:
        object.__setattr__(module, "__class__", kind)
    return events[:1] == ["read"]
