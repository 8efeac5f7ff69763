"""Runs a model in float64 whatever casts it makes, and finds its logits behind a final softmax."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_CASTS = {"float", "half", "bfloat16"}
_HEADS = {"softmax", "log_softmax", "sigmoid", "log_sigmoid", "special_expit"}
#: Functions whose result holds the numbers of their first argument.
RESHAPES = {"view", "reshape", "squeeze", "unsqueeze", "flatten", "view_as", "reshape_as", "clone", "contiguous"}
RESHAPES |= {"detach", "to", "double", "cpu", "cuda", "type", "type_as", *_CASTS}
_KEEPS_HEAD = {"exp", "log", *RESHAPES}
_ORDERINGS = {"sort", "argsort", "topk"}
_FACTORIES = {"tensor", "as_tensor", "full", "linspace", "arange"}


def function_name(func: Callable[..., Any]) -> str:
    """``add`` for ``torch.add``, ``Tensor.add_`` and ``Tensor.__add__``; ``shape`` for that property."""
    name = getattr(func, "__name__", str(func))
    if type(func).__module__ == "torch._ops" and not str(func).startswith("aten."):
        return str(func)  # A custom operator may have any name.
    return (func.__self__.__name__ if name in ("__get__", "__set__") else name).strip("_")  # type: ignore[attr-defined]


def _widen(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.double() if argument.dtype in _NARROW else argument
    return torch.float64 if isinstance(argument, torch.dtype) and argument in _NARROW else argument


def _ordered(func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Breaks ties by position. Symmetric nodes tie, and the last bits of their scores vary with the batch."""
    if not (args and args[0].is_floating_point() and args[0].dim()):
        return func(*args, **kwargs)
    names = ("k", "dim", "largest") if name == "topk" else ("dim", "descending")
    options = {**dict(zip(names, args[1:], strict=False)), **kwargs}
    dim, descending = options.get("dim", -1), options.get(names[-1], name == "topk")
    order = args[0].float().argsort(dim=dim, descending=descending, stable=True)
    order = order.narrow(dim, 0, options["k"]) if name == "topk" else order
    return order if name == "argsort" else getattr(torch.return_types, name)((args[0].gather(dim, order), order))


class Float64(TorchFunctionMode):
    """Widens every narrower float, and remembers the input of each softmax and sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        self._heads: dict[int, tuple[Tensor, int, Tensor, bool]] = {}

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self.run(func, function_name(func), args, kwargs or {})

    def run(self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_inference_mode_enabled():
            # An inference tensor has no version, by which to notice changes in place.
            with torch.inference_mode(False):
                return self.run(func, name, args, kwargs)
        func = Tensor.double if name in _CASTS else func
        head = self._head_of(name, args, kwargs) if name in _HEADS or name in _KEEPS_HEAD else None
        args, kwargs = tuple(map(_widen, args)), {key: _widen(value) for key, value in kwargs.items()}
        result = _ordered(func, name, args, kwargs) if name in _ORDERINGS else func(*args, **kwargs)
        if isinstance(result, Tensor):
            if result.dtype in _NARROW:
                # A factory is run again, since its float32 result has already rounded the numbers given.
                result = func(*args, **{**kwargs, "dtype": torch.float64}) if name in _FACTORIES else result.double()
            if head is not None and result.is_floating_point():
                self._heads[id(result)] = (result, result._version, *head)
        return result

    def _head_of(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, bool] | None:
        """The logits behind this call's result, and whether a sigmoid was taken of them."""
        source = args[0] if args else kwargs["input"]
        if name in _KEEPS_HEAD:
            return self._behind(source)
        if "sigmoid" in name or name == "special_expit":
            return source.clone(), True
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        if dim not in (None, -1, source.dim() - 1) or source.shape[-1:] in ((), (1,)):
            return None
        earlier = self._behind(source)
        # The softmax of log-probabilities is that of the logits behind them.
        is_repeated = earlier is not None and not earlier[1] and torch.allclose(source, earlier[0].log_softmax(-1))
        return earlier if is_repeated else (source.clone(), False)

    def _behind(self, tensor: Tensor) -> tuple[Tensor, bool] | None:
        _, version, logits, binary = self._heads.get(id(tensor), (tensor, None, tensor, False))
        return (logits, binary) if version is not None and version == tensor._version else None

    def logits(self, output: Tensor, binary: bool) -> Tensor:
        """What ``output`` was before its softmax or, if ``binary``, its sigmoid."""
        head = self._behind(output)
        return head[0] if head is not None and head[1] == binary else output
