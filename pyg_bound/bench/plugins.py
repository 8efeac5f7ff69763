"""Finds defenses, models and datasets by registered name, entry point or ``module:attribute``, and saved policies.

With ``registered_only`` nothing is imported, so a name from a stranger can run none of their code.
"""

import inspect
import json
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields
from importlib.metadata import entry_points
from typing import Any, get_type_hints

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from torch import nn
from torch_geometric.data import Data

from pyg_bound.attacks import Attack
from pyg_bound.attacks.learned import Learned, Policy
from pyg_bound.attacks.learned.understudy import names_policy_file
from pyg_bound.datasets import Dataset, load_dataset
from pyg_bound.defenses import DEFENSES, Defense
from pyg_bound.errors import unknown_name
from pyg_bound.models import MODELS

_STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True, allow_inf_nan=False)


def find(kind: str, name: str, registry: Mapping[str, Any], registered_only: bool = False) -> Any:
    """The function or class that ``name`` stands for."""
    if name in registry:
        return registry[name]
    points = {point.name: point.value for point in entry_points(group=f"pyg_bound.{kind}s")}
    if ":" not in name and name not in points:
        raise ValueError(f"{unknown_name(kind, name, [*registry, *points])} Give your own as module:attribute.")
    if registered_only:
        raise ValueError(f"The {kind} {name!r} is not registered in pyg_bound, and loading it would run its code.")
    # A console script does not have the working folder on its path.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(points.get(name, name))
    except Exception as error:  # Importing a user's module can raise anything.
        raise ValueError(f"The {kind} {name!r} cannot be imported: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise ValueError(f"The {kind} {name!r} is not a function or class.")
    return found


def saved_policies(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A cell holds each policy that its suite named, under that name, so that nothing later opens the path."""
    return {name: policy for name, policy in settings.items() if names_policy_file(name)}


def with_policy(name: str, settings: Mapping[str, Any]) -> str | Attack:
    """The attack that replays the policy saved under ``name``, or else the name."""
    if name not in saved_policies(settings):
        return name
    return Learned(Policy.parse(json.dumps(settings[name]), name), name=name)


def resolve_defense(name: str, settings: Mapping[str, Any], *, registered_only: bool = False) -> Defense:
    """The defense with its settings, which are JSON values checked against the types of its fields."""
    kind = find("defense", name, DEFENSES, registered_only)
    if not (isinstance(kind, type) and issubclass(kind, Defense)):
        raise ValueError(f"The defense {name!r} is not a subclass of pyg_bound.defenses.Defense.")
    known, types, values = [field.name for field in fields(kind) if field.init], get_type_hints(kind), {}
    for key, value in settings.items():
        if names_policy_file(key):
            continue
        if key not in known:
            raise unknown_name(f"setting of {name}", key, known)
        try:
            values[key] = TypeAdapter(list[types[key]], config=_STRICT).validate_json(json.dumps([value]))[0]  # type: ignore[valid-type]
        except ValidationError as error:
            raise ValueError(f"The setting {key} = {value!r} of {name}: {error.errors()[0]['msg']}.") from error
    if saved_policies(settings) and isinstance(names := values.get("attacks"), list | tuple):
        values["attacks"] = type(names)(with_policy(name, settings) for name in names)
    try:
        defense = kind(**values)
    except TypeError as error:
        raise ValueError(f"The defense {name!r} cannot be built: {error}") from error
    for key in ("epochs", "batch_size", "learning_rate"):
        if not getattr(defense, key) > 0:
            raise ValueError(f"The setting {key} of {name} must be positive, not {getattr(defense, key)}.")
    return defense


def resolve_model(name: str, dataset: Dataset, *, registered_only: bool = False) -> Callable[[], nn.Module]:
    """A function that builds the model. A factory is given the numbers of features and classes if it needs them."""
    factory = find("model", name, MODELS, registered_only)

    def build() -> nn.Module:
        for arguments in ((), (dataset.num_features, dataset.num_classes)):
            try:
                inspect.signature(factory).bind(*arguments)
            except TypeError:
                continue
            if isinstance(model := factory(*arguments), nn.Module):
                return model
        raise ValueError(
            f"The model {name} must return a torch.nn.Module, given nothing or (num_features, num_classes)"
        )

    return build


def resolve_dataset(name: str, root: str | os.PathLike[str] | None = None, *, registered_only: bool = False) -> Dataset:
    """``digits``, a TU dataset, or the user's function of no arguments that returns labelled graphs."""
    if name == "digits" or (":" not in name and name not in entry_points(group="pyg_bound.datasets").names):
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise ValueError(f"{name!r} is neither a dataset's name nor module:function.")
        return load_dataset(name, root)
    factory = find("dataset", name, {}, registered_only)
    try:
        found = factory()
        graphs = list(found.graphs if isinstance(found, Dataset) else found)
    except Exception as error:  # The user's function can raise anything.
        raise ValueError(f"The dataset {name!r} cannot be loaded: {type(error).__name__}: {error}") from error
    if not graphs or not all(map(_is_labelled_graph, graphs)):
        raise ValueError(f"The dataset {name!r} must return Data objects, each with x, edge_index and one class in y.")
    return Dataset(name, graphs, graphs[0].num_features, 1 + max(int(graph.y) for graph in graphs))


def _is_labelled_graph(graph: Any) -> bool:
    return (
        isinstance(graph, Data)
        and {"x", "edge_index", "y"} <= {*graph.keys()}
        and torch.as_tensor(graph.y).numel() == 1
    )
