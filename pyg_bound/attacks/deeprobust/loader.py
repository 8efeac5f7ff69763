"""Runs DeepRobust's installed files, unmodified, as private modules.

Its packages cannot be imported as they are: their ``__init__`` files pull in torch_sparse, torchvision and
names that SciPy has removed. Each file here gets its own ``__import__`` and ``print``, so ``sys.modules``
and the builtins are left alone.
"""

import builtins
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import metadata, util
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.utils import coalesce, scatter

VERSION = "0.2.11"

#: The file behind each name that one of DeepRobust's files takes from one of its packages.
_HOMES = {"BaseAttack": "base_attack", "GCN": "gcn"}


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stands in for a function whose effect is not wanted."""


def _coalesce(index: Tensor, value: Tensor, m: int, n: int, op: str = "sum") -> tuple[Tensor, Tensor]:
    return coalesce(index, value, max(m, n), reduce=op)


def _scatter_add(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    return scatter(src, index, dim, dim_size, reduce="sum")


def _without_bar(steps: Iterable[Any], **options: Any) -> Iterable[Any]:
    return steps


def _uncompiled(function: Any = None, **options: Any) -> Any:
    return _uncompiled if function is None else function


_STAND_INS = {
    "torch_sparse": SimpleNamespace(coalesce=_coalesce),
    "torch_scatter": SimpleNamespace(scatter_add=_scatter_add),
    "tqdm": SimpleNamespace(tqdm=_without_bar),
    # Compiling takes longer than the loops do on small graphs, and drops their bounds checks.
    "numba": SimpleNamespace(jit=_uncompiled, njit=_uncompiled),
    # These serve only to train and score DeepRobust's node classifiers.
    "sklearn.metrics": SimpleNamespace(f1_score=None),
    "sklearn.model_selection": SimpleNamespace(train_test_split=None),
    "deeprobust.graph.defense_pyg": SimpleNamespace(GCN=None),
}


class Overlay:
    """A module with some names replaced, for one private file to see."""

    def __init__(self, module: ModuleType, **replacements: Any) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@contextmanager
def quietly() -> Iterator[None]:
    """Hides the warnings that DeepRobust's code draws from NumPy, SciPy and torch."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


@cache
def _root() -> Path:
    package = metadata.distribution("deeprobust")
    if package.version != VERSION:
        raise ImportError(f"pyg_bound needs deeprobust=={VERSION}, not {package.version}")
    return Path(str(package.locate_file("deeprobust")))


def _file(name: str) -> Path:
    return _root().joinpath(*name.split(".")).with_suffix(".py")


def _import(name: str, scope: Any = None, local: Any = None, fromlist: Sequence[str] = (), level: int = 0) -> Any:
    if name in _STAND_INS:
        return _STAND_INS[name]
    package, _, inner = name.partition(".")
    if package != "deeprobust":
        return builtins.__import__(name, scope, local, fromlist, level)
    if not fromlist:
        # `import a.b.c as d` walks down from the top package.
        found: Any = load(inner)
        for part in reversed(inner.split(".")):
            found = SimpleNamespace(**{part: found})
        return found
    if _file(inner).is_file():
        return load(inner)
    return SimpleNamespace(**{member: _member(inner, member) for member in fromlist})


def _member(package: str, name: str) -> Any:
    return getattr(load(f"{package}.{_HOMES[name]}"), name) if name in _HOMES else load(f"{package}.{name}")


def adapted(name: str, **replacements: Any) -> ModuleType:
    """A fresh private copy of a file, with some of its global names replaced."""
    spec = util.spec_from_file_location(f"pyg_bound._deeprobust.{name}", _file(name))
    assert spec is not None and spec.loader is not None
    module = util.module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import, "print": ignore}
    with quietly():
        spec.loader.exec_module(module)
    vars(module).update(replacements)
    return module


@cache
def load(name: str) -> ModuleType:
    """The private copy of a file named as within the package, such as ``"graph.defense.gcn_preprocess"``."""
    return adapted(name)
