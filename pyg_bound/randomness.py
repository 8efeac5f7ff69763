"""Keeps other people's code away from the user's global random state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def private_randomness(seed: int | None = None) -> Iterator[None]:
    """Restores the global generators of Python, NumPy and torch on exit, seeding them first if asked."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=devices):
            # Without a seed this takes fresh entropy. PyG names the code it generates for a Sequential
            # by a draw from `random`, and a replayed draw would hand one model another's forward.
            random.seed(seed)
            if seed is not None:
                np.random.seed(seed % 2**32)
                torch.default_generator.manual_seed(seed)
                for device in devices:
                    torch.cuda.default_generators[device].manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
