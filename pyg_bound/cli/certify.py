"""The steps of ``pyg-bound certify``."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch_geometric.data import Batch
from tqdm import tqdm

from pyg_bound.datasets import Dataset, load_dataset
from pyg_bound.defenses.base import defend, resolve_defense
from pyg_bound.defenses.weights import load_weights, save_weights
from pyg_bound.errors import unknown_name
from pyg_bound.hook import BoundHook
from pyg_bound.models import MODELS
from pyg_bound.report import Report
from pyg_bound.summary import bound_row
from pyg_bound.threat import Threat

_BATCH = 256


def model_factory(name: str, dataset: Dataset) -> Callable[[], nn.Module]:
    """A built-in name, or ``module:factory``, which is given the numbers of features and classes if it needs them."""
    sizes = dataset.num_features, dataset.num_classes
    if ":" not in name:
        if name not in MODELS:
            raise ValueError(f"{unknown_name('model', name, MODELS)} Give your own as module:factory.")
        return partial(MODELS[name], *sizes)
    # A console script does not have the working folder on its path.
    sys.path.append(str(Path.cwd()))
    try:
        factory = pkgutil.resolve_name(name)
        signature = inspect.signature(factory)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"--model {name} does not name a function or class: {error}") from error

    def build() -> nn.Module:
        for arguments in ((), sizes):
            try:
                signature.bind(*arguments)
            except TypeError:
                continue
            if isinstance(model := factory(*arguments), nn.Module):
                return model
        raise ValueError(f"--model {name} must return a torch.nn.Module, given nothing or (num_features, num_classes)")

    return build


class Job:
    """Everything that can be checked before training is checked here."""

    def __init__(
        self,
        dataset: str,
        root: Path | None,
        split_seed: int,
        threat: Threat,
        defense: str,
        epochs: int | None,
        settings: dict[str, Any],
        save: Path | None,
    ) -> None:
        self.threat, self.settings, self.save = threat, settings, save
        self.defense = resolve_defense(defense)
        self.defense = self.defense if epochs is None else replace(self.defense, epochs=epochs)
        BoundHook(nn.Identity(), threat, **settings)
        if save is not None and (save.exists() or not save.parent.is_dir()):
            raise ValueError(f"--save {save} must be a new file in a folder that exists")
        self.training, self.test = load_dataset(dataset, root).split(split_seed)

    def _model(self, name: str | None, **options: Any) -> nn.Module:
        factory = None if name is None else model_factory(name, self.training)
        classes = self.training.num_classes
        return defend(self.defense, self.training.graphs, self.threat, factory, num_classes=classes, **options)

    def _saved(self, model: nn.Module) -> nn.Module:
        if self.save is not None:
            save_weights(model, self.save)
        return model

    def train(self, name: str | None, seed: int) -> nn.Module:
        return self._saved(self._model(name, seed=seed, progress=True))

    def load(self, name: str | None, weights: Path) -> nn.Module:
        return self._saved(load_weights(self._model(name, train=False), weights))

    def _report(self, hook: BoundHook, dataset: Dataset, label: str) -> Report:
        with tqdm(total=len(dataset), desc=f"certifying {label} graphs", unit="graph") as bar:
            for start in range(0, len(dataset), _BATCH):
                batch = Batch.from_data_list(dataset.graphs[start : start + _BATCH])
                hook.update(batch)
                bar.update(batch.num_graphs)
        return hook.compute()

    def test_report(self, model: nn.Module, held_out: bool) -> Report:
        return self._report(BoundHook(model, self.threat, held_out=held_out, **self.settings), self.test, "test")

    def training_summary(self, model: nn.Module) -> str:
        """The bounds that need no held-out graphs, from one pass of the verifier."""
        hook = BoundHook(model, self.threat, **{**self.settings, "effort": "fast"}, attacks=[])
        report = self._report(hook, self.training, "training")
        lines = [f"On the {report.num_graphs} training graphs, with none held out and one pass of the verifier:"]
        lines.append(f"  {'verified error':<22}{report.verified_error:.3f}")
        lines += [bound_row(name, bound) for name, bound in report.bounds.items()]
        return "\n".join(lines if report.bounds else [*lines, f"  no bound: {report.absent['spectral']}"])
