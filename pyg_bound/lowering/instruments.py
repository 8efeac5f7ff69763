"""What is attached to the replica, and to torch, for the length of a recording."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import MethodType
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_geometric.data import Batch

from pyg_bound.errors import Fault
from pyg_bound.lowering.inspection import describe
from pyg_bound.lowering.recorder import Recorder
from pyg_bound.lowering.registry import LAYERS
from pyg_bound.lowering.sizes import SizeWatch
from pyg_bound.lowering.symbols import Unsupported
from pyg_bound.program.wiring import Level


@contextmanager
def instrumented(recorder: Recorder, model: nn.Module) -> Iterator[None]:
    """Puts each registered rule in place of its layer's forward, and watches forward hooks."""
    with ExitStack() as stack:
        for path, module in model.named_modules():
            entry = LAYERS.get(type(module))
            if entry is not None and entry.rule is not None:
                guarded = wraps(type(module).forward)(_guarded(recorder, entry.rule, module.forward))
                forward = MethodType(guarded, module)
                stack.enter_context(patch.dict(vars(module), forward=forward))
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                watched = {key: _watched(recorder, hook, describe(path, module)) for key, hook in hooks.items()}
                stack.enter_context(patch.dict(hooks, watched))
        yield


def _guarded(recorder: Recorder, rule: Callable[..., Any], forward: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        try:
            return rule(self, *args, **kwargs)
        except Unsupported as refusal:
            recorder.log.refuse(*refusal.args, fatal=True)
        with recorder.paused():
            output = forward(*args, **kwargs)
            for tensor in _tensors(output):
                recorder.tag(tensor, recorder.unread(tensor))
        return output

    return guarded


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _watched(recorder: Recorder, hook: Callable[..., Any], where: str) -> Callable[..., Any]:
    def watched(module: nn.Module, *values: Any) -> Any:
        seen = {id(tensor): tensor._version for tensor in _tensors(values)}
        result = hook(module, *values)
        if any(seen.get(id(tensor)) != tensor._version for tensor in _tensors((values, result))):
            advice = "remove the hook, or pass blackbox=True"
            recorder.log.add(Fault(where, "has a forward hook that changes values", advice))
        return result

    return watched


class Unseen(TorchDispatchMode):
    """Catches tensor operations that pass the recorder by, as those in TorchScript and extensions do."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here.

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        recorder = self.recorder
        if recorder.is_watching and any(map(recorder.varies, tree_leaves((args, kwargs)))):
            advice = "call the plain Python function, or pass blackbox=True"
            recorder.log.refuse("runs compiled code, which cannot be recorded", advice, fatal=True)
        with recorder.paused():
            return func(*args, **(kwargs or {}))


def watch_counts(batch: Batch, sizes: SizeWatch) -> None:
    """A batch also knows its sizes as plain numbers, which no tensor is asked for."""
    kind = type(batch)

    def counted(level: Level) -> property:
        rows = sizes.builder.rows(level)

        def get(self: Batch) -> int:
            sizes.note(level)
            return sizes.count(rows, level)

        return property(get)

    members = {"num_graphs": counted("graph"), "num_nodes": counted("node")}
    object.__setattr__(batch, "__class__", type.__new__(type(kind), kind.__name__, (kind,), members))
