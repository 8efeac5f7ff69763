"""A float64, eval-mode copy of a model that shares nothing with the original."""

import copy
import weakref
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule

from pyg_bound.errors import Fault, UnsupportedModelError
from pyg_bound.lowering.origins import captured, contents, global_names, own_classes
from pyg_bound.lowering.snapshot import Key, anonymous, differences, same, settings, stored_tensors
from pyg_bound.lowering.wrappers import require_transparent
from pyg_bound.randomness import private_randomness

#: A closure that holds only these needs no twin, and so still equals itself in the copy.
_CONSTANT = (int, float, str, NoneType, tuple, type, Enum, FunctionType, BuiltinFunctionType, ModuleType, torch.dtype)
_COPY_PROTOCOL = {"__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"}


def require_initialised(model: nn.Module) -> None:
    lazy = [path for path, tensor in stored_tensors(model).items() if nn.parameter.is_lazy(tensor)]
    if lazy:
        advice = "run the model once, or load its weights, before certifying it"
        raise UnsupportedModelError(Fault(path, "is a lazy weight with no values yet", advice) for path in lazy)


def private_copy(model: nn.Module) -> tuple[nn.Module, list[Key]]:
    """The copy, and the attributes that did not survive copying."""
    for path, module in model.named_modules():
        if isinstance(module, OptimizedModule):
            require_transparent(module, path)
    with private_randomness():
        duplicate, twinned = _deep_copy(model)
        _require_own_weights(duplicate, model)
        lost = _lost(duplicate, model, twinned)
        duplicate.double()
        # eval() may be overridden, and a model that is in eval mode already is certified as it stands.
        if any(module.training for module in duplicate.modules()):
            duplicate.eval()
    for tensor in duplicate.parameters():
        tensor.requires_grad_(False)
    for module in duplicate.modules():
        plain = {key: value for key, value in vars(module).items() if isinstance(value, Tensor)}
        vars(module).update({key: value.double() for key, value in plain.items() if value.is_floating_point()})
    return duplicate, lost


def _deep_copy(model: nn.Module) -> tuple[nn.Module, set[int]]:
    """The copy, and the ids of the functions that it has twins of."""
    held = [item for module in model.modules() for item in _held(vars(module))]
    # Activations kept on a module cannot be deep-copied while they carry gradients.
    memo: dict[int, Any] = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    # deepcopy shares functions, so a lambda that closes over `self` would run the original's layers.
    twins = {id(item): _with_own_cells(item) for item in held if isinstance(item, FunctionType) and _needs_twin(item)}
    memo |= twins
    try:
        duplicate = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        advice = "leave out what cannot be copied in its __getstate__"
        raise UnsupportedModelError([Fault("model", f"cannot be deep-copied ({error})", advice)]) from error
    for twin in twins.values():
        for cell in twin.__closure__ or ():
            cell.cell_contents = _copied(cell.cell_contents, memo)
        vars(twin).update({name: _copied(value, memo) for name, value in vars(twin).items()})
        twin.__defaults__ = tuple(_copied(value, memo) for value in twin.__defaults__ or ())
        twin.__kwdefaults__ = {name: _copied(value, memo) for name, value in (twin.__kwdefaults__ or {}).items()}
    for module in duplicate.modules():
        vars(module).update({k: _copied(v, memo) for k, v in vars(module).items() if isinstance(v, weakref.ref)})
    return duplicate, set(twins)


def _needs_twin(function: FunctionType) -> bool:
    if function.__closure__:
        return not all(isinstance(item, _CONSTANT) for item in _held(function))
    return any(isinstance(item, nn.Module | nn.Parameter | MethodType | weakref.ref) for item in _held(function))


def _require_own_weights(duplicate: nn.Module, model: nn.Module) -> None:
    ours, theirs = ({*map(id, each.modules()), *map(id, stored_tensors(each).values())} for each in (duplicate, model))
    advice = "mend its __deepcopy__ or __getstate__"
    if ours & theirs:
        raise UnsupportedModelError([Fault("model", "shares layers or weights with its deep copy", advice)])
    if _copies_itself(model) and not same(stored_tensors(duplicate), stored_tensors(model)):
        raise UnsupportedModelError([Fault("model", "has other weights than its deep copy", advice)])


def _copies_itself(model: nn.Module) -> bool:
    return any(_COPY_PROTOCOL & vars(kind).keys() for kind in own_classes(model))


def _lost(duplicate: nn.Module, model: nn.Module, twinned: set[int]) -> list[Key]:
    """Attributes and methods that still lead to the original, and those that the model's own way of copying changed."""
    ours, modules = settings(duplicate), dict(model.named_modules())
    # Hooks often keep a table by module, so that they count only if they name the original itself.
    keys = [key for key in differences(ours, settings(duplicate, model.modules())) if not key[1].endswith("_hooks")]
    if _copies_itself(model):
        keys += differences(
            *({key: anonymous(value) for key, value in each.items()} for each in (ours, settings(model)))
        )
    # These make their forward anew.
    remade = OptimizedModule | torch.jit.ScriptModule
    keys = [(path, name) for path, name in keys if path in modules and not isinstance(modules[path], remade)]
    replaced = twinned | set(map(id, modules.values()))
    holders = {**modules, **{kind: kind for kind in own_classes(model)}}
    for owner, name in ours:
        if owner in holders and _names_as_global(vars(holders[owner]).get(name), replaced):
            keys.append((owner, name))
    return list(dict.fromkeys(keys))


def _names_as_global(value: Any, ids: set[int]) -> bool:
    functions = (item for item in _held(value) if isinstance(item, FunctionType))
    return any(id(f.__globals__.get(name)) in ids for f in functions for name in global_names(f.__code__))


def _held(value: Any, depth: int = 4) -> Iterator[Any]:
    """The value, and whatever its containers hold."""
    yield value
    if isinstance(value, partial):
        value = (value.func, *value.args)
    elif isinstance(value, FunctionType):
        value = captured(value)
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
    if isinstance(value, weakref.ref) and id(value()) in memo:
        return weakref.ref(memo[id(value())])
    if type(value) in (list, dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        twins = {key: memo.get(id(item), item) for key, item in items}
        return memo.setdefault(id(value), twins if isinstance(value, dict) else list(twins.values()))
    return value
