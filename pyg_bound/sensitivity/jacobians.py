"""Lemma 1: the Jacobian of one graph's logits with respect to each block."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyg_bound.program import Graphs, Program

#: Classes whose backward passes are held in memory together.
_CLASSES_AT_ONCE = 16


def logits_with(program: Program, graph: Graphs, weights: Mapping[str, Tensor]) -> Tensor:
    """``[classes]``, with ``weights`` in place of the program's own."""
    # With a presence the sparse products are plain ops, which torch.func can transform.
    presence = torch.ones_like(graph.edge_index[0], dtype=program.dtype)
    return program.with_weights(weights).logits(replace(graph, presence=presence, structure_cache={}))[0]


def block_jacobians(program: Program, graph: Graphs) -> dict[str, Tensor]:
    """``[classes, parameters]`` for each block, flattened row by row. A tied block's uses add up."""
    weights = {name: program.weights[name] for name in program.roles}
    found = torch.func.jacrev(partial(logits_with, program, graph), chunk_size=_CLASSES_AT_ONCE)(weights)
    if broken := [name for name, jacobian in found.items() if not bool(jacobian.isfinite().all())]:
        raise ValueError(f"the Jacobian of {', '.join(broken)} is not finite; the weights hold NaN or overflow")
    return {name: jacobian.reshape(program.num_classes, -1) for name, jacobian in found.items()}
