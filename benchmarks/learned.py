"""The learned attack on Mutagenicity: planted experts, held-out likelihood, replay, and adversarial training.

Times are CPU seconds on one thread. An attack's is that of finding the graphs, in one batch of those that the model
gets right, without lowering or rescoring. Every attack spends its whole budget, broken graph or not.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch_geometric.data import Batch, Data

from benchmarks.common import parser, print_table, trained
from benchmarks.learned_baselines import Stored, feature_matching
from pyg_bound import Threat
from pyg_bound.attacks import ATTACKS, Attack, Greedy, Task, attack
from pyg_bound.attacks.ensemble import Ensemble
from pyg_bound.attacks.learned import Expert, Learned, Policy, Recording, fit_policy, record, record_observed
from pyg_bound.attacks.seeding import content_seeds
from pyg_bound.defenses import Defense, defend
from pyg_bound.defenses.robust import Adversarial
from pyg_bound.intake import read_graphs
from pyg_bound.lowering import Replica, Subject
from pyg_bound.program.program import margins

T = TypeVar("T")
THREAT = Threat(flips=2)
FGA, PRBCD, DICE = "deeprobust.fga", "deeprobust.prbcd", "deeprobust.dice"
#: DeepRobust's dense attacks take seconds on a larger graph.
MAX_NODES = 64
PLANTED = (
    Expert(weights={"removal": 1.5, "degree_sum": 1.0}, gate={"log_size": 1.0}),
    Expert(weights={"common": 1.0, "similarity": -1.5}),
    Expert(weights={"gradient": 2.0, "degree_gap": -1.0}, gate={"log_size": -1.0}),
)


def timed(job: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return job(), time.process_time() - start


def planted(model: nn.Module, graphs: list[Data]) -> None:
    """Three known experts each draw one flip in unlabelled graphs, which all count as classified correctly."""
    graphs, threat = [Data(x=graph.x, edge_index=graph.edge_index) for graph in graphs], Threat(flips=1)
    units = fit_policy(record(model, graphs[:200], threat, Learned(Policy(), samples=1)), 1)
    truth = Policy(experts=PLANTED, centre=units.centre, scale=units.scale)
    recording = record(model, graphs, threat, Learned(truth, samples=1))
    found, seconds = timed(lambda: fit_policy(recording))
    true, fitted = (policy.mixture(torch.device("cpu")) for policy in (truth, found))
    rescaled = fitted.theta * (true.scale / fitted.scale)[: true.theta.size(1)]
    cosines = nn.functional.cosine_similarity(true.theta[:, None], rescaled, dim=2)
    matched = cosines[linear_sum_assignment(cosines, maximize=True)]
    row = {"flips": len(recording), "experts planted": len(PLANTED), "found": len(found.experts)}
    print_table([{**row, "cosines": ", ".join(f"{value:.3f}" for value in matched), "fitting s": seconds}])


@torch.no_grad()
def run(attacker: Attack, model: nn.Module, batch: Batch) -> tuple[Tensor, float]:
    """Which graphs are wrong after the attack, and its milliseconds for each graph that it was given."""
    replica = Replica(model)
    graphs = read_graphs(batch, THREAT, replica.device)
    whole = Task(Subject.of(replica, graphs, THREAT), graphs, graphs, 0.0, THREAT.flips, content_seeds(graphs, 0))
    ensemble = Ensemble(whole, margins(replica.logits(graphs), graphs.y), torch.float32)
    index = (ensemble.margin > 0).nonzero()[:, 0]
    attacker.perturb(whole.select(index[:1]))
    task = whole.select(index)
    found, seconds = timed(lambda: attacker.perturb(task))
    ensemble.offer(attacker.name, index, found, task.clean)
    assert not task.failures and not ensemble.failures
    return ensemble.margin <= 0, 1e3 * seconds / len(index)


def wrong(model: nn.Module, batch: Batch, attacks: list[Any]) -> Tensor:
    return attack(model, batch, THREAT, attacks).attacked_margin <= 0


def likelihoods(model: nn.Module, mixed: Recording, unseen: Recording, batch: Batch) -> None:
    fits = {"mixture": fit_policy, "one expert": partial(fit_policy, experts=1), "feature matching": feature_matching}
    fitted = {name: timed(partial(fit, mixed)) for name, fit in {**fits, "uniform": lambda _: Policy()}.items()}
    mixture = fitted["mixture"][0]
    print(f"Fitted on {mixed}, scored on {unseen}\n\n{mixture}\n\n{mixture.responsibilities(unseen).round(2)}\n")
    scores = {name: policy.log_likelihood(unseen) for name, (policy, _) in fitted.items()}
    rows = []
    for name, (policy, seconds) in fitted.items():
        gap = scores["mixture"] - scores[name]
        behind = f"{gap.mean():.2f} ± {gap.std() / len(gap) ** 0.5:.2f}"
        error = float(wrong(model, batch, [Learned(policy, samples=int(name == "uniform"))]).double().mean())
        row = {"policy": name, "experts": len(policy.experts), "log-likelihood": float(scores[name].mean())}
        rows.append({**row, "behind the mixture": behind, "error": error, "fitting s": seconds})
    print_table(rows)


def replay(model: nn.Module, teacher: str, recording: Recording, seconds: float, batch: Batch) -> Policy:
    policy, fitting = timed(lambda: fit_policy(recording))
    attackers = {
        teacher: ATTACKS[teacher](),
        "learned": Learned(policy, stop_early=False),
        "learned, gradient=False": Learned(fit_policy(recording, gradient=False), stop_early=False),
        "deeprobust.random": ATTACKS["deeprobust.random"](),
        "greedy": Greedy(stop_early=False),
    }
    clean = wrong(model, batch, []).double()
    results = {name: run(attacker, model, batch) for name, attacker in attackers.items()}
    print(f"{teacher}: {len(recording)} flips recorded in {seconds:.1f} s, and fitted in {fitting:.1f} s\n\n{policy}\n")
    print(f"On {len(clean)} unseen graphs, with a clean error of {clean.mean():.3f}:\n")
    resamples = torch.randint(len(clean), (2000, len(clean)), generator=torch.Generator().manual_seed(0))
    rows, (reference, pace) = [], results[teacher]
    for name, (broken, milliseconds) in results.items():
        gain, theirs = broken.double() - clean, reference.double() - clean
        low, high = (gain[resamples].sum(1) / theirs[resamples].sum(1)).nanquantile(gain.new_tensor([0.025, 0.975]))
        share = f"{gain.sum() / theirs.sum():.0%} ({low:.0%} to {high:.0%})"
        row = {"attack": name, "error": float(broken.double().mean()), "share of its gain": share}
        rows.append({**row, "ms a graph": milliseconds, "times as fast": round(pace / milliseconds)})
    print_table(rows)
    return policy


def defended(
    model: nn.Module, policy: Policy, stored: Stored, graphs: list[Data], more: list[Data], batch: Batch
) -> None:
    """Trains the recorded model further, under three seeds, then attacks it with `beam`, which it has never met."""

    def against(rival: Attack, epochs: int = 30) -> Defense:
        return Adversarial(epochs=epochs, learning_rate=0.003, batch_size=64, attacks=(rival,))

    learned, seeds, rows = Learned(policy, stop_early=False), 3, []
    trainings = {
        "nothing": (Defense(epochs=0), graphs),
        "random flips": (against(Learned(Policy(), samples=1, stop_early=False)), graphs),
        "the recordings alone": (against(stored), graphs),
        "learned": (against(learned), graphs),
        f"learned, {len(more)} graphs for as many steps": (against(learned, 30 * len(graphs) // len(more)), more),
    }
    for name, (defense, training) in trainings.items():
        runs = [timed(partial(defend, defense, training, THREAT, model, seed=seed)) for seed in range(seeds)]
        row: dict[str, Any] = {"trained against": name}
        for column, attacks in (("clean accuracy", []), ("under beam", ["beam"])):
            accuracy = torch.stack([1 - wrong(each, batch, attacks).double().mean() for each, _ in runs])
            row[column] = f"{accuracy.mean():.3f} ± {accuracy.std(correction=0):.3f}"
        rows.append({**row, "training s": sum(seconds for _, seconds in runs) / seeds})
    print(f"{len(graphs)} training graphs. The majority class has {batch.y.bincount().max() / len(batch.y):.3f}.\n")
    print_table(rows)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--validation", action="store_true", help="score on a fifth of the training graphs")
    arguments.add_argument("--scale", type=float, default=1.0, help="multiplies every number of graphs")
    options = arguments.parse_args()
    torch.set_num_threads(1)
    model, *sides = trained("Mutagenicity", options.data_root)
    train, test = sides[0].split() if options.validation else sides

    def first(graphs: list[Data], count: int) -> Batch:
        small = [graph for graph in graphs if graph.num_nodes <= MAX_NODES]
        return Batch.from_data_list(small[: round(count * options.scale)])

    planted(model, train.graphs[: round(1500 * options.scale)])
    # The attacked graphs themselves are kept, to train on.
    seen, few, unseen = first(train.graphs, 400), first(train.graphs, 120), first(test.graphs, 500)
    attacked, seconds = timed(lambda: attack(model, seen, THREAT, FGA))
    by_fga, ordering = timed(lambda: record_observed(model, seen, attacked, THREAT, FGA))
    policy = replay(model, FGA, by_fga, seconds + ordering, unseen)
    by_prbcd, seconds = timed(lambda: record(model, few, THREAT, PRBCD))
    replay(model, PRBCD, by_prbcd, seconds, first(test.graphs, 160))
    alike = record_observed(model, few, attacked[: few.num_graphs], THREAT, FGA)
    mixed = alike + by_prbcd + record(model, few, THREAT, DICE)
    likelihoods(model, mixed, record(model, first(test.graphs, 80), THREAT, [FGA, PRBCD, DICE]), unseen)
    more = first(train.graphs, 2400).to_data_list()
    defended(model, policy, Stored(seen, attacked), seen.to_data_list(), more, first(test.graphs, 300))


if __name__ == "__main__":
    main()
