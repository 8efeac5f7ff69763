"""Picking nodes by a score, without letting node order or rounding decide ties."""

import torch
from torch import Tensor

# Sums of the same terms in another order differ by a few units in the last place.
_NOISE = 8


def unit_range(scores: Tensor) -> Tensor:
    """Min-max scaling. Scores that differ by rounding alone all become 0."""
    lowest, highest = scores.aminmax()
    if highest - lowest <= _NOISE * torch.finfo(scores.dtype).eps * highest.abs():
        return torch.zeros_like(scores)
    return (scores - lowest) / (highest - lowest)


def largest(scores: Tensor, count: int, seed: int) -> Tensor:
    """The positions of the ``count`` largest scores, best first, with ties broken at random."""
    lots = torch.randperm(len(scores), generator=torch.Generator().manual_seed(seed)).to(scores.device)
    cutoff = scores.topk(count).values[-1]
    tied = torch.isclose(scores, cutoff, rtol=_NOISE * torch.finfo(scores.dtype).eps, atol=0)
    return lots[cutoff.where(tied, scores)[lots].argsort(descending=True, stable=True)[:count]]
