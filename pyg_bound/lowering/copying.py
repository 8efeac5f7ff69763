"""A float64, eval-mode copy of a model that shares nothing with the original."""

import copy
from collections.abc import Iterator, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from pyg_bound.errors import Fault, UnsupportedModelError
from pyg_bound.lowering.snapshot import contents, is_library, stored_tensors
from pyg_bound.lowering.wrappers import compiled_source, require_transparent
from pyg_bound.randomness import private_randomness


def require_initialised(model: nn.Module) -> None:
    lazy = [path for path, tensor in stored_tensors(model).items() if nn.parameter.is_lazy(tensor)]
    if lazy:
        advice = "run the model once, or load its weights, before certifying it"
        raise UnsupportedModelError(Fault(path, "is a lazy weight with no values yet", advice) for path in lazy)


def private_copy(model: nn.Module) -> nn.Module:
    for path, module in model.named_modules():
        if "_orig_mod" in module._modules:
            require_transparent(module, path)
    held = [item for module in model.modules() for item in _held(vars(module))]
    # Activations kept on a module cannot be deep-copied while they carry gradients.
    memo: dict[int, Any] = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    # deepcopy shares functions, so a lambda that closes over `self` would run the original's layers.
    closures = {id(f): f for f in held if isinstance(f, FunctionType) and f.__closure__ and not is_library(f)}
    memo.update({key: _with_own_cells(function) for key, function in closures.items()})
    with private_randomness():
        try:
            duplicate = copy.deepcopy(model, memo)
        except (TypeError, RuntimeError) as error:
            advice = "leave out what cannot be copied in its __getstate__"
            raise UnsupportedModelError([Fault("model", f"cannot be deep-copied ({error})", advice)]) from error
        for key in closures:
            for cell in memo[key].__closure__:
                cell.cell_contents = _copied(cell.cell_contents, memo)
        duplicate.double().eval()
    for tensor in duplicate.parameters():
        tensor.requires_grad_(False)
    for module in duplicate.modules():
        plain = {key: value for key, value in vars(module).items() if isinstance(value, Tensor)}
        vars(module).update({key: value.double() for key, value in plain.items() if value.is_floating_point()})
        _uncompile(module, memo)
    return duplicate


def _held(value: Any, depth: int = 4) -> Iterator[Any]:
    """The value, and whatever its containers hold."""
    yield value
    if isinstance(value, partial):
        value = (value.func, *value.args)
    elif isinstance(value, FunctionType):
        value = (compiled_source(value),)
    elif isinstance(value, Mapping):
        value = tuple(value.values())
    if depth and isinstance(value, list | tuple):
        for item in value:
            yield from _held(item, depth - 1)


def _with_own_cells(function: FunctionType) -> FunctionType:
    cells = tuple(CellType(contents(cell)) for cell in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """The copy's counterpart of something that a closure holds. A list or dict that collects results is its own."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in memo:
        return MethodType(value.__func__, memo[id(value.__self__)])
    if type(value) in (list, dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        twins = {key: memo.get(id(item), item) for key, item in items}
        return memo.setdefault(id(value), twins if isinstance(value, dict) else list(twins.values()))
    return value


def _uncompile(module: nn.Module, memo: dict[int, Any]) -> None:
    """Compiled code hides its steps, and would be compiled again for every size of batch."""
    if "_orig_mod" in module._modules:
        vars(module)["forward"] = module._modules["_orig_mod"]
    elif (source := compiled_source(module.forward)) is not None:
        owner = getattr(module.forward, "__self__", None)
        vars(module)["forward"] = copy.deepcopy(source, memo) if owner is None else MethodType(source, owner)
