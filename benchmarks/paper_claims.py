"""The paper's bound against `isotropic` and `spectral` as width, depth and ε grow, and as a ranking of models.

The models are trained on few graphs, so that they have generalization gaps to rank.
"""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from scipy.stats import spearmanr
from torch import nn

from benchmarks.common import batches, evaluate, options, print_table, split
from pyg_bound import BoundHook, Effort, Threat
from pyg_bound.attacks import PGD
from pyg_bound.datasets import Dataset
from pyg_bound.defenses import Defense, defend
from pyg_bound.models import GCN, MPGNN

GRAPHS, WIDTH, DEPTH, EPS = 300, 32, 3, 0.002
BOUNDS = ("spectral", "paper", "isotropic")
SHAPES = [*((width, DEPTH) for width in (8, 32, 128, 512)), *((WIDTH, depth) for depth in (2, 4, 6))]


@cache
def data(root: str | None) -> tuple[Dataset, Dataset]:
    train, test = split("Mutagenicity", root)
    return replace(train, graphs=train.graphs[:GRAPHS]), test


@cache
def model_of(kind: type[nn.Module], width: int, depth: int, root: str | None) -> nn.Module:
    train = data(root)[0]
    build = partial(kind, train.num_features, width, train.num_classes, depth)
    return defend(Defense(batch_size=32, anneal=True), train.graphs, Threat(), build)


def row(kind: type[nn.Module], width: int, depth: int, eps: float, root: str | None) -> dict[str, Any]:
    hook = BoundHook(model_of(kind, width, depth, root), Threat(eps), attacks=[PGD(3)], effort=Effort(0, 0, 0))
    train, test = (evaluate(hook, batches(part)) for part in data(root))
    shape = {"model": kind.__name__, "width": width, "depth": depth, "eps": f"{eps:g}"}
    raws = {name: float(f"{train.bounds[name].raw:.3g}") for name in BOUNDS}
    return {**shape, "verified": train.verified_error, "gap": test.attacked_error - train.attacked_error, **raws}


def main() -> None:
    root = options(__doc__).data_root
    models = [row(kind, width, depth, EPS, root) for kind in (GCN, MPGNN) for width, depth in SHAPES]
    threats = [row(kind, WIDTH, DEPTH, eps, root) for kind in (GCN, MPGNN) for eps in (0.01, 0.05)]
    print_table(
        [{key: f"{value:.3g}" if key in BOUNDS else value for key, value in each.items()} for each in models + threats]
    )
    ranks = {name: spearmanr([each[name] for each in models], [each["gap"] for each in models]) for name in BOUNDS}
    print_table(
        [{"bound": name, "rank correlation": float(r.statistic), "p": float(r.pvalue)} for name, r in ranks.items()]
    )


if __name__ == "__main__":
    main()
