"""One recorded forward pass, from tagged inputs to a program."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import itemgetter
from types import MethodType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch_geometric.data import Batch
from torch_geometric.nn import GINConv, GINEConv

from pyg_bound.errors import Fault
from pyg_bound.intake import to_batch
from pyg_bound.lowering.builder import Builder
from pyg_bound.lowering.inspection import describe
from pyg_bound.lowering.recorder import Recorder
from pyg_bound.lowering.registry import LAYERS
from pyg_bound.lowering.replica import Replica, all_tensors, not_graph_level
from pyg_bound.lowering.symbols import Categories, Constant, EdgeList, Head, Membership, Unknown, Unsupported, Value
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.ops import Activate, Input
from pyg_bound.program.program import Program
from pyg_bound.program.wiring import Edges, Level


@dataclass(frozen=True)
class Recording:
    """A program, or the faults that prevent one."""

    program: Program | None
    faults: list[Fault]
    sizes_read: dict[Level, str]


def record(replica: Replica, graphs: Graphs) -> Recording:
    # A thread of its own has no profiler to displace, and none of the caller's torch modes.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_record, replica, graphs).result()


def _record(replica: Replica, graphs: Graphs) -> Recording:
    recorder = Recorder(Builder(graphs), replica.module)
    batch = to_batch(graphs)
    _tag_inputs(recorder, batch, graphs)
    _tag_weights(recorder, replica)
    args, kwargs = replica.arguments(batch)
    with torch.no_grad(), _instrumented(recorder, replica.module):
        sys.setprofile(recorder.profile)
        try:
            with recorder:
                output = replica.module(*args, **kwargs)
        except Exception as error:
            cause = f"fails on a generated batch of {len(graphs)} small graphs with {type(error).__name__}: {error}"
            return Recording(None, [*recorder.faults.values(), Fault("model", cause, "pass blackbox=True")], {})
        finally:
            sys.setprofile(None)
    logits = _find_logits(recorder, output, graphs)
    if logits is None or recorder.fatal:
        return Recording(None, list(recorder.faults.values()), {})
    return Recording(recorder.builder.finish(logits), [], recorder.sizes_read)


def _tag_inputs(recorder: Recorder, batch: Batch, graphs: Graphs) -> None:
    builder = recorder.builder
    if graphs.x is not None and graphs.x.is_floating_point():
        recorder.tag(batch.x, builder.source(Input((), "x"), graphs.x.size(1), "node"))
    elif graphs.x is not None:
        recorder.tag(batch.x, Categories(tuple(range(graphs.x.size(1)))))
    recorder.tag(batch.edge_index, EdgeList(Edges()))
    recorder.tag(batch.batch, Membership())
    levels: dict[Any, Level] = {"node": "node", "edge": Edges(), "graph": "graph"}
    for kind, level in levels.items():
        for name, value in getattr(graphs, f"{kind}_attrs").items():
            if value.dim() <= 2:
                width = value.size(1) if value.dim() == 2 else 1
                recorder.tag(batch[name], builder.source(Input((), kind, name), width, level))


def _tag_weights(recorder: Recorder, replica: Replica) -> None:
    gins = [module for module in replica.module.modules() if isinstance(module, GINConv | GINEConv)]
    settings = {id(gin.eps) for gin in gins if not isinstance(gin.eps, nn.Parameter)}
    for path, tensor in all_tensors(replica.module).items():
        recorder.tag(tensor, Constant(path, path, id(tensor) not in settings, tensor, itemgetter(path)))
    for name, value in replica.forward_kwargs.items():
        if isinstance(value, Tensor):
            recorder.tag(value, Constant(f"argument {name}", name, True, value, recorder.builder.fixed(value).read))


@contextmanager
def _instrumented(recorder: Recorder, model: nn.Module) -> Iterator[None]:
    """Puts each registered rule in place of its layer's forward, and watches forward hooks."""
    with ExitStack() as stack:
        for path, module in model.named_modules():
            entry = LAYERS.get(type(module))
            if entry is not None and entry.rule is not None:
                forward = MethodType(_guarded(recorder, entry.rule, module.forward), module)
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
            recorder.refuse(*refusal.args, fatal=True)
        with recorder.paused():
            output = forward(*args, **kwargs)
            for tensor in _tensors(output):
                recorder.tag(tensor, Unknown())
        return output

    return guarded


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _watched(recorder: Recorder, hook: Callable[..., Any], where: str) -> Callable[..., Any]:
    def watched(module: nn.Module, *values: Any) -> Any:
        seen = {id(tensor): tensor._version for tensor in _tensors(values)}
        result = hook(module, *values)
        if any(seen.get(id(tensor)) != tensor._version for tensor in _tensors((values, result))):
            recorder.fatal = True
            recorder.faults[where, "hook"] = Fault(
                where, "has a forward hook that changes values", "remove the hook, or pass blackbox=True"
            )
        return result

    return watched


def _find_logits(recorder: Recorder, output: Any, graphs: Graphs) -> Value | None:
    builder = recorder.builder
    symbol = recorder.symbol(output)
    symbol = symbol.logits if isinstance(symbol, Head) else symbol
    if isinstance(output, Tensor) and output.shape[:1] != (len(graphs),):
        recorder.faults["model", "level"] = not_graph_level(output, graphs)
    elif isinstance(symbol, Value):
        last = builder.op(symbol)
        is_probability = isinstance(last, Activate) and last.name == "sigmoid" and builder.width(symbol) == 1
        return Value(last.inputs[0]) if is_probability else symbol
    elif not recorder.faults:
        recorder.refuse("returns something that is not computed from the graph by supported steps")
    return None
