"""Tightness, speed and memory under the structure threats."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch_geometric.data import Data
from torch_geometric.utils import remove_self_loops, to_undirected

from benchmarks.common import batches, evaluate, measure, options, print_table, split, trained
from pyg_bound import BoundHook, Threat
from pyg_bound.defenses import Defense, defend
from pyg_bound.models import MPGNN, GraphClassifier


def any_adjacency(root: str | None) -> dict[str, Any]:
    """The paper's model with any adjacency. The blocks on its message path stay fixed, with W small."""
    train, test = split("PROTEINS", root)
    threat = Threat(flips="any")

    def build() -> MPGNN:
        model = MPGNN(train.num_features, 32, train.num_classes, 3)
        model.U[0].requires_grad_(False)
        weight = model.W[0].lin.weight.requires_grad_(False)
        weight *= 0.01 / torch.linalg.matrix_norm(weight, 2)
        return model

    model = defend(Defense(learning_rate=0.03, anneal=True), train.graphs, threat, build)
    hook = BoundHook(model, threat, held_out=True)
    report = evaluate(hook, batches(test))
    errors = {name: getattr(report, f"{name}_error") for name in ("majority", "clean", "attacked", "verified")}
    norm = next(block.spectral_norm for block in hook.blocks if block.name.startswith("W."))
    return {"model": "MPGNN, 3 layers", "norm of W": f"{norm:.2g}", **errors, "holdout": report.bound}


def large_graph(size: int = 5_000) -> dict[str, Any]:
    """Run in a process of its own, so that the peak memory is this job's."""
    torch.manual_seed(0)
    edges = to_undirected(remove_self_loops(torch.randint(size, (2, 2 * size)))[0])
    graph = Data(x=torch.eye(14)[torch.randint(14, (size,))], edge_index=edges)
    start = time.perf_counter()
    out = BoundHook(GraphClassifier(14, 2), Threat(flips=1))(graph)
    margins = {name: f"{float(out[f'{name}_margin']):.5f}" for name in ("clean", "attacked", "certified")}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"nodes": size, **margins, "seconds": time.perf_counter() - start, "peak GB": peak}


def main() -> None:
    root = options(__doc__).data_root
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        print_table([process.submit(large_graph).result()])
    model, _, test = trained("Mutagenicity", root)
    threats = (Threat(flips=1), Threat(flips=2), Threat(eps=0.02, flips=1))
    print_table([{"threat": str(threat), **measure(model, batches(test), threat)} for threat in threats])
    print_table([any_adjacency(root)])


if __name__ == "__main__":
    main()
