"""Checks that a model which is not lowered is still a fixed function of one graph."""

from dataclasses import replace

import torch
from torch import Tensor

from pyg_bound.errors import Fault, InvalidGraphError, UnsupportedModelError
from pyg_bound.lowering.replica import Replica
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.segments import take
from pyg_bound.threat import Threat


def disagree(first: Tensor, second: Tensor) -> Tensor:
    """The rows in which two computations of the same logits differ by more than rounding."""
    if first.shape != second.shape:
        return torch.ones(len(first), dtype=torch.bool, device=first.device)
    scale = first.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    # A graph with a logit that is not finite counts as wrong, whatever the other side says.
    comparable = (first.isfinite() & second.isfinite()).all(1)
    return comparable & ((first - second).abs() > 1e-7 * (1 + scale)).any(1)


def black_box_logits(replica: Replica, graphs: Graphs, threat: Threat) -> Tensor:
    """The logits, after rerunning two graphs in other company to expose randomness and batch statistics."""
    logits, last = replica.logits(graphs), graphs.indices[-1:]
    for index in (last, torch.cat([last, last * 0, last])):
        if bool(disagree(take(logits, index), replica.logits(graphs.select(index))).any()):
            cause = "gives a graph other logits when run again or in another batch (dropout, batch statistics?)"
            raise UnsupportedModelError([Fault("model", cause, "make it deterministic and per-graph in eval mode")])
    if threat.flips and graphs.edge_attrs:
        try:
            reads_them = bool(disagree(logits, replica.logits(replace(graphs, edge_attrs={}))).any())
        except (InvalidGraphError, UnsupportedModelError):
            reads_them = True
        if reads_them:
            raise UnsupportedModelError([reads_edge_attributes(set(graphs.edge_attrs))])
    return logits


def ignores_edge_order(replica: Replica, graphs: Graphs, logits: Tensor) -> bool:
    """If it does not, enumerating flip sets does not cover the threat."""
    count = graphs.edge_index.size(1)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(count)).to(graphs.device)
    order = order[take(graphs.batch, graphs.edge_index[0, order]).argsort(stable=True)]
    return not bool(disagree(logits, replica.logits(graphs.with_edges(graphs.edge_index[:, order]))).any())


def reads_edge_attributes(names: set[str]) -> Fault:
    cause = f"reads {', '.join(sorted(names))}, which an inserted edge would not have"
    return Fault("model", cause, "use flips=0, or a model that reads no edge weights or attributes")
