"""One recorded forward pass, from tagged inputs to a program."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import GINConv, GINEConv

from pyg_bound.errors import Fault, UnsupportedModelError
from pyg_bound.export import to_batch
from pyg_bound.lowering.builder import Builder
from pyg_bound.lowering.calling import scores_in
from pyg_bound.lowering.finishing import finish
from pyg_bound.lowering.instruments import Unseen, instrumented, watch_counts
from pyg_bound.lowering.recorder import Recorder
from pyg_bound.lowering.replica import Replica
from pyg_bound.lowering.snapshot import all_tensors
from pyg_bound.lowering.symbols import Categories, Constant, EdgeList, Head, Membership, Value
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.ops import Activate, Input
from pyg_bound.program.program import Program
from pyg_bound.program.wiring import Edges, Level

_UNREAD = Fault("model", "returns something that is not computed from the graph by supported steps")


@dataclass(frozen=True)
class Recording:
    """A program, or the faults that prevent one."""

    program: Program | None
    faults: list[Fault]
    sizes_read: dict[Level, str]


def record(replica: Replica, graphs: Graphs, thorough: bool = True) -> Recording:
    """Records the replica on ``graphs``. Only a ``thorough`` recording, which is slower, notices compiled code."""
    # A thread of its own has no profiler to displace, and none of the caller's torch modes.
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(_record, replica, graphs, thorough).result()
        if found.program is not None:
            return found
        later = thread.submit(_record, replica, graphs, thorough, diagnose=True).result().faults
    known = {fault.path for fault in found.faults}
    return Recording(
        None, found.faults + [fault for fault in later if fault.path not in known and fault != _UNREAD], {}
    )


def _record(replica: Replica, graphs: Graphs, thorough: bool, diagnose: bool = False) -> Recording:
    recorder = Recorder(Builder(graphs), replica.module, diagnose)
    log, batch = recorder.log, to_batch(graphs)
    _tag_inputs(recorder, batch, graphs)
    _tag_weights(recorder, replica)
    watch_counts(batch, recorder.sizes)
    args, kwargs = replica.arguments(batch)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), instrumented(recorder, replica.module):
        sys.setprofile(recorder.profile)
        try:
            with Unseen(recorder) if thorough else nullcontext(), recorder:
                output = replica.module(*args, **kwargs)
        except Exception as error:
            cause = f"fails on a generated batch of {len(graphs)} small graphs with {type(error).__name__}: {error}"
            return Recording(None, [*log.faults, Fault("model", cause, "pass blackbox=True")], {})
        finally:
            sys.setprofile(None)
    logits = _find_logits(recorder, output, graphs)
    if logits is None or log.fatal or diagnose:
        return Recording(None, log.faults or [_UNREAD], {})
    return Recording(finish(recorder.builder, logits), [], recorder.sizes.read)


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


def _find_logits(recorder: Recorder, output: Any, graphs: Graphs) -> Value | None:
    try:
        symbol = recorder.symbol(scores_in(output, graphs))
    except UnsupportedModelError as refusal:
        recorder.log.add(*refusal.faults)
        return None
    if isinstance(symbol, Head):
        return symbol.logits
    if not isinstance(symbol, Value):
        return None
    last = recorder.builder.op(symbol)
    is_probability = isinstance(last, Activate) and last.name == "sigmoid" and recorder.builder.width(symbol) == 1
    return Value(last.inputs[0]) if is_probability else symbol
