"""Our structure attacks beside DeepRobust's and PyG's: the error that each reaches, and its time.

Each attack gets the correctly classified graphs in one batch, after a warm-up, and has its default settings.
Its time is that of finding the graphs, without lowering or rescoring, divided over the whole sample.
"""

import time
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch

from benchmarks.common import forward_seconds, parser, print_table, trained
from pyg_bound import Threat
from pyg_bound.attacks import ATTACKS, Attack, Task
from pyg_bound.attacks.ensemble import Ensemble
from pyg_bound.attacks.seeding import content_seeds
from pyg_bound.intake import read_graphs
from pyg_bound.lowering import Replica, Subject
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import margins
from pyg_bound.randomness import private_randomness

with warnings.catch_warnings(action="ignore"):
    from torch_geometric.contrib.nn import PRBCDAttack

DATASETS = ("MUTAG", "Mutagenicity", "PROTEINS")
BUDGETS = (1, 2, 3)
OURS = ("greedy", "beam")
#: The dense attacks take seconds on a larger graph, or refuse it.
MAX_NODES = 64


class Weighted(nn.Module):
    """The GCN's own layers, given edge weights."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor) -> Tensor:
        for conv in self.model.convs:
            x = conv(x, edge_index, edge_weight).relu()
        return self.model.head(self.model.pool(x))


class PygPRBCD(Attack):
    """PyG's attack on the float32 model itself, with a block that holds nearly every pair."""

    name = "PyG PRBCDAttack"
    flips_edges = True

    def __init__(self, model: nn.Module) -> None:
        self.model = Weighted(model)

    def perturb(self, task: Task) -> Graphs:
        found = []
        for index in task.clean.indices:
            graph = task.clean.select(index[None])
            attack = PRBCDAttack(self.model, block_size=2 * graph.num_nodes**2, log=False)
            with private_randomness(int(task.seeds[index])), torch.enable_grad():
                edges, _ = attack.attack(graph.features.float(), graph.edge_index, graph.y, task.budget)
            found.append(edges + task.clean.ptr[index])
        return task.clean.with_edges(torch.cat(found, 1))


def measure(attack: Attack, subject: Subject, batch: Batch, budget: int) -> tuple[float, float, int]:
    """The attacked error, the seconds taken, and the number of graphs that the attack failed on."""
    graphs = read_graphs(batch, Threat(flips=budget), subject.replica.device)
    whole = Task(subject, graphs, graphs, 0.0, budget, content_seeds(graphs, 0))
    ensemble = Ensemble(whole, margins(subject.replica.logits(graphs), graphs.y), torch.float32)
    index = (ensemble.margin > 0).nonzero()[:, 0]
    task = whole.select(index)
    start = time.perf_counter()
    found = attack.perturb(task)
    elapsed = time.perf_counter() - start
    ensemble.offer(attack.name, index, found, task.clean)
    return float((ensemble.margin <= 0).double().mean()), elapsed, len(task.failures) + ensemble.failures.total()


@torch.no_grad()
def study(name: str, model: nn.Module, batch: Batch) -> list[dict[str, Any]]:
    """Prints one dataset's table, and returns how ours compare with the best peer at each budget."""
    replica, threat = Replica(model), Threat(flips=1)
    graphs = read_graphs(batch, threat, replica.device)
    subject = Subject.of(replica, graphs, threat)
    correct = margins(replica.logits(graphs), graphs.y) > 0
    theirs = [make() for key, make in ATTACKS.items() if key.startswith("deeprobust.")]
    peers = [*(attack for attack in theirs if attack.flips_edges), PygPRBCD(model)]
    forward, results, rows, verdicts = forward_seconds(model, [batch]), {}, [], []
    for attack in [*(ATTACKS[key]() for key in OURS), *peers]:
        measure(attack, subject, Batch.from_data_list(batch[correct][:1]), 1)
        row, failed = {"attack": attack.name}, 0
        for budget in BUDGETS:
            error, elapsed, failures = measure(attack, subject, batch, budget)
            results[attack.name, budget], failed = (error, elapsed), failed + failures
            row[f"error, {budget}"] = f"{error:.2f}"
            row[f"ms (passes), {budget}"] = f"{1e3 * elapsed / len(graphs):.2f} ({elapsed / forward:,.0f})"
        rows.append({**row, "failed": failed})
    print(f"{name}: {len(graphs)} graphs, clean error {1 - correct.double().mean():.2f}, by number of flips\n")
    print_table(rows)
    for budget in BUDGETS:
        # Among equally strong peers the fastest is the one to beat.
        best = min((peer.name for peer in peers), key=lambda key: (-results[key, budget][0], results[key, budget][1]))
        error, elapsed = results[best, budget]
        verdict = {"dataset": name, "flips": budget, "best peer": best, "its error": f"{error:.2f}"}
        for key in OURS:
            ours, taken = results[key, budget]
            met = "met" if ours >= error and 10 * taken <= elapsed else "missed"
            verdict[key] = f"{ours:.2f}, {elapsed / taken:.1f}× as fast: {met}"
        verdicts.append(verdict)
    return verdicts


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--graphs", type=int, default=20, help="test graphs from each dataset")
    options, verdicts = arguments.parse_args(), []
    for name in DATASETS:
        model, _, test = trained(name, options.data_root)
        # The split is already shuffled.
        sample = [graph for graph in test.graphs if graph.num_nodes <= MAX_NODES]
        verdicts += study(name, model.eval(), Batch.from_data_list(sample[: options.graphs]))
    print_table(verdicts)


if __name__ == "__main__":
    main()
