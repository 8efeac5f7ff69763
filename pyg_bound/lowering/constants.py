"""Reads the steps that no graph influences, such as transposing or normalising a weight."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_unflatten

from pyg_bound.lowering.builder import Builder
from pyg_bound.lowering.precision import Float64
from pyg_bound.lowering.symbols import Constant


def derived(builder: Builder, func: Any, name: str, result: Any, symbols: list[Any], spec: Any) -> Any:
    """Constants computed from other constants, in a way that can be replayed on new weights."""
    parts = [symbol for symbol in symbols if isinstance(symbol, Constant)]
    if not parts:
        return builder.fixed(result)
    if any(result is part.value for part in parts):
        return next(part for part in parts if result is part.value)
    settings = [symbol for symbol in symbols if not isinstance(symbol, Constant | torch.device)]
    placed = [isinstance(symbol, Constant) for symbol in symbols]

    def replay(*tensors: Tensor, pick: int | None = None) -> Tensor:
        remaining = iter(tensors)
        args, kwargs = tree_unflatten([next(remaining) if p else s for p, s in zip(placed, symbols, strict=True)], spec)
        value = Float64().run(func, name, args, kwargs) if tensors[0].dtype == torch.float64 else func(*args, **kwargs)
        return value if pick is None else value[pick]

    key = f"{func.__name__} {name} {spec} {placed} {settings}"
    if isinstance(result, Tensor):
        return builder.derive(key, replay, *parts)
    picks = range(len(result))
    return tuple(builder.derive(f"{key} {i}", partial(replay, pick=i), *parts) for i in picks)
