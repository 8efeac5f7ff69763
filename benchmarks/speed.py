"""Times every feature through the metric, the transform and the command, and measures peak memory.

Each cell runs in a process of its own, on one thread, and is timed by its CPU time. The graphs are a fifth of the
training split that the model has not seen.
"""

import multiprocessing
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch_geometric.data import Batch

from benchmarks.common import CACHE, evaluate, parser, print_table
from benchmarks.generated import KINDS, molecules
from pyg_bound import BoundHook, Threat
from pyg_bound.attacks import attack
from pyg_bound.datasets import Dataset, load_dataset
from pyg_bound.defenses import Defense, defend, load_weights, save_weights
from pyg_bound.models import GraphClassifier

EPS = Threat(0.02)
FLIP = Threat(flips=1)
#: "unprovable" takes each graph through every step of the verifier.
#: Each feature's threat, its settings, and the most graphs that it is timed on.
FEATURES: dict[str, tuple[Threat, dict[str, Any], int]] = {
    "fast": (EPS, {"attacks": [], "effort": "fast"}, 10**6),
    "eps": (EPS, {}, 10**6),
    "unprovable": (Threat(0.5), {"attacks": []}, 10**6),
    "1 flip": (FLIP, {}, 1024),
    "eps, 1 flip": (Threat(0.02, 1), {}, 16),
    "2 flips": (Threat(flips=2), {}, 16),
    "any": (Threat(flips="any"), {}, 64),
    "black box": (FLIP, {"blackbox": True}, 16),
}
#: What else a user calls, as a function of the hook and a batch.
TOOLS: dict[str, Callable[[BoundHook, Batch], Any]] = {
    "attack": lambda hook, batch: attack(hook.model, batch, hook.threat, ["pgd"]),
    "radius": lambda hook, batch: hook.certified_radius(batch),
    "curve": lambda hook, batch: hook.curve(batch, [0.005, 0.01, 0.02, 0.04]),
    "sensitivity": lambda hook, batch: [hook.sensitivity(graph) for graph in batch.to_data_list()],
}
_TOOL_GRAPHS = 32


@dataclass(frozen=True)
class Case:
    """``nodes`` is for the dataset ``generated`` alone."""

    dataset: str = "NCI1"
    layer: str = "gcn"
    width: int = 32
    depth: int = 2
    batch: int = 128
    graphs: int = 128
    nodes: int = 30
    seed: int = 0

    @property
    def stem(self) -> Path:
        return CACHE / f"speed-{self.dataset}-{self.layer}-{self.width}-{self.depth}-{self.seed}"

    def prepare(self, root: str | None) -> None:
        """Trains and stores the model, and stores the graphs so that a cell's memory is not the dataset's."""
        if self.stem.with_suffix(".pt").exists():
            return
        if self.dataset == "generated":
            train = held_out = Dataset(self.dataset, molecules(1000, seed=self.seed + 1).to_data_list(), KINDS, 2)
        else:
            train, held_out = load_dataset(self.dataset, root).split()[0].split(self.seed)
        sizes = train.num_features, train.num_classes
        recipe = Defense(epochs=20, learning_rate=0.01 * min(1, 64 / self.width), batch_size=64)
        model = defend(recipe, train.graphs[:1500], Threat(), partial(self.build, *sizes), seed=self.seed)
        CACHE.mkdir(parents=True, exist_ok=True)
        save_weights(model, self.stem.with_suffix(".safetensors"))
        torch.save((sizes, held_out.graphs[:1024]), self.stem.with_suffix(".pt"))

    def build(self, features: int, classes: int) -> nn.Module:
        return GraphClassifier(features, classes, self.layer, self.width, self.depth)

    def load(self, most: int) -> tuple[nn.Module, list[Batch]]:
        sizes, graphs = torch.load(self.stem.with_suffix(".pt"), weights_only=False)
        model = load_weights(self.build(*sizes), self.stem.with_suffix(".safetensors")).eval()
        count = min(self.graphs, most)
        if self.dataset == "generated":
            return model, [molecules(count, self.nodes, 2 * self.seed + 2)]
        graphs = graphs[:count]
        return model, [Batch.from_data_list(graphs[at : at + self.batch]) for at in range(0, len(graphs), self.batch)]


