"""Training and evaluating one cell. Both repeat exactly. ``dataset`` is always the whole one, before the split."""

import math
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path

import safetensors.torch
import torch
from threadpoolctl import threadpool_limits
from torch import nn
from torch_geometric.data import Batch, Data

import pyg_bound
from pyg_bound.attacks import Attack
from pyg_bound.attacks.learned.understudy import names_learned, taught
from pyg_bound.bench.plugins import resolve_defense, resolve_model, with_policy
from pyg_bound.bench.records import BoundRecord, Cell, MatrixRecord, Measurements
from pyg_bound.datasets import Dataset
from pyg_bound.defenses import defend, load_weights
from pyg_bound.defenses.weights import serialised
from pyg_bound.hook import BoundHook
from pyg_bound.report import Report

_BATCH = 256


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "torch-geometric", "deeprobust")}
    return {"pyg-bound": pyg_bound.__version__, **libraries, "python": platform.python_version()}


@contextmanager
def _one_thread() -> Iterator[None]:
    """The order of a parallel sum, and so its rounding, depends on the number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)


def split(cell: Cell, dataset: Dataset) -> tuple[Dataset, Dataset]:
    """The graphs that the cell trains on, and those that it is scored on."""
    training, test = dataset.split(cell.split_seed)
    return (training, test) if cell.part == "test" else training.split(cell.split_seed)


def build_model(cell: Cell, training: Dataset, *, train: bool, registered_only: bool = False) -> nn.Module:
    defense = resolve_defense(cell.defense, cell.settings, registered_only=registered_only)
    factory = None if cell.model is None else resolve_model(cell.model, training, registered_only=registered_only)
    threat = defense.training_threat(cell.threat.resolve())
    return defend(
        defense, training.graphs, threat, factory, num_classes=training.num_classes, seed=cell.seed, train=train
    )


def train_cell(cell: Cell, dataset: Dataset, *, registered_only: bool = False) -> bytes:
    """The trained weights, as the content of a safetensors file."""
    with _one_thread():
        model = build_model(cell, split(cell, dataset)[0], train=True, registered_only=registered_only)
        return serialised(model, checksum=False)


def evaluate_cell(
    cell: Cell, dataset: Dataset, weights: bytes, matrix: bool, *, registered_only: bool = False
) -> Measurements:
    """Attacks, verifies and bounds the weights. With ``matrix``, also runs each of the cell's matrix attacks alone."""
    training, test = split(cell, dataset)
    threat = cell.threat.resolve()
    effort = cell.effort if isinstance(cell.effort, str) else cell.effort.resolve()
    with _one_thread():
        model = _filled(build_model(cell, training, train=False, registered_only=registered_only), weights)

        @cache
        def attack(name: str) -> str | Attack:
            found = with_policy(name, cell.settings)
            return taught(name, model, training.graphs, threat) if names_learned(found) else found

        attacks = "auto" if cell.attacks == "auto" else map(attack, cell.attacks)
        hook = BoundHook(model, threat, held_out=True, delta=cell.delta, attacks=attacks, effort=effort)
        report = _report(hook, test.graphs)
        bounds = {"holdout": _bound_record(report, "holdout")}
        # The pass over the training graphs is wasted on a model that can have no bound there.
        if "spectral" in report.bounds or hasattr(model, "self_certificate"):
            trained = _report(BoundHook(model, threat, delta=cell.delta, attacks=[], effort="fast"), training.graphs)
            bounds |= {name: _bound_record(trained, name) for name in trained.bounds}
        columns = {}
        for name in cell.matrix.attacks if matrix else ():
            hook = BoundHook(model, threat, attacks=[attack(name)], effort="fast")
            alone = _report(hook, test.graphs[: cell.matrix.graphs])
            columns[name] = MatrixRecord(
                num_graphs=alone.num_graphs,
                clean_error=alone.clean_error,
                attacked_error=alone.attacked_error,
                failures=alone.failures.get(name, {}),
            )
    return Measurements(
        num_graphs=report.num_graphs,
        majority_error=report.majority_error,
        clean_error=report.clean_error,
        attacked_error=report.attacked_error,
        verified_error=report.verified_error,
        not_verified=report.bounds["holdout"].terms["not_verified"],
        bounds=bounds,
        failures=report.failures,
        attack_matrix=columns,
    )


def _filled(model: nn.Module, weights: bytes) -> nn.Module:
    try:
        # load_weights would hand anything else to torch.load, and these bytes may be a stranger's.
        safetensors.torch.load(weights)
    except safetensors.SafetensorError as error:
        raise ValueError(f"the weights are not a safetensors file: {error}") from error
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "weights.safetensors")).write_bytes(weights)
        return load_weights(model, path)


def _report(hook: BoundHook, graphs: list[Data]) -> Report:
    for start in range(0, len(graphs), _BATCH):
        hook.update(Batch.from_data_list(graphs[start : start + _BATCH]))
    return hook.compute()


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _bound_record(report: Report, name: str) -> BoundRecord:
    bound = report.bounds[name]
    terms = {**bound.terms, "num_graphs": report.num_graphs, "verified_error": report.verified_error}
    # The published bounds keep their own logarithm, which is finite where raw overflows.
    log10_raw = terms.pop("log10_raw") if "log10_raw" in terms else math.log10(bound.raw)
    scalars = {
        key: _finite(term) if isinstance(term, float) else term
        for key, term in terms.items()
        if not isinstance(term, dict)
    }
    return BoundRecord(
        value=bound.value, raw=_finite(bound.raw), log10_raw=_finite(log10_raw), proved=bound.proved, terms=scalars
    )
