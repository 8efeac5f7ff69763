"""Checks that a model which is not lowered is still a fixed function of one graph."""

import random
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from pyg_bound.errors import Fault, InvalidGraphError, UnsupportedModelError
from pyg_bound.lowering.replica import Replica
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.segments import offsets, take
from pyg_bound.threat import Threat


def disagree(first: Tensor, second: Tensor) -> Tensor:
    """The rows in which two computations of the same logits differ by more than rounding."""
    if first.shape != second.shape:
        return torch.ones(len(first), dtype=torch.bool, device=first.device)
    scale = first.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    # A graph with a logit that is not finite counts as wrong, whatever the other side says.
    comparable = (first.isfinite() & second.isfinite()).all(1)
    return comparable & ((first - second).abs() > 1e-7 * (1 + scale)).any(1)


def random_state() -> tuple[Any, ...]:
    """The global generators of Python, NumPy and, last, torch."""
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position, torch.get_rng_state().numpy().tobytes()


def _refuse(cause: str) -> NoReturn:
    raise UnsupportedModelError([Fault("model", cause, "make it deterministic and per-graph in eval mode")])


def _after_stranger(graph: Graphs, copies: int, gain: int) -> Graphs:
    """The graph behind another, of ``copies`` times its size, whose features and mean degree are different."""
    both = graph.select(graph.indices.repeat(copies + 1))
    ends = torch.tensor([0, copies, copies + 1], device=graph.device)
    start = copies * graph.num_nodes
    x = None if both.x is None else torch.cat([both.x[:1].expand(start, -1) * gain, both.x[start:]])
    # The stranger keeps just the edges of its first node.
    kept = (both.edge_index == 0).any(0) | (both.edge_index[0] >= start)
    return replace(
        both,
        x=x,
        edge_index=both.edge_index[:, kept],
        ptr=both.ptr[ends],
        edge_ptr=offsets(kept.long())[both.edge_ptr[ends]],
        y=both.y[:2],
        edge_attrs={name: value[kept] for name, value in both.edge_attrs.items()},
        graph_attrs={name: value[:2] for name, value in both.graph_attrs.items()},
        structure_cache={},
    )


def _is_per_graph(replica: Replica, graphs: Graphs, logits: Tensor) -> bool:
    """Reruns graphs in other company. A lone graph's own copies would share its statistics and its padding."""
    smallest, last = graphs.sizes.argmin()[None], graphs.indices[-1:]
    for index in (smallest, torch.cat([last, last * 0, last])):
        if bool(disagree(take(logits, index), replica.logits(graphs.select(index))).any()):
            return False
    for copies, gain in ((1, 1), (2, 1), (1, -8)):
        # A model may have a largest size, or accept only some features.
        with suppress(InvalidGraphError):
            again = replica.logits(_after_stranger(graphs.select(smallest), copies, gain))[1:]
            if bool(disagree(take(logits, smallest), again).any()):
                return False
    return True


def black_box_logits(replica: Replica, graphs: Graphs, threat: Threat) -> Tensor:
    """The logits, if no check shows them to depend on chance or on the rest of the batch."""
    before = random_state()
    logits = replica.logits(graphs)
    if random_state() != before:
        _refuse("draws random numbers in eval mode (dropout?)")
    if not _is_per_graph(replica, graphs, logits):
        _refuse("gives a graph other logits when run again or in another batch (batch statistics, padding?)")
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
    # Graphs with few edges have few orders, so they are also tried with each first node's edges toggled.
    others = graphs.local_index.nonzero()[:, 0]
    toggled = graphs.toggled(take(graphs.ptr, take(graphs.batch, others)), others)
    for version, expected in ((graphs, logits), (toggled, replica.logits(toggled))):
        count = version.edge_index.size(1)
        shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(count))
        for order in (shuffled, torch.arange(count).flip(0)):
            edges = version.edge_index[:, order.to(graphs.device)]
            edges = edges[:, take(graphs.batch, edges[0]).argsort(stable=True)]
            if bool(disagree(expected, replica.logits(version.with_edges(edges))).any()):
                return False
    return True


def reads_edge_attributes(names: set[str]) -> Fault:
    cause = f"reads {', '.join(sorted(names))}, which an inserted edge would not have"
    return Fault("model", cause, "use flips=0, or a model that reads no edge weights or attributes")
