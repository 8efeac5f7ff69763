"""What the studies share: options, trained baselines, timing and tables."""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import platformdirs
import torch
from safetensors.torch import load_model, save_model
from torch import nn
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader

from pyg_bound import BoundHook, Report, Threat
from pyg_bound.datasets import Dataset, load_dataset
from pyg_bound.defenses import defend
from pyg_bound.models import GraphClassifier

CACHE = platformdirs.user_cache_path("pyg_bound") / "benchmarks"


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--data-root", default=os.environ.get("PYG_BOUND_DATA"), help="a folder of NAME/raw/")
    return result


def options(description: str | None) -> argparse.Namespace:
    return parser(description).parse_args()


@cache
def split(name: str, data_root: str | None) -> tuple[Dataset, Dataset]:
    return load_dataset(name, data_root).split()


def trained(
    name: str, data_root: str | None, layer: str = "gcn", depth: int = 2, pool: str = "mean"
) -> tuple[nn.Module, Dataset, Dataset]:
    """A model of width 32 after 40 epochs of plain Adam, with its training and test graphs."""
    train, test = split(name, data_root)
    build = partial(GraphClassifier, train.num_features, train.num_classes, layer, 32, depth, pool)
    path = CACHE / f"{name}-{layer}-{depth}-{pool}.safetensors"
    model = defend("none", train.graphs, Threat(), build, train=not path.exists())
    if path.exists():
        load_model(model, path)
    else:
        CACHE.mkdir(parents=True, exist_ok=True)
        save_model(model, str(path))
    return model, train, test


def batches(dataset: Dataset, size: int = 128) -> list[Batch]:
    return list(DataLoader(dataset.graphs, size))


def seconds(job: Callable[[], Any], repeats: int) -> float:
    """The median time of a job."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def forward_seconds(model: nn.Module, batches: Sequence[Batch]) -> float:
    """The model's own pass over batches that are already collated, without gradients."""
    with torch.no_grad():
        return seconds(lambda: [model(batch.x, batch.edge_index, batch.batch) for batch in batches], 31)


def evaluate(hook: BoundHook, batches: Sequence[Batch]) -> Report:
    hook.reset()
    for batch in batches:
        hook.update(batch)
    return hook.compute()


def measure(
    model: nn.Module, batches: Sequence[Batch], threat: Threat, repeats: int = 1, **settings: Any
) -> dict[str, Any]:
    """The errors, and the time of ``update`` and ``compute`` after the first lowering."""
    hook = BoundHook(model, threat, held_out=True, example=batches[0], **settings)
    reports, forward = [], forward_seconds(model, batches)
    elapsed = seconds(lambda: reports.append(evaluate(hook, batches)), repeats)
    report = reports[-1]
    errors = {name: getattr(report, f"{name}_error") for name in ("clean", "attacked", "verified")}
    passes = round(elapsed / min(forward, forward_seconds(model, batches)))
    return {
        **errors,
        "holdout": report.bound,
        "forward passes": passes,
        "ms a graph": 1e3 * elapsed / report.num_graphs,
    }


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Prints Markdown."""

    def cell(value: Any) -> str:
        return (f"{value:.3f}" if abs(value) < 100 else f"{value:,.0f}") if isinstance(value, float) else str(value)

    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(key, "")) for key in columns] for row in rows)]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)
