"""Precision@4 of the saliency under attack, for r2et and its baselines. Times are CPU seconds on one thread.

With --validation NAME it compares each method's candidate settings on three folds of that set's training graphs.
"""

import statistics
import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Batch

from benchmarks.common import parser, print_table, split
from pyg_bound import Threat
from pyg_bound.datasets import Dataset
from pyg_bound.defenses import DEFENSES, Defense, Loss, R2ETLoss, defend
from pyg_bound.explain import ranking_thickness, saliency
from pyg_bound.models import GraphClassifier
from pyg_bound.program import Graphs

K, EPS, SEEDS = 4, 0.3, range(3)
SCHEDULES = {"MUTAG": {"epochs": 100, "batch_size": 256}, "Mutagenicity": {"epochs": 16, "batch_size": 64}}
#: Accuracy is measured on all held-out graphs, and the ranking on at most this many.
ATTACKED = 64
LONG_ATTACK = {"attacks": "swap", "steps": 100, "restarts": 3, "points": 1, "seed": 1}
QUICK_ATTACK = {"attacks": ["erattack", "swap"], "steps": 10, "restarts": 0, "points": 1}


class WeightAttackLoss(R2ETLoss):
    """Adversarial training of two classes in the very ball in which the ranking is attacked."""

    def on(self, graphs: Graphs, strength: float) -> Tensor:
        loss, items = self.forward(graphs, strength)
        point = items.clean
        for _ in range(2):
            point = items.within(point - EPS * items.unit(items.gradient(point)[1]), strength * EPS)
        return torch.lerp(loss, F.softplus(-items.margin(point)).mean(), 0.8 * strength)


@dataclass
class WeightAttack(Defense):
    def loss(self, model: nn.Module, threat: Threat, num_graphs: int) -> Loss:
        return WeightAttackLoss(model)


@dataclass(frozen=True)
class Recipe:
    """A defense of a two-layer GIN, with ReLU or with a softplus of sharpness ``beta``."""

    defense: str = "none"
    beta: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        words = [f"{name} {value}" for name, value in self.settings.items()]
        return ", ".join([self.defense, f"β {self.beta}" if self.beta else "ReLU", *words])

    def train(self, train: Dataset, seed: int) -> nn.Module:
        kind = {**DEFENSES, "weight attack": WeightAttack}[self.defense]
        defense = kind(learning_rate=0.02, anneal=True, **SCHEDULES[train.name], **self.settings)
        activation = nn.Softplus(self.beta) if self.beta else None
        build = partial(GraphClassifier, train.num_features, 2, "gin", pool="sum", activation=activation)
        return defend(defense, train.graphs, Threat(flips=1), build, seed=seed)


def r2et(gap: float, hessian: float, **settings: Any) -> Recipe:
    return Recipe("r2et", 5, {"gap": gap, "hessian": hessian, **settings})


#: The first of each was chosen by --validation: the most precise within 2 points of plain accuracy, or else of all.
CANDIDATES = {
    "plain": [Recipe()],
    "weight decay": [Recipe(settings={"weight_decay": decay}) for decay in (0.3, 1.0, 3.0)],
    "softplus": [Recipe(beta=beta) for beta in (1, 2)],
    "softplus, as in r2et": [Recipe(beta=5)],
    "adversarial, one flip": [Recipe("adversarial", beta) for beta in (5, None)],
    "adversarial, edge weights": [Recipe("weight attack", beta) for beta in (5, None)],
    "Hessian only": [r2et(0, weight) for weight in (0.1, 0.03)],
    "gap only": [r2et(weight, 0) for weight in (0.03, 0.1)],
    "r2et, mm": [r2et(weight, weight, pairs=2) for weight in (0.1, 0.03)],
    "r2et": [r2et(weight, weight) for weight in (0.1, 0.03)],
}
#: Here accuracy was held against that of the better model without the regulariser.
LARGER_SET = {
    "plain": [Recipe()],
    "softplus, as in r2et": [Recipe(beta=5)],
    "r2et, MUTAG's weights": [r2et(0.1, 0.1)],
    "r2et": [r2et(weight, weight) for weight in (0.03, 0.01)],
}
METHODS = {"MUTAG": CANDIDATES, "Mutagenicity": LARGER_SET}


def trial(recipe: Recipe, train: Dataset, held_out: Dataset, seed: int, long: bool, **attack: Any) -> dict[str, float]:
    start = time.process_time()
    model = recipe.train(train, seed)
    trained = time.process_time()
    batch = Batch.from_data_list(held_out.graphs[:ATTACKED])
    result = ranking_thickness(model, batch, K, EPS, **attack)
    attacked = time.process_time()
    explained = saliency(model, Batch.from_data_list(held_out.graphs))
    shares = {"accuracy": (explained.target == explained.y).double(), "no attack": result.clean.precision}
    shares |= {name: found.precision for name, found in result.by_attack.items()}
    shares |= {"worst": result.precision, "order": result.order}
    if long:
        further = ranking_thickness(model, batch, K, EPS, **{**attack, **LONG_ATTACK})
        shares["long attack"] = result.precision.minimum(further.precision)
    figures = {name: 100 * float(values.nanmean()) for name, values in shares.items()}
    times = {"training s": trained - start, "attack s": attacked - trained}
    return {**figures, "Θ": float(result.thickness.nanmean()), **times}


def row(method: str, recipe: Recipe, trials: list[dict[str, float]]) -> dict[str, str]:
    cells = {"method": method, "settings": str(recipe)}
    for name in trials[0]:
        values = [each[name] for each in trials]
        spread = f" ± {statistics.stdev(values):.1f}" if name in ("accuracy", "worst") else ""
        cells[name] = f"{statistics.mean(values):.{3 if name == 'Θ' else 1}f}{spread}"
    return cells


def validate(train: Dataset) -> None:
    folds = [
        (replace(train, graphs=[g for i, g in enumerate(train.graphs) if i % 3 != s]), train.graphs[s::3])
        for s in SEEDS
    ]
    rows = []
    for method, recipes in METHODS[train.name].items():
        for recipe in recipes:
            found = [
                trial(recipe, rest, replace(train, graphs=fold), seed, False, **QUICK_ATTACK)
                for seed, (rest, fold) in enumerate(folds)
            ]
            rows.append(row(method, recipe, found))
    print_table(rows)


def compare(train: Dataset, test: Dataset, over: str, methods: list[str]) -> None:
    labels = torch.cat([graph.y for graph in test.graphs])
    print(f"{train.name}, {over}: {len(test)} test graphs, {labels.bincount().max() / len(test):.1%} in one class\n")
    rows = []
    for method in methods:
        recipe = METHODS[train.name][method][0]
        if recipe.defense == "r2et":
            recipe = replace(recipe, settings={**recipe.settings, "over": over})
        long = (method, train.name, over) == ("r2et", "MUTAG", "edges")
        rows.append(row(method, recipe, [trial(recipe, train, test, seed, long, over=over) for seed in SEEDS]))
    print_table(rows)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--validation", choices=METHODS)
    options = arguments.parse_args()
    torch.set_num_threads(1)
    train, test = split("MUTAG", options.data_root)
    if options.validation:
        validate(split(options.validation, options.data_root)[0])
        return
    compare(train, test, "edges", list(CANDIDATES))
    compare(train, test, "nodes", ["plain", "softplus, as in r2et", "r2et"])
    compare(*split("Mutagenicity", options.data_root), "edges", list(LARGER_SET))


if __name__ == "__main__":
    main()
