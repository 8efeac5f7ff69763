"""Watches one forward pass and gives every tensor in it a symbol."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Literal

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from pyg_bound.lowering.builder import Builder
from pyg_bound.lowering.constants import derived
from pyg_bound.lowering.conversions import Call, filled, number
from pyg_bound.lowering.counts import Count
from pyg_bound.lowering.faults import FaultLog
from pyg_bound.lowering.precision import Float64, function_name
from pyg_bound.lowering.registry import FUNCTIONS, UTILITIES
from pyg_bound.lowering.shapes import fits
from pyg_bound.lowering.sizes import SizeWatch
from pyg_bound.lowering.symbols import Constant, GraphCount, Symbol, Unknown, Unsupported
from pyg_bound.program.ops import Input

_METADATA = {"dtype", "device", "layout", "version", "grad_fn", "is_floating_point"}
_METADATA |= {"is_cuda", "is_cpu", "is_sparse", "is_sparse_csr", "is_nested", "is_contiguous", "is_leaf", "hash"}
_METADATA |= {"set_grad_enabled", "is_meta", "is_complex", "retain_grad", "register_hook"}
_SIZES = {"size", "shape", "numel", "nelement", "len", "dim", "ndim", "ndimension"}
_FILLS = {f"{a}{kind}{b}" for kind in ("ones", "zeros", "full") for a, b in (("", ""), ("new_", ""), ("", "_like"))}
_RANDOM = ("rand", "bernoulli", "normal", "uniform", "multinomial", "gumbel", "poisson", "exponential")


class Recorder(Float64):
    """Torch functions arrive through the function mode, and PyG's utilities through :meth:`profile`.

    Attributes:
        diagnose: The model is already refused. Stand-ins replace what cannot be read, so that later faults show.
    """

    def __init__(self, builder: Builder, model: nn.Module, diagnose: bool = False) -> None:
        super().__init__()
        self.builder, self.diagnose = builder, diagnose
        self.log = FaultLog(model)
        self.sizes = SizeWatch(builder, self.log, lambda: self.is_watching)
        self._symbols: dict[int, tuple[Tensor, int, Symbol]] = {}
        self._busy = False
        self._utility: tuple[FrameType, Any, dict[str, Any]] | None = None

    @property
    def is_watching(self) -> bool:
        """The code that is running is the model's, and is not inside a step that is read as a whole."""
        return not (self._busy or self._utility)

    def varies(self, argument: Any) -> bool:
        return id(argument) in self._symbols and not isinstance(self._symbols[id(argument)][2], Constant)

    def tag(self, tensor: Tensor, symbol: Symbol) -> None:
        self._symbols[id(tensor)] = (tensor, tensor._version, symbol)

    def unread(self, tensor: Tensor) -> Symbol:
        """The symbol for the result of a refused step."""
        if self.diagnose and tensor.dim() == 2 and tensor.is_floating_point():
            levels: tuple[Literal["node", "graph"], ...] = ("node", "graph")
            for level in levels:
                if len(tensor) == self.builder.rows(level):
                    return self.builder.source(Input((), level, f"unread {id(tensor)}"), tensor.size(1), level)
        return Unknown()

    def symbol(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if id(argument) not in self._symbols:
            self.log.refuse(
                "uses a tensor of unknown origin", "register it as a buffer or parameter, or pass blackbox=True"
            )
            self.tag(argument, Unknown())
        _, version, symbol = self._symbols[id(argument)]
        if version != argument._version and not isinstance(symbol, Unknown):
            self.log.refuse("uses a tensor that was changed in place through another view of it")
            return Unknown()
        return symbol

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_busy, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = was_busy

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        if not self.is_watching or name in _METADATA or func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return self.run(func, name, args, kwargs)
        with self.paused():
            leaves, spec = tree_flatten((args, kwargs))
            symbols = [self.symbol(leaf) for leaf in leaves]
            versions = [(leaf, leaf._version) for leaf in leaves if isinstance(leaf, Tensor)]
            result = self.run(func, name, args, kwargs)
            if name == "squeeze" and args and self.varies(args[0]):
                result = self.sizes.with_rows(symbols[0], args[0], result)
            if name in _SIZES:
                return self.sizes.answer(name, symbols[0], args[0], (*args[1:], *kwargs.values()), result)
            written = [leaf for leaf, version in versions if leaf._version != version]
            output = args[0] if name == "setitem" else result
            if func.__name__ == "__set__" or (
                written and any(isinstance(self._symbols[id(w)][2], Constant) for w in written)
            ):
                self.log.refuse("changes a weight, or a tensor's data, during the forward pass", fatal=True)
            elif not any(isinstance(leaf, Tensor) for leaf in tree_flatten(output)[0]):
                self._check_escape(name, symbols)
            else:
                symbolic = tree_unflatten(symbols, spec)
                call = Call(self.builder, args[0] if args else kwargs.get("input"), output)
                if not self._read(name, output, lambda: self._apply(func, name, call, symbols, spec, symbolic)):
                    self.log.fatal |= bool(written)
            return result

    def _apply(self, func: Any, name: str, call: Call, symbols: list[Any], spec: Any, symbolic: Any) -> Any:
        tensors = [symbol for symbol in symbols if isinstance(symbol, Symbol)]
        counted = any(isinstance(symbol, Count) for symbol in symbols)
        if name != "normalize" and any(word in name for word in _RANDOM):
            self.log.refuse(
                f"calls {name}, so it is not deterministic in eval mode", "draw only if self.training", fatal=True
            )
            return Unknown()
        if "empty" in name:
            raise Unsupported(f"calls {name}, which has no rule")
        if name in _FILLS and any(isinstance(symbol, Unknown) for symbol in tensors):
            return Unknown()
        if name in _FILLS:
            fill = symbolic[1].get("fill_value", symbolic[0][-1]) if "full" in name else "ones" in name
            return filled(number(fill), call.result)
        if not counted and "dropout" not in name and all(isinstance(symbol, Constant) for symbol in tensors):
            return derived(self.builder, func, name, call.result, symbols, spec)
        if name not in FUNCTIONS:
            raise Unsupported(f"calls {name}, which has no rule")
        if any(isinstance(symbol, Unknown) for symbol in tensors) and name not in ("dropout", "batch_norm"):
            return Unknown()
        return FUNCTIONS[name](call, *symbolic[0], **symbolic[1])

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
            self.log.refuse(cause or f"calls {name} in a way that has no rule", *advice)
            symbols = [Unknown()] * len(tensors)
        for tensor, symbol in zip(tensors, symbols, strict=True):
            if isinstance(tensor, Tensor):
                is_read = symbol is not None and not isinstance(symbol, Unknown)
                self.tag(tensor, symbol if is_read else self.unread(tensor))
        return not isinstance(symbols[0], Unknown)

    def _check_escape(self, name: str, symbols: list[Any]) -> None:
        """A call returned a Python value, on which the model could branch unseen."""
        sources = [symbol for symbol in symbols if isinstance(symbol, Symbol)]
        if any(isinstance(symbol, GraphCount) for symbol in sources):
            self.sizes.note("graph")
        elif any(not isinstance(symbol, Constant) or symbol.trained for symbol in sources):
            origin = "its weights" if all(isinstance(s, Constant) for s in sources) else "features or edges"
            cause = f"turns a tensor derived from {origin} into a Python value by {name}, and may branch on it"
            self.log.refuse(cause, "use tensor operations in its place, or pass blackbox=True", fatal=True)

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
