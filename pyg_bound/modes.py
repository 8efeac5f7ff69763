"""Keeps the caller's torch modes away from our work."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def own_modes(gradients: bool = False) -> Iterator[None]:
    """Sets aside inference mode, the gradient mode and autocast."""
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
