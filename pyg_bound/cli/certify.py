"""The steps of ``pyg-bound certify``."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch_geometric.data import Batch
from tqdm import tqdm

from pyg_bound.bench.plugins import resolve_model
from pyg_bound.datasets import Dataset, load_dataset
from pyg_bound.defenses.base import defend, resolve_defense
from pyg_bound.defenses.robust import FEATURE_KINDS
from pyg_bound.defenses.weights import load_weights, save_weights
from pyg_bound.hook import BoundHook
from pyg_bound.report import Report
from pyg_bound.summary import bound_row
from pyg_bound.threat import Threat

_BATCH = 256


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
        factory = None if name is None else resolve_model(name, self.training)
        classes = self.training.num_classes
        return defend(self.defense, self.training.graphs, self.threat, factory, num_classes=classes, **options)

    def _saved(self, model: nn.Module) -> nn.Module:
        if self.save is not None:
            save_weights(model, self.save)
        return model

    def train(self, name: str | None, seed: int) -> nn.Module:
        return self._saved(self._model(name, seed=seed, progress=True))

    def load(self, name: str | None, weights: Path) -> nn.Module:
        model = load_weights(self._model(name, train=False), weights)
        if broken := [key for key, value in model.named_parameters() if value.isnan().any()]:
            raise ValueError(f"{weights} has NaN in {broken[0]}: it is damaged, or its training diverged")
        return self._saved(model)

    def _report(self, hook: BoundHook, dataset: Dataset, label: str) -> Report:
        with tqdm(total=len(dataset), desc=f"certifying {label} graphs", unit="graph") as bar:
            for start in range(0, len(dataset), _BATCH):
                batch = Batch.from_data_list(dataset.graphs[start : start + _BATCH])
                hook.update(batch)
                bar.update(batch.num_graphs)
        return hook.compute()

    def test_report(self, model: nn.Module, held_out: bool) -> Report:
        return self._report(BoundHook(model, self.threat, held_out=held_out, **self.settings), self.test, "test")

    def training_summary(self, model: nn.Module, chosen_by_defense: bool) -> str:
        """The bounds that need no held-out graphs, from one pass of the verifier."""
        # A defense may look at the features to choose among a few architectures, which then share δ.
        settings = {
            **self.settings,
            "effort": "fast",
            "candidates": self.settings["candidates"] * (len(FEATURE_KINDS) if chosen_by_defense else 1),
        }
        hook = BoundHook(model, self.threat, **settings, attacks=[])
        report = self._report(hook, self.training, "training")
        lines = [f"On the {report.num_graphs} training graphs, with none held out and one pass of the verifier:"]
        lines.append(f"  {'verified error':<22}{report.verified_error:.3f}")
        lines += [bound_row(name, bound) for name, bound in report.bounds.items()]
        return "\n".join(lines if report.bounds else [*lines, f"  no bound: {report.absent['spectral']}"])
