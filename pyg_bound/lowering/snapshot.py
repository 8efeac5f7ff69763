"""Everything that may decide how a model behaves, in a form that can be compared later."""

import hashlib
import random
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from enum import EnumType
from functools import partial
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch_geometric.data import Data

from pyg_bound.lowering.origins import all_names, captured, compiled_source, global_names, is_library, own_classes

#: A module's path, or a class, and the name of its attribute.
Key = tuple[Any, str]
Settings = dict[Key, Any]

_PLAIN = (int, float, str, type(None), EnumType, PurePath, np.generic, torch.device)
_MACHINERY = {"training", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "inspector"}
# A Lightning module holds its trainer, which changes at every step.
_MACHINERY |= {"_trainer", "_fabric", "_compiled_call_impl"}
_DEPTH = 5
#: How the modules end that PyG generates from its templates.
GENERATED = ("_propagate", "_edge_updater")


class _Identity(int):
    """The ``id`` of an object whose content cannot be seen."""


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by path."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def all_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and plain tensor attributes by path."""
    plain = {
        f"{path}.{key}".lstrip("."): value
        for path, module in model.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, Tensor)
    }
    return {**plain, **stored_tensors(model)}


def settings(model: nn.Module, marked: Iterable[nn.Module] = ()) -> Settings:
    """What a model holds besides its weights, and what its own methods read from outside it.

    Args:
        marked: Other modules, which appear as a mark in place of their content.
    """
    found: Settings = {(nn.Module, "global hooks"): (*_global_forward_hooks, *_global_forward_pre_hooks)}
    modules = dict(model.named_modules())
    known = dict.fromkeys(map(id, marked), ".") | {id(module): path for path, module in modules.items()}
    homes: dict[int, tuple[str, str]] = {}
    for path, module in modules.items():
        found[path, "__class__"] = type(module)
        # torch lists a shared layer or weight once, so which one a second name points to is a setting.
        found[path, "_modules"] = tuple((key, known.get(id(child))) for key, child in module._modules.items())
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            found[path, key] = None if tensor is None else homes.setdefault(id(tensor), (path, key))
        for key, value in vars(module).items():
            if key in _MACHINERY:
                continue
            if isinstance(value, _PLAIN):
                found[path, key] = value
            elif type(value) is not OrderedDict or value:  # Most are empty tables of hooks.
                found[path, key] = frozen(value, known)
    for kind in own_classes(model):
        members = {key: value for key, value in vars(kind).items() if key == "__call__" or key[:2] != "__"}
        found |= {(kind, key): frozen(value, known) for key, value in members.items()}
    return found


def frozen(value: Any, known: Mapping[int, str], depth: int = _DEPTH) -> Any:
    """A copy of the data in ``value``, as nested tuples. The modules in ``known`` stand as their paths."""
    if isinstance(value, Tensor):
        return None if nn.parameter.is_lazy(value) else value.detach().clone()
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, type) and (is_library(value) or not depth):
        return value
    if id(value) in known or not depth:
        return type(value), known.get(id(value))
    return type(value), *(frozen(part, known, depth - 1) for part in _parts(value))


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        for pair in value.items():
            yield from pair
    elif isinstance(value, list | tuple | deque):
        # A list of graphs is a dataset, which is too large to copy.
        yield from (_Identity(id(item)) if isinstance(item, Data) else item for item in value)
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif isinstance(value, np.ndarray):
        yield from value.flat if value.dtype == object else [value.tobytes().hex()]
    elif isinstance(value, np.random.Generator):
        yield repr(value.bit_generator.state)
    elif isinstance(value, random.Random | np.random.RandomState | torch.Generator):
        yield value.getstate() if isinstance(value, random.Random) else value.get_state()
    elif isinstance(value, partial):
        yield from (value.func, *value.args, value.keywords)
    elif isinstance(value, weakref.ref):
        yield value()
    elif isinstance(value, Data):
        yield from _parts(value.to_dict())
    elif isinstance(value, type):
        yield from (_Identity(id(value)), *_class_data(value))
    elif isinstance(value, staticmethod | classmethod | property):
        yield value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, FunctionType):
        yield from (value.__name__, hash(value.__code__), *captured(value))
        if not (is_library(value) or compiled_source(value) or (value.__module__ or "").endswith(GENERATED)):
            for name in global_names(value.__code__):
                yield from _named(value.__globals__.get(name), all_names(value.__code__))
    elif isinstance(value, nn.Module):
        yield from (*value.parameters(), *value.buffers())
        for module in value.modules():
            yield from (type(module), module.training, *(v for k, v in vars(module).items() if k not in _MACHINERY))
    elif _is_record(value):
        slots = [name for kind in type(value).__mro__ for name, member in vars(kind).items() if _is_slot(name, member)]
        yield from (*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots))
        yield from _class_data(type(value))
    else:
        yield getattr(value, "__name__", None) or _Identity(id(value))


def _is_slot(name: str, member: Any) -> bool:
    return isinstance(member, MemberDescriptorType) and name[0] != "_"


def _class_data(kind: type) -> list[Any]:
    """The settings of a class that serves as a configuration."""
    own = (member for base in kind.__mro__ if not is_library(base) for member in vars(base).items())
    return [value for name, value in own if name[0] != "_" and not hasattr(type(value), "__get__")]


def _named(value: Any, names: tuple[str, ...], depth: int = 2) -> Iterator[Any]:
    """The value or, of a Python module such as ``config``, the members that some code names."""
    yield value
    if depth and isinstance(value, ModuleType) and not is_library(value):
        for name in names:
            if name in vars(value):
                yield from _named(vars(value)[name], names, depth - 1)


def _is_record(value: Any) -> bool:
    """An object that keeps its data in attributes, such as a configuration. Datasets are too large to copy."""
    # A model may hold the very hook that studies it.
    is_ours = type(value).__module__.startswith("pyg_bound.")
    has_data = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return has_data and not (is_ours or isinstance(value, ModuleType) or is_library(type(value)))


def anonymous(value: Any) -> Any:
    """A frozen value without the identities that copying changes."""
    return tuple(map(anonymous, value)) if type(value) is tuple else None if type(value) is _Identity else value


def differences(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> list[Any]:
    keys = {**first, **second}
    return [key for key in keys if key not in first or key not in second or not equal(first[key], second[key])]


def equal(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if (old.shape, old.dtype, old.device, old.layout) != (new.shape, new.dtype, new.device, new.layout):
            return False
        old, new = (old, new) if old.layout == torch.strided else (old.to_dense(), new.to_dense())
        return torch.equal(old, new) or torch.allclose(old, new, rtol=0, atol=0, equal_nan=True)
    if type(old) is not type(new):
        return False
    return len(old) == len(new) and all(map(equal, old, new)) if type(old) is tuple else bool(old == new)


def same(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> bool:
    return not differences(first, second)


def fingerprint(model: nn.Module, forward_kwargs: Mapping[str, Any] | None = None) -> str:
    """A hash of the model's weights and plain settings that is the same in every process."""
    digest = hashlib.sha256(repr(forward_kwargs or {}).encode())
    for path, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        values = b"" if nn.parameter.is_lazy(tensor) else tensor.detach().double().cpu().numpy().tobytes()
        digest.update(path.encode() + values)
    for path, module in model.named_modules():
        public = {key: value for key, value in vars(module).items() if key[0] != "_" and key != "training"}
        plain = {key: value for key, value in sorted(public.items()) if isinstance(value, (type, *_PLAIN))}
        digest.update(f"{path}={type(module)}{plain}".encode())
    return digest.hexdigest()[:16]
