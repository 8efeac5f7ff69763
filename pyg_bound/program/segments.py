"""Index arithmetic on rows that are grouped in consecutive segments."""

from collections.abc import Iterator

import torch
from torch import Tensor


def offsets(counts: Tensor) -> Tensor:
    """Segment boundaries ``[0, c0, c0 + c1, …]``."""
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])


def take(values: Tensor, index: Tensor) -> Tensor:
    """``values[index]``, several times faster."""
    return values.index_select(0, index)


def expand(boundaries: Tensor, segments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Lists the members of the chosen segments.

    Returns:
        The members, the position in ``segments`` that each belongs to, and the new boundaries.
    """
    start = take(boundaries, segments)
    counts = take(boundaries[1:], segments) - start
    position = torch.repeat_interleave(counts)
    new = offsets(counts)
    return torch.arange(len(position), device=start.device) + take(start - new[:-1], position), position, new


def segment_sum(values: Tensor, segment: Tensor, size: int) -> Tensor:
    return values.new_zeros(size, *values.shape[1:]).index_add_(0, segment, values)


def segment_min(values: Tensor, segment: Tensor, size: int) -> Tensor:
    """The least value in each segment: +inf if it is empty, NaN if it holds one."""
    return values.new_full((size,), torch.inf).scatter_reduce(0, segment, values, "amin")


def smallest(values: Tensor, segment: Tensor, count: int) -> Tensor:
    """Positions of the ``count`` least values of each segment, by segment and then by value.

    Values equal in float32 tie and the earlier one wins, so that rounding, which varies with the
    batch, does not choose between symmetric candidates.
    """
    order = values.float().argsort(stable=True)
    grouped, regroup = take(segment, order).sort(stable=True)
    rank = torch.arange(len(order), device=order.device) - torch.searchsorted(grouped, grouped)
    return take(order, regroup)[rank < count]


def distinct_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """Rows among which every row appears, mostly without repeats, and where each one is."""
    everyone = torch.arange(len(values), device=values.device)
    keys = values.detach() @ (1 + torch.arange(values.size(1), device=values.device).to(values)).sin()
    keys, position = keys.unique(return_inverse=True)
    distinct = take(values, everyone.new_zeros(len(keys)).scatter_(0, position, everyone))
    # Rows that differ in their last bits can share a key.
    strays = (take(distinct, position) != values).any(1).nonzero()[:, 0]
    if not len(strays):
        return distinct, position
    return torch.cat([distinct, take(values, strays)]), position.index_copy(
        0, strays, len(keys) + everyone[: len(strays)]
    )


def chunk_scale(like: Tensor) -> int:
    """A CPU's chunks are sized for its cache. A GPU waits on launches unless they are this much larger."""
    return 16 if like.is_cuda else 1


def chunks(costs: Tensor, limit: float) -> Iterator[slice]:
    """Consecutive runs of items that cost about ``limit`` together, each at least one item long."""
    limit *= chunk_scale(costs)
    before = costs.cumsum(0) - costs
    start = 0
    for length in torch.unique_consecutive(before // limit, return_counts=True)[1].tolist():
        yield slice(start, start + length)
        start += length
