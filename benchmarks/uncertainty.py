"""LinUProp against its closed form, PyG's LabelPropagation, Monte Carlo belief propagation and other query rules."""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import LabelPropagation
from torch_geometric.utils import grid, remove_self_loops, to_dense_adj, to_torch_csr_tensor, to_undirected

from benchmarks.common import print_table
from benchmarks.uncertainty_queries import active_learning, spread
from pyg_bound.uncertainty import LinUProp

Rows = Iterator[dict[str, Any]]


def random_graph(nodes: int, edges: int, classes: int = 7) -> tuple[Tensor, Tensor, Tensor]:
    """Labels, ``edges`` distinct undirected edges, and a mask of a twentieth of the nodes."""
    drawn = torch.randint(nodes, (2, 2 * edges))
    keys = (drawn.amin(0) * nodes + drawn.amax(0))[drawn[0] != drawn[1]].unique()
    keys = keys[torch.randperm(len(keys))[:edges]]
    edge_index = to_undirected(torch.stack([keys // nodes, keys % nodes]))
    return torch.arange(nodes) % classes, edge_index, torch.rand(nodes) < 0.05


def closed_form() -> Rows:
    labels, edge_index, mask = random_graph(200, 1000)
    labels, adjacency = torch.eye(7).double()[labels], to_dense_adj(edge_index, max_num_nodes=200)[0].double()
    for epsilon in (0.001, 0.006):
        strength = (epsilon * (7 * torch.eye(7).double() - 1)).abs()
        transfer = torch.kron(adjacency, strength) + torch.kron(adjacency.sum(1).diag(), strength @ strength)
        for tol in (1e-4, 1e-12):
            result = LinUProp(epsilon=epsilon, tol=tol).analyse(labels, edge_index, mask)
            exact = torch.linalg.solve(torch.eye(len(transfer)) - transfer, result.prior_widths.flatten())
            yield {
                "ε": epsilon,
                "ρ(T)": result.spectral_radius(),
                "tol": f"{tol:.0e}",
                "steps": result.steps,
                "largest error": f"{(result.widths.flatten() - exact).abs().max():.0e}",
            }


def cpu_seconds(jobs: Sequence[Callable[[], Any]], repeats: int) -> list[float]:
    """Each job's median, with the jobs taking turns so that a busy spell hits them alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(repeats):
        for job, record in zip(jobs, times, strict=True):
            start = time.process_time()
            job()
            record.append(time.process_time() - start)
    return [statistics.median(record) for record in times]


def speed() -> Rows:
    """Whole calls, with LinUProp's checks and convergence test, and LabelPropagation's normalisation."""
    warnings.filterwarnings("ignore", "Sparse")
    for edges in (125_000, 250_000, 500_000, 1_000_000):
        labels, edge_index, mask = random_graph(edges // 5, edges)
        formats = {"edge_index": edge_index}
        if edges == 1_000_000:
            formats["shuffled edge_index"] = edge_index[:, torch.randperm(2 * edges)]
            formats["CSR"] = to_torch_csr_tensor(edge_index, size=len(labels))
        steps = LinUProp().analyse(labels, edge_index, mask).steps
        for name, adjacency in formats.items():
            jobs = [partial(model, labels, adjacency, mask) for model in (LinUProp(), LabelPropagation(steps, 0.9))]
            ours, theirs = cpu_seconds(jobs, 9 if name == "CSR" else 3)
            yield {
                "edges": f"{edges:,}",
                "format": name,
                "steps": steps,
                "LinUProp s": ours,
                "ns an edge and step": f"{1e9 * ours / edges / steps:.0f}",
                "LabelPropagation s": theirs,
                "ratio": f"{theirs / ours:.1f}",
            }


def correlations(alpha: Tensor, scored: Tensor, epsilon: float, samples: int) -> list[float]:
    """Of widths and prior widths with the deviation of beliefs, over priors drawn for copies of a 4×4 grid."""
    edge_index = remove_self_loops(grid(4, 4)[0])[0]
    edge_index = edge_index[:, (edge_index // 4).diff(dim=0).abs()[0] + (edge_index % 4).diff(dim=0).abs()[0] == 1]
    copies = (edge_index.unsqueeze(1) + 16 * torch.arange(samples).view(-1, 1)).flatten(1)
    model = LinUProp(epsilon=epsilon, prior="dirichlet")
    drawn = torch.distributions.Dirichlet(alpha).sample((samples,)).flatten(0, 1)
    deviation = model.analyse(drawn, copies).logits.softmax(1)[:, 0].view(samples, 16).std(0)
    result = model.analyse(alpha, edge_index)
    columns = torch.stack([deviation, result.widths[:, 0], result.prior_widths[:, 0]])
    return columns[:, scored].corrcoef()[0, 1:].tolist()


def correlation(seeds: int = 5, samples: int = 4000) -> Rows:
    for setting in ("mixed", "sharp"):
        for epsilon in (0.001, 0.05, 0.1):
            runs = []
            for seed in range(seeds):
                torch.manual_seed(seed)
                alpha, scored = 1 + 9 * torch.rand(16, 2), torch.arange(16)
                if setting == "sharp":
                    # Twelve nodes are sure of their priors, so that their doubt comes from the other four.
                    scored = torch.randperm(16)[:12]
                    alpha[scored] *= 1000
                runs.append(correlations(alpha, scored, epsilon, samples))
            widths, priors = zip(*runs, strict=True)
            yield {"priors": setting, "ε": epsilon, "LinUProp": spread(widths, 3), "unpropagated": spread(priors, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, required=True, help="a folder with cora.npz and citeseer.npz")
    studies = {
        "closed-form": closed_form,
        "speed": speed,
        "correlation": correlation,
        "queries": lambda: active_learning(options.data_root, connected=False),
        "connected-queries": lambda: active_learning(options.data_root, connected=True),
    }
    parser.add_argument("--only", nargs="+", choices=studies, default=studies)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.only:
        torch.manual_seed(0)
        print_table(list(studies[name]()))


if __name__ == "__main__":
    main()
