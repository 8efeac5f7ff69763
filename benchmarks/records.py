"""The best certificate for each dataset and threat, as the mean of three training seeds.

The settings were chosen with ``--validation``, which scores on a fifth of the training graphs instead.
"""

import statistics
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.common import batches, evaluate, parser, print_table, split
from pyg_bound import BoundHook, Threat
from pyg_bound.datasets import Dataset
from pyg_bound.defenses import Defense, defend
from pyg_bound.defenses.robust import Certified
from pyg_bound.defenses.self_certified import SelfCertified
from pyg_bound.defenses.voting import Voting
from pyg_bound.models import MODELS

EPS = Threat(eps=0.02)
#: The self-certified bound uses the graphs that its settings were tried on, so these share its δ.
SELF_CERTIFIED_TRIALS = 16


@dataclass(frozen=True)
class Row:
    dataset: str
    threat: Threat
    label: str = "certified"
    defense: Defense | None = None
    model: str | None = None


RECORDS = [
    Row("digits", EPS),
    Row("Mutagenicity", EPS),
    Row("NCI1", EPS),
    Row("PROTEINS", EPS, "certified, depth 0", Certified(depth=0)),
    Row("AIDS", EPS),
    Row("Mutagenicity", Threat(flips=1)),
    Row("Mutagenicity", Threat(flips=3)),
    Row("Mutagenicity", Threat(0.02, 1)),
    Row("Mutagenicity", Threat(0.02, "any")),
    Row("Mutagenicity", EPS, "self-certified", SelfCertified()),
]
COMPARISONS = [
    Row("Mutagenicity", EPS, "self-certified, learned variances", SelfCertified(covariance="learned")),
    Row("Mutagenicity", EPS, "certified, GCN without squeezing", model="gcn"),
    Row(
        "Mutagenicity",
        Threat(flips=1),
        "certified, depth 1, worst flips",
        Certified(depth=1, flips="worst", bounded=True, sampled_flips=2, clean_share=0.2, weight_decay=0.1),
    ),
    Row("Mutagenicity", Threat(flips=3), "certified, smoothing 0.06", Certified(smoothing=0.06, warm_up=(0.85, 0.9))),
    Row("Mutagenicity", Threat(flips=3), "voting", Voting()),
]


def one_seed(row: Row, train: Dataset, test: Dataset, seed: int) -> dict[str, float]:
    build = None if row.model is None else partial(MODELS[row.model], train.num_features, train.num_classes)
    start = time.process_time()
    model = defend(row.defense or "certified", train.graphs, row.threat, build, seed=seed)
    seconds = time.process_time() - start
    attacks = ["greedy" if row.threat.flips else "pgd"]
    if isinstance(row.defense, SelfCertified):
        test, hook = train, BoundHook(model, row.threat, attacks=attacks, candidates=SELF_CERTIFIED_TRIALS)
    else:
        hook = BoundHook(model, row.threat, attacks=attacks, held_out=True)
    report = evaluate(hook, batches(test, 512))
    with torch.no_grad():
        whole = batches(test, len(test))[0]
        edgeless = (model(whole.x, whole.edge_index[:, :0], whole.batch).argmax(1) != whole.y).double().mean()
    errors = {name: getattr(report, f"{name}_error") for name in ("majority", "clean", "verified")}
    return {**errors, "bound": report.bound, "clean, no edges": float(edgeless), "training s": seconds}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--validation", action="store_true")
    arguments.add_argument("--comparisons", action="store_true", help="the runners-up in place of the records")
    chosen = arguments.parse_args()
    table: list[dict[str, Any]] = []
    for row in COMPARISONS if chosen.comparisons else RECORDS:
        train, test = split(row.dataset, chosen.data_root)
        train, test = train.split(seed=1) if chosen.validation else (train, test)
        seeds = [one_seed(row, train, test, seed) for seed in range(3)]
        means = {key: statistics.mean(result[key] for result in seeds) for key in seeds[0]}
        means["training s"] = round(means["training s"])
        table.append({"dataset": row.dataset, "threat": str(row.threat), "defense": row.label, **means})
    print_table(table)


if __name__ == "__main__":
    main()
