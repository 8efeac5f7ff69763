"""Watches one forward pass and gives every tensor in it a symbol."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import torch_geometric
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from pyg_bound.errors import BLACKBOX_ADVICE, Fault
from pyg_bound.lowering import arithmetic_rules, structure_rules  # noqa: F401  (fill the registry)
from pyg_bound.lowering.builder import Builder
from pyg_bound.lowering.conversions import filled, number
from pyg_bound.lowering.counts import Count
from pyg_bound.lowering.inspection import describe
from pyg_bound.lowering.precision import Float64, function_name
from pyg_bound.lowering.registry import FUNCTIONS, UTILITIES
from pyg_bound.lowering.shapes import fits, level_of, varying_dims
from pyg_bound.lowering.symbols import Constant, GraphCount, Symbol, Unknown, Unsupported
from pyg_bound.lowering.value_rules import Call
from pyg_bound.program.wiring import Edges, Level

_METADATA = {"dim", "ndim", "ndimension", "dtype", "device", "layout", "version", "grad_fn", "is_floating_point"}
_METADATA |= {"is_cuda", "is_cpu", "is_sparse", "is_sparse_csr", "is_nested", "is_contiguous", "is_leaf", "hash"}
_METADATA |= {"set_grad_enabled", "is_meta", "is_complex", "retain_grad", "register_hook"}
_SIZES = {"size", "shape", "numel", "nelement", "len"}
_FILLS = {f"{a}{kind}{b}" for kind in ("ones", "zeros", "full") for a, b in (("", ""), ("new_", ""), ("", "_like"))}
_RANDOM = ("rand", "bernoulli", "normal", "uniform", "multinomial", "gumbel", "poisson", "exponential", "empty")
_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, torch_geometric))
_LAYER_CODE = tuple(os.path.join(_LIBRARIES[1], folder, "") for folder in ("nn", "utils"))
_OWN_CODE = os.path.dirname(__file__) + os.sep


class Recorder(Float64):
    """Torch functions arrive through the function mode, and PyG's utilities through :meth:`profile`.

    Attributes:
        faults: Every step that could not be read.
        fatal: A fault counts even if its result never reaches the output.
        sizes_read: The levels whose row count the model's own code asked for.
    """

    def __init__(self, builder: Builder, model: nn.Module) -> None:
        super().__init__()
        self.builder = builder
        self.faults: dict[tuple[str, str], Fault] = {}
        self.fatal = False
        self.sizes_read: dict[Level, str] = {}
        self._paths = {id(module): describe(path, module) for path, module in model.named_modules()}
        self._symbols: dict[int, tuple[Tensor, int, Symbol]] = {}
        self._busy = False
        self._utility: tuple[FrameType, Any, dict[str, Any]] | None = None

    def tag(self, tensor: Tensor, symbol: Symbol) -> None:
        self._symbols[id(tensor)] = (tensor, tensor._version, symbol)

    def symbol(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if id(argument) not in self._symbols:
            self.refuse(
                "uses a tensor of unknown origin", "register it as a buffer or parameter, or pass blackbox=True"
            )
            self.tag(argument, Unknown())
        _, version, symbol = self._symbols[id(argument)]
        if version != argument._version and not isinstance(symbol, Unknown):
            self.refuse("uses a tensor that was changed in place through another view of it")
            return Unknown()
        return symbol

    def refuse(self, cause: str, advice: str = BLACKBOX_ADVICE, *, fatal: bool = False) -> None:
        where, line, in_library = self._location()
        self.fatal |= fatal
        # One line is enough for a library's layer, however many of its steps have no rule.
        self.faults.setdefault((where, "" if in_library else cause), Fault(where, cause + line, advice))

    def _location(self) -> tuple[str, str, bool]:
        """The innermost module that is running, and the line of the user's code if it is theirs."""
        line = ""
        for frame in _stack():
            filename = frame.f_code.co_filename
            if not line and not filename.startswith((*_LIBRARIES, _OWN_CODE)):
                line = f" ({os.path.basename(filename)}, line {frame.f_lineno})"
            module = frame.f_locals.get("self")
            if id(module) in self._paths:
                in_library = type(module).__module__.startswith(("torch.", "torch_geometric."))
                return self._paths[id(module)], "" if in_library else line, in_library
        return "model", "", False

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_busy, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = was_busy

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        if self._busy or self._utility or name in _METADATA or func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return self.run(func, name, args, kwargs)
        with self.paused():
            leaves, spec = tree_flatten((args, kwargs))
            symbols = [self.symbol(leaf) for leaf in leaves]
            versions = [(leaf, leaf._version) for leaf in leaves if isinstance(leaf, Tensor)]
            result = self.run(func, name, args, kwargs)
            if name in _SIZES:
                return self._counted(name, symbols[0], args[0], (*args[1:], *kwargs.values()), result)
            written = [leaf for leaf, version in versions if leaf._version != version]
            output = args[0] if name == "setitem" else result
            if func.__name__ == "__set__" or (
                written and any(isinstance(self._symbols[id(w)][2], Constant) for w in written)
            ):
                self.refuse("changes a weight, or a tensor's data, during the forward pass", fatal=True)
            elif not any(isinstance(leaf, Tensor) for leaf in tree_flatten(output)[0]):
                self._check_escape(name, symbols)
            else:
                symbolic = tree_unflatten(symbols, spec)
                call = Call(self.builder, args[0] if args else kwargs.get("input"), output)
                if not self._read(name, output, lambda: self._apply(func, name, call, symbols, spec, symbolic)):
                    self.fatal |= bool(written)
            return result

    def _apply(self, func: Any, name: str, call: Call, symbols: list[Any], spec: Any, symbolic: Any) -> Any:
        tensors = [symbol for symbol in symbols if isinstance(symbol, Symbol)]
        counted = any(isinstance(symbol, Count) for symbol in symbols)
        if any(word in name for word in _RANDOM):
            self.refuse(
                f"calls {name}, so it is not deterministic in eval mode", "draw only if self.training", fatal=True
            )
            return Unknown()
        if name in _FILLS:
            fill = symbolic[1].get("fill_value", symbolic[0][-1]) if "full" in name else "ones" in name
            return filled(number(fill), call.result)
        if not counted and "dropout" not in name and all(isinstance(symbol, Constant) for symbol in tensors):
            return self._derived(func, name, call.result, symbols, spec)
        if name not in FUNCTIONS:
            raise Unsupported(f"calls {name}, which has no rule")
        if any(isinstance(symbol, Unknown) for symbol in tensors) and name not in ("dropout", "batch_norm"):
            return Unknown()
        return FUNCTIONS[name](call, *symbolic[0], **symbolic[1])

    def _derived(self, func: Any, name: str, result: Any, symbols: list[Any], spec: Any) -> Any:
        """Constants computed from other constants, in a way that can be replayed on new weights."""
        parts = [symbol for symbol in symbols if isinstance(symbol, Constant)]
        if not parts:
            return self.builder.fixed(result)
        if any(result is part.value for part in parts):
            return next(part for part in parts if result is part.value)
        settings = [symbol for symbol in symbols if not isinstance(symbol, Constant | torch.device)]
        placed = [isinstance(symbol, Constant) for symbol in symbols]

        def replay(*tensors: Tensor, pick: int | None = None) -> Tensor:
            remaining = iter(tensors)
            args, kwargs = tree_unflatten(
                [next(remaining) if p else s for p, s in zip(placed, symbols, strict=True)], spec
            )
            value = (
                Float64().run(func, name, args, kwargs) if tensors[0].dtype == torch.float64 else func(*args, **kwargs)
            )
            return value if pick is None else value[pick]

        key = f"{func.__name__} {name} {spec} {placed} {settings}"
        if isinstance(result, Tensor):
            return self.builder.derive(key, replay, *parts)
        picks = range(len(result))
        return tuple(self.builder.derive(f"{key} {i}", lambda *t, i=i: replay(*t, pick=i), *parts) for i in picks)

    def _read(self, name: str, result: Any, rule: Callable[[], Any]) -> bool:
        """Tags the result with what the rule makes of it, and tells whether that worked."""
        tensors = [result] if isinstance(result, Tensor) else list(result)
        try:
            found = rule()
            symbols = list(found) if isinstance(found, tuple) else [found] * len(tensors)
            if not all(fits(self.builder, s, t) for s, t in zip(symbols, tensors, strict=True) if s and t is not None):
                raise Unsupported(f"calls {name} in a way that moves or mixes rows")
        except Exception as error:  # Whatever a rule did not foresee is a refusal too.
            cause, *advice = error.args if isinstance(error, Unsupported) else ("",)
            self.refuse(cause or f"calls {name} in a way that has no rule", *advice)
            symbols = [Unknown()] * len(tensors)
        for tensor, symbol in zip(tensors, symbols, strict=True):
            if isinstance(tensor, Tensor):
                self.tag(tensor, symbol or Unknown())
        return not isinstance(symbols[0], Unknown)

    def _check_escape(self, name: str, symbols: list[Any]) -> None:
        """A call returned a Python value, on which the model could branch unseen."""
        sources = [symbol for symbol in symbols if isinstance(symbol, Symbol)]
        if any(isinstance(symbol, GraphCount) for symbol in sources):
            self.sizes_read.setdefault("graph", "")
        elif any(not isinstance(symbol, Constant) or symbol.trained for symbol in sources):
            origin = "its weights" if all(isinstance(s, Constant) for s in sources) else "features or edges"
            cause = f"turns a tensor derived from {origin} into a Python value by {name}, and may branch on it"
            self.refuse(cause, "use tensor operations in its place, or pass blackbox=True", fatal=True)

    def _counted(self, name: str, symbol: Symbol, tensor: Tensor, arguments: tuple[Any, ...], result: Any) -> Any:
        """The answer to a question of size, with a ``Count`` wherever that varies between batches."""
        varying, level = varying_dims(symbol, tensor), level_of(self.builder, symbol, tensor)
        if isinstance(result, torch.Size):
            asked = list(range(tensor.dim()))
        else:
            asked = [0] if name == "len" else [arguments[0] % tensor.dim()] if arguments else list(varying[:1])
        if not set(asked) & set(varying):
            return result
        caller = next(frame.f_code.co_filename for frame in _stack() if not _is_plumbing(frame))
        if (
            level is not None
            and not caller.startswith((*_LAYER_CODE, _OWN_CODE))
            and not caller.endswith("_propagate.py")
            and "_propagate_" not in caller
        ):
            self.sizes_read.setdefault(level, self._location()[0])
        if name == "len":
            self.fatal |= level is None
            return result
        if not isinstance(result, torch.Size):
            return Count(result, level, self._count_used)
        return torch.Size([Count(n, level, self._count_used) if dim in varying else n for dim, n in enumerate(result)])

    def _count_used(self, level: Level | None) -> None:
        if self._busy or self._utility:
            return
        self.fatal = True
        if level is not None:
            what = "edges" if isinstance(level, Edges) else f"{level}s"
            self.refuse(f"computes with, or branches on, the number of {what} in a batch", "pass blackbox=True")

    def profile(self, frame: FrameType, event: str, result: Any) -> None:
        """Reads a known Python function as one step, without patching it."""
        if self._busy:
            return
        if event == "call" and self._utility is None and frame.f_code in UTILITIES:
            with self.paused():
                names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
                values = [frame.f_locals[name] for name in names]
                first = next((value for value in values if isinstance(value, Tensor)), None)
                self._utility = (frame, first, dict(zip(names, map(self.symbol, values), strict=True)))
        elif event == "return" and self._utility is not None and frame is self._utility[0]:
            (_, first, arguments), self._utility = self._utility, None
            if result is not None:
                with self.paused():
                    call, rule = Call(self.builder, first, result), UTILITIES[frame.f_code]
                    unknown = any(isinstance(symbol, Unknown) for symbol in arguments.values())
                    self._read(frame.f_code.co_name, result, lambda: Unknown() if unknown else rule(call, **arguments))


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_code.co_filename == __file__ or frame.f_code.co_filename.startswith(_LIBRARIES[0])