def cpu_seconds(job: Callable[[], Any], enough: float = 0.5) -> float:
    """The median over as many runs as fill ``enough`` seconds."""
    times: list[float] = []
    # A short job's first run mostly pays for fresh memory.
    while sum(times) < enough or (len(times) < 2 and sum(times) < 4 * enough):
        start = time.process_time()
        job()
        times.append(time.process_time() - start)
    return sorted(times)[(len(times) - 1) // 2]


def forward_pass(model: nn.Module, batches: list[Batch]) -> float:
    with torch.no_grad():
        return cpu_seconds(lambda: [model(batch.x, batch.edge_index, batch.batch) for batch in batches], 0.1)


def job_of(case: Case, feature: str, interface: str) -> tuple[Callable[[], Any], nn.Module, list[Batch]]:
    threat, settings, most = FEATURES.get(feature, (EPS, {}, _TOOL_GRAPHS))
    model, batches = case.load(most)
    hook = BoundHook(model, threat, held_out=True, example=batches[0], **settings)
    if feature not in TOOLS and interface == "metric":
        return partial(evaluate, hook, batches), model, batches
    step = partial(TOOLS[feature], hook) if feature in TOOLS else hook
    return lambda: [step(batch) for batch in batches], model, batches


def cell(case: Case, feature: str, interface: str) -> str:
    torch.set_num_threads(1)
    job, model, batches = job_of(case, feature, interface)
    spent = cpu_seconds(job)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if case.dataset == "generated" and case.graphs > case.batch:
        # One pass over a huge batch waits on memory, which would flatter the ratio.
        return described(spent, forward_pass(model, [molecules(case.batch)]) * case.graphs / case.batch, peak)
    return described(spent, forward_pass(model, batches), peak)


def described(spent: float, forward: float, peak_kb: int) -> str:
    return f"{spent / forward:,.0f}× {spent:.3g} s {peak_kb / 2**20:.1f} GB"


def command_cell(case: Case, feature: str, root: str | None) -> str:
    """``pyg-bound certify`` on stored weights, from start to exit. It covers the whole test split."""
    torch.set_num_threads(1)
    threat, settings, _ = FEATURES[feature]
    line = f"-m pyg_bound certify --defense none --model {case.layer} --dataset {case.dataset} --eps {threat.eps}"
    line += f" --flips {threat.flips} --effort {settings.get('effort', 'default')} --held-out"
    paths = ["--weights", str(case.stem.with_suffix(".safetensors")), *(["--data-root", root] if root else [])]
    subprocess.run([sys.executable, *line.split(), *paths], check=True, capture_output=True)
    usage, test = resource.getrusage(resource.RUSAGE_CHILDREN), load_dataset(case.dataset, root).split()[1].graphs
    batches = [Batch.from_data_list(test[at : at + case.batch]) for at in range(0, len(test), case.batch)]
    return described(usage.ru_utime + usage.ru_stime, forward_pass(case.load(1)[0], batches), usage.ru_maxrss)


def tables(base: Case) -> Iterator[tuple[str, dict[str, Case], list[str], list[str]]]:
    """Each table's title, its cases, its features and its interfaces."""
    datasets = {name: replace(base, dataset=name) for name in ("ENZYMES", "IMDB-BINARY", "Tox21_AHR", "digits")}
    models = {f"width {width}": replace(base, width=width) for width in (16, 64, 256)}
    models |= {f"depth {depth}": replace(base, depth=depth) for depth in (4, 6)}
    models |= {layer: replace(base, layer=layer) for layer in ("gin", "sage", "gat")}
    sizes = {
        f"batch {size}": replace(datasets["Tox21_AHR"], batch=size, graphs=max(64, size)) for size in (1, 16, 1024)
    }
    generated, common = replace(base, dataset="generated"), ["fast", "eps", "1 flip"]
    many = {f"{count:,} graphs": replace(generated, graphs=count) for count in (1000, 10_000, 100_000)}
    large = {f"{count:,} nodes": replace(generated, graphs=1, nodes=count) for count in (1000, 10_000, 100_000)}
    yield "datasets", datasets, [name for name in FEATURES if name != "unprovable"], ["metric", "transform"]
    yield "tools", datasets, list(TOOLS), ["call"]
    yield "command", datasets, common[1:], ["command"]
    yield "models", models, common, ["metric"]
    yield "batches", sizes, common, ["metric", "transform"]
    yield "many", many, common[:2], ["metric", "transform"]
    yield "large", large, [*common[:2], "unprovable"], ["metric", "transform"]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--only", default="", help="a regular expression for 'table/case/feature/interface'")
    options.add_argument("--seed", type=int, default=0, help="picks other graphs and trains other models")
    given = options.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.common"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh:
        for title, cases, features, interfaces in tables(Case(seed=given.seed)):
            rows = []
            for (name, case), interface in ((case, each) for case in cases.items() for each in interfaces):
                row = {}
                for feature in (f for f in features if re.search(given.only, f"{title}/{name}/{f}/{interface}")):
                    fresh.submit(case.prepare, given.data_root).result()
                    job = (command_cell, given.data_root) if interface == "command" else (cell, interface)
                    row[feature] = fresh.submit(job[0], case, feature, job[1]).result()
                    print(name, feature, interface, row[feature], sep=" / ", file=sys.stderr)
                rows += [{title: name, "through": interface, **row}] if row else []
            if rows:
                print_table(rows)


if __name__ == "__main__":
    main()
