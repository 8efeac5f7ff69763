"""What counts as a proved bound."""

import torch
from torch import Tensor


def proved(bounds: Tensor) -> Tensor:
    """Reads NaN and overflow as no bound at all."""
    return bounds.nan_to_num(-torch.inf, -torch.inf, -torch.inf)


def clear_of_rounding(bounds: Tensor, logits: Tensor) -> Tensor:
    """Reads a bound as 0 if float64 rounding alone could have made it positive."""
    return proved(bounds).where(bounds > 1e-10 * (1 + logits.abs().amax(1)), proved(bounds).clamp(max=0))
