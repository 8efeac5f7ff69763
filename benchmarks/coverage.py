"""How often each bound fails, over many rounds of training and certifying on a synthetic distribution.

A model's true robust error is measured on a very large sample, from above (by the verifier, so that no
failure is missed) and from below (by attacks, so that the control's failures are real). The control is the
``holdout`` formula fed with the error under a weak attack, and should fail.
"""

from dataclasses import dataclass
from typing import Any

import torch
from scipy.stats import binom
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, global_mean_pool
from tqdm import trange

from benchmarks.common import parser, print_table
from pyg_bound import BoundHook, Threat
from pyg_bound.attacks import Attack, Task
from pyg_bound.attacks.seeding import node_noise
from pyg_bound.bounds import holdout_bound, margin_error
from pyg_bound.defenses import defend
from pyg_bound.defenses.self_certified import SelfCertified
from pyg_bound.program import Graphs

THREAT, DELTA = Threat(eps=0.3), 0.05
TRAINING, TEST = 300, 300
RECIPE = SelfCertified(epochs=25, batch_size=TRAINING, learning_rate=0.15, draws=4)


class Tiny(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = GCNConv(2, 2, bias=False)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
        return global_mean_pool(nn.functional.leaky_relu(self.conv(x, edge_index), 0.5), batch)


@dataclass
class Jitter(Attack):
    """The weak attack: one random move."""

    name = "jitter"
    moves_features = True

    def perturb(self, task: Task) -> Graphs:
        step = nn.functional.normalize(node_noise(task.clean, task.seeds, 0))
        return task.clean.with_x(task.clean.features + task.eps * step)


def draw(count: int, generator: torch.Generator) -> list[Data]:
    """Paths of one to three nodes whose features are their class's mean plus Gaussian noise."""
    paths = [torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])[:, : 2 * links] for links in range(3)]
    links, labels = (torch.randint(high, (count,), generator=generator) for high in (3, 2))
    x = torch.eye(2)[labels, None] + 0.5 * torch.randn(count, 3, 2, generator=generator)
    return [Data(x=x[i, : links[i] + 1], edge_index=paths[links[i]], y=labels[i, None]) for i in range(count)]


def one_round(seed: int, population: Batch) -> dict[str, tuple[float, float]]:
    """Each bound, and the true error that it is held against."""
    generator = torch.Generator().manual_seed(seed + 1)
    training, test = draw(TRAINING, generator), Batch.from_data_list(draw(TEST, generator))
    model = defend(RECIPE, training, THREAT, Tiny, seed=seed)
    hook = BoundHook(model, THREAT, delta=DELTA, attacks=["fgsm"], effort="fast")
    truth = hook(population)
    at_least, at_most = margin_error(truth.attacked_margin), margin_error(truth.certified_margin)
    hook.update(Batch.from_data_list(training))
    bounds = hook.compute().bounds
    held_out = BoundHook(model, THREAT, held_out=True, delta=DELTA, attacks=[Jitter()], effort="fast")
    held_out.update(test)
    report = held_out.compute()
    return {
        "holdout": (report.bound, at_most),
        "spectral": (bounds["spectral"].value, at_most),
        "self-certified": (bounds["self-certified"].value, at_most),
        "control: a weak attack's error": (holdout_bound(report.attacked_margin, DELTA).value, at_least),
    }


def study(rounds: int, population_size: int) -> list[dict[str, Any]]:
    population = Batch.from_data_list(draw(population_size, torch.Generator().manual_seed(0)))
    results = [one_round(seed, population) for seed in trange(rounds)]
    rows = []
    for name in results[0]:
        bound, truth = torch.tensor([result[name] for result in results]).T
        failures = int((bound < truth).sum())
        chance = float(binom.sf(failures - 1, rounds, DELTA))
        means = {"mean bound": float(bound.mean()), "mean true error": float(truth.mean())}
        rows.append({"bound": name, **means, "failures": failures, "rounds": rounds, "p if valid": chance})
    return rows


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=200)
    arguments.add_argument("--population", type=int, default=100_000)
    chosen = arguments.parse_args()
    print_table(study(chosen.rounds, chosen.population))


if __name__ == "__main__":
    main()
