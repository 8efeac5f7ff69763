"""Holds certified margins against brute force and strong attacks on random models, graphs and threats.

A case is one graph under one round's architecture, weights, threat and effort. The reference uses the model alone: it
tries every flip set, and then runs PGD with restarts on the clean edges and the worst sets. A violation exits with 1.
"""

import argparse
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

import torch
from joblib import Parallel, delayed
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import subgraph
from tqdm import tqdm

from benchmarks.common import print_table
from pyg_bound import BoundHook, Effort, Threat
from tests.support.graphs import build, labelled_by, logits, margin, pgd, random_graph, rewirings
from tests.support.random_models import RandomNet
from tests.support.zoo import ZOO

GRAPHS = 40
#: Whether features move, the flips, and the most nodes at which brute force is quick.
KINDS = [(True, 0, 16)] * 4 + [(False, 1, 11), (False, 1, 7), (False, 2, 7), (False, 3, 5), (False, "any", 5)]
KINDS += [(False, "25%", 5), (True, 1, 6), (True, 2, 4), (True, "any", 4)]
EFFORTS = ["default"] * 4 + ["fast", Effort(50, 3, 30)]
#: Flip sets of each graph whose features are attacked, the clean edges aside.
_ATTACKED_SETS = 3


def reference(model: nn.Module, graph: Data, threat: Threat) -> tuple[Tensor, list[Data]]:
    """The least margin over all flip sets with the features as they are, and the sets worth attacking further."""
    if not threat.flips:
        return torch.tensor(torch.inf).double(), [graph]
    size, links = graph.num_nodes, int((graph.edge_index[0] < graph.edge_index[1]).sum())
    versions = rewirings(graph, threat.budget(size, links))
    with torch.no_grad():
        found = margin(model, versions)
    worst = found.argsort()[:_ATTACKED_SETS].tolist() if threat.eps else []
    edges = (subgraph(versions.batch == at, versions.edge_index, relabel_nodes=True)[0] for at in worst)
    return found.min(), [graph, *(Data(x=graph.x, edge_index=each, y=graph.y) for each in edges)]


def least_margins(model: nn.Module, graphs: list[Data], threat: Threat) -> Tensor:
    least, suspects = zip(*(reference(model, graph, threat) for graph in graphs), strict=True)
    attacked = pgd(model, Batch.from_data_list([each for some in suspects for each in some]), threat.eps, 15, 3)
    return torch.stack(least).minimum(torch.stack([part.min() for part in attacked.split(list(map(len, suspects)))]))


def draw_round(seed: int) -> tuple[nn.Module, list[Data], Threat, dict]:
    draw = random.Random(seed)
    moves, flips, most = draw.choice(KINDS)
    features, classes = draw.choice([2, 3, 7]), draw.choice([2, 2, 3, 6])
    builder = draw.choice(list(ZOO)) if draw.random() < 0.3 else partial(RandomNet, draw)
    model = build(builder, features, classes, seed, draw.choice([0.3, 1, 1, 1.5]))
    options = {"features": features, "simple": bool(flips) or draw.random() < 0.5, "discrete": draw.random() < 0.4}
    graphs = [random_graph(draw.randint(1, most), seed * GRAPHS + at, **options) for at in range(GRAPHS)]
    if isinstance(model, RandomNet):
        # Centred logits put many graphs near a boundary.
        model.head.bias.data -= 0.9 * logits(model, Batch.from_data_list(graphs)).detach().median(0).values
    threat = Threat(10 ** draw.uniform(-3, 0) * moves, flips)
    settings = {"effort": draw.choice(EFFORTS), "blackbox": not moves and draw.random() < 0.1}
    return model, labelled_by(model, graphs).to_data_list(), threat, settings


def run_round(seed: int, device: str = "cpu", claimed: Callable[[Threat], Threat] = lambda threat: threat) -> Counter:
    """``claimed`` is the threat that the verifier is told of. A weaker one must give violations."""
    model, graphs, threat, settings = draw_round(seed)
    least = least_margins(model, graphs, threat)
    # The verifier stops once it passes γ, so a γ among the true margins makes it work for tight bounds.
    gamma = float(least[least > 0].median()) if seed % 2 and bool((least > 0).any()) else None
    hook = BoundHook(model.to(device), claimed(threat), attacks=[], gamma=gamma, **settings)
    certified = hook(Batch.from_data_list(graphs)).certified_margin
    violated = ~(certified <= least + 1e-9 * (1 + least.abs()))
    if bool(violated.any()):
        print(f"round {seed}, {threat}: violated on graphs {violated.nonzero()[:, 0].tolist()}", file=sys.stderr)
    found = {
        "cases": least == least,
        "unbroken": least > 0,
        "certified": certified > 0,
        "within 1%": (certified - least).abs() <= 0.01 * least.abs(),
        "violations": violated,
    }
    kind = str(Threat(flips=threat.flips)) if threat.flips else ""
    kind = " and ".join(filter(None, ["eps" * bool(threat.eps), kind]))
    return Counter({(kind, name): int(mask.sum()) for name, mask in found.items()})


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rounds", type=int, default=2500, help=f"of {GRAPHS} cases each")
    options.add_argument("--first", type=int, default=0, help="the first round's seed")
    options.add_argument("--workers", type=int, default=-1)
    options.add_argument("--device", default="cpu", help="of the verifier; the reference runs on the CPU")
    given = options.parse_args()
    seeds = range(given.first, given.first + given.rounds)
    table: dict[str, Counter] = defaultdict(Counter)
    rounds = Parallel(given.workers, return_as="generator")(delayed(run_round)(seed, given.device) for seed in seeds)
    for counts in tqdm(rounds, total=len(seeds), unit="round", mininterval=10):
        for (kind, name), count in counts.items():
            table[kind][name] += count
            table["total"][name] += count
    print_table([{"threat": kind, **table[kind]} for kind in sorted(table)])
    sys.exit(int(table["total"]["violations"] > 0))


if __name__ == "__main__":
    main()
