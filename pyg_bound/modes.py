"""Keeps the caller's torch modes away from our work."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


def default_device(device: torch.device) -> AbstractContextManager:
    """Setting it slows every call into torch, so it is set only if it differs."""
    return nullcontext() if torch.get_default_device() == device else device


@contextmanager
def own_modes(gradients: bool = False) -> Iterator[None]:
    """Sets aside inference mode, the gradient mode, autocast and the default device."""
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        default_device(torch.device("cpu")),
    ):
        yield
