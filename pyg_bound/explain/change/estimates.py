"""Contributions for models without paths. Each function returns ``[changed edges + 1, classes]``."""

import torch
from torch import Tensor

from pyg_bound.explain.change.paths import by_class, relaxed
from pyg_bound.explain.change.predictor import Predictor, target_logits, versions_per_batch
from pyg_bound.explain.change.versions import Change
from pyg_bound.program.ops import Select, Source, is_propagation
from pyg_bound.program.program import Program
from pyg_bound.program.segments import take
from pyg_bound.program.wiring import row_owner

STEPS = 64
ORDERS = 16
#: The most changed edges for which the model is rerun along random orders.
MAX_ORDERED = 1000


def has_gradients(program: Program) -> bool:
    """A neighbour of weight zero would still take part in a maximum or a median."""
    return not any(isinstance(op, Select) and is_propagation(op) for op in program.ops)


@torch.enable_grad()
def integrated_gradients(program: Program, change: Change) -> Tensor:
    """By the midpoint rule, along the line on which all edge weights and features move together."""
    positions = (torch.arange(STEPS, dtype=torch.float64, device=change.both.device) + 0.5) / STEPS
    totals = []
    for batch in positions.split(versions_per_batch(change)):
        switches = batch[:, None].repeat(1, len(change) + 1).requires_grad_()
        before, after = (relaxed(change, side, switches) for side in (0, 1))
        values: list[Tensor] = []
        for op, level in zip(program.ops, program.levels, strict=True):
            value = program.step(op, [values[index] for index in op.inputs], before)
            if isinstance(op, Source):
                value = value.lerp(program.step(op, [], after), take(switches[:, -1:], row_owner(level, before)))
            values.append(value)
        totals.append(by_class(target_logits(values[-1], before), switches).sum(0))
    return torch.stack(totals).sum(0) / STEPS


def ordered_contributions(predictor: Predictor, change: Change, seed: int) -> Tensor:
    """Sampled Shapley values: each switch's mean effect when all are thrown one by one, in random orders."""
    count, generator = len(change) + 1, torch.Generator().manual_seed(seed)
    if len(change) > MAX_ORDERED:
        raise ValueError(f"{len(change):,} changed edges are too many to rerun this model for; at most {MAX_ORDERED:,}")
    ranks = torch.rand(ORDERS // 2, count, generator=generator).argsort(1).to(change.both.device)
    # With each order's reverse, exchanging the graphs negates the result.
    ranks = torch.cat([ranks, count - 1 - ranks])
    switches = ranks[:, None] < torch.arange(count + 1, device=ranks.device)[:, None]
    steps = predictor.rerun(change, switches.flatten(0, 1)).view(ORDERS, count + 1, -1).diff(dim=1)
    return steps.take_along_dim(ranks[..., None], 1).mean(0)
