"""How well a few selected flips reproduce a change in prediction, against other ways to rank them.

Each pair is a graph and that graph with five edges added and five removed at random, kept if the KL between the two
predictions is above 0.01. Every method selects three flips. Times are CPU times on one thread.
"""

import copy
import time
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data

from benchmarks.common import parser, print_table, trained
from benchmarks.explain_change_baselines import rankings
from pyg_bound import Threat
from pyg_bound.explain import ChangeExplanation, explain_change
from pyg_bound.explain.change.convex import divergence
from pyg_bound.explain.change.selection import GOALS, SWAPS, Selector
from pyg_bound.export import to_batch
from pyg_bound.intake import read_graphs
from pyg_bound.lowering.calling import call
from pyg_bound.program.graphs import Graphs

EACH, SIZE = 5, 3
MODELS = [("gcn", 2, "mean"), ("gin", 3, "sum")]
SUBSETS = torch.tensor(list(combinations(range(2 * EACH), SIZE)))
OURS, MATCHED = "convex", "convex, a goal for each metric"
COMPARISONS = [(OURS, "model", "none"), (MATCHED, "model", "none"), (OURS, "contributions", "none")]
COMPARISONS += [*((OURS, swaps, swaps) for swaps in SWAPS), ("exhaustive", "model", "model")]


def draw_pairs(model: nn.Module, listed: list[Data], count: int) -> tuple[Graphs, Graphs]:
    """Goes round the graphs, with new flips each time, until ``count`` pairs differ enough."""
    generator, flips = torch.Generator().manual_seed(0), torch.zeros(0, 2 * EACH, 2).long()
    graphs = read_graphs(Batch.from_data_list(listed), Threat(flips=1)).without_attributes()
    choices, owners = {}, torch.zeros(0).long()
    for index, graph in enumerate(listed):
        pairs = torch.combinations(torch.arange(graph.num_nodes))
        linked = graphs.has_edge(*(pairs + graphs.ptr[index]).T)
        if min(linked.sum(), (~linked).sum()) >= EACH:
            choices[index] = pairs[linked], pairs[~linked]
    owner, clean = torch.tensor(list(choices)), call(model, graphs)
    while len(owners) < count:
        picks = [[p[torch.randperm(len(p), generator=generator)[:EACH]] for p in both] for both in choices.values()]
        drawn = torch.stack([torch.cat(pick) for pick in picks])
        kept = divergence(call(model, graphs.flipped(owner, drawn)), clean[owner]) > 0.01
        owners, flips = torch.cat([owners, owner[kept]]), torch.cat([flips, drawn[kept]])
    return graphs.select(owners[:count]), graphs.flipped(owners[:count], flips[:count])


def top(scores: Tensor) -> Tensor:
    return scores.argsort(descending=True, stable=True)[..., :SIZE]


def position(subsets: Tensor) -> Tensor:
    return (2**subsets).sum(-1)


@dataclass(frozen=True, eq=False)
class Scored(Selector):
    """Both KLs of every selection, from the model itself. The baselines' swaps look their reruns up here."""

    table: Tensor

    @staticmethod
    def of(model: nn.Module, result: ChangeExplanation, before: Graphs, after: Graphs) -> "Scored":
        owner, flips = torch.zeros(len(SUBSETS)).long(), result.edges.T[SUBSETS]
        sides = ((before, after), (after, before))
        found = [divergence(call(model, end), call(model, start.flipped(owner, flips))) for start, end in sides]
        table = torch.full((2 ** (2 * EACH), 2), torch.nan).double()
        return Scored(**vars(result.selector), table=table.index_copy(0, position(SUBSETS), torch.stack(found, 1)))

    def measure(self, subsets: Tensor, goal: str = "both", fast: bool = False) -> Tensor:
        return self.table[position(subsets)][..., GOALS[goal]]


def compare(results: list[ChangeExplanation], scorers: list[Scored]) -> dict[str, Tensor]:
    """``[pairs, kinds of swaps, metrics]`` by the name of each method, the baselines first."""
    found = {}
    for name, scores in rankings(results, SIZE).items():
        found[name] = [
            scorer.measure(torch.stack([scorer.improved(start, "both", swaps) for swaps in SWAPS]))
            for scorer, start in zip(scorers, top(scores), strict=True)
        ]

    def own(scorer: Scored, goal: str) -> Tensor:
        start = top(scorer.objective(goal).minimise(SIZE))
        return scorer.measure(torch.stack([scorer.improved(start, goal, swaps) for swaps in SWAPS]), goal)

    found[OURS] = [own(scorer, "both") for scorer in scorers]
    for kls, result in zip(found[OURS], results, strict=True):
        # What explain_change itself returned.
        kls[-1] = kls.new_tensor([result.selection.kl_applied, result.selection.kl_undone])
    found[MATCHED] = [torch.cat([own(s, "applied"), own(s, "undone")], 1) for s in scorers]
    every = [scorer.measure(SUBSETS) for scorer in scorers]
    found["exhaustive"] = [kls[kls.sum(1).argmin()].expand(len(SWAPS), 2) for kls in every]
    return {name: torch.stack(kls) for name, kls in found.items()}


def cell(values: Tensor, form: str) -> str:
    return " / ".join(format(value, form) for value in values.tolist())


def ratios(found: dict[str, Tensor], method: str, own_swaps: str, their_swaps: str) -> str:
    """A method's mean KL over the best baseline's, for each metric, with the 95% interval of a bootstrap over pairs."""
    names = list(found)[: list(found).index(OURS)]
    own = found[method][:, SWAPS.index(own_swaps)]
    theirs = torch.stack([found[name][:, SWAPS.index(their_swaps)] for name in names])
    draws = torch.randint(len(own), (1000, len(own)), generator=torch.Generator().manual_seed(0))
    resampled = own[draws].mean(1) / theirs[:, draws].mean(2).amin(0)
    low, high = resampled.quantile(own.new_tensor([0.025, 0.975]), dim=0)
    ratio = own.mean(0) / theirs.mean(1).amin(0)
    return " / ".join(f"{ratio[metric]:.2f} ({low[metric]:.2f}–{high[metric]:.2f})" for metric in range(2))


@torch.no_grad()
def study(model: nn.Module, listed: list[Data], count: int) -> tuple[dict[str, Tensor], dict[str, str]]:
    exact = copy.deepcopy(model).double()
    before, after = draw_pairs(exact, listed, count)
    start = time.process_time()
    results = explain_change(model, to_batch(before), to_batch(after), size=SIZE)
    elapsed = time.process_time() - start
    sums = torch.stack([result.contributions.sum(0) for result in results])
    error = (sums - (call(exact, after) - call(exact, before))).abs().max()
    pairs = zip(results, before.indices[:, None], strict=True)
    found = compare(results, [Scored.of(exact, result, before.select(at), after.select(at)) for result, at in pairs])
    methods = ", ".join(sorted({result.method for result in results}))
    return found, {"by": methods, "error of the sum": f"{error:.0e}", "ms a pair": f"{1e3 * elapsed / count:.0f}"}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--part", choices=["validation", "test"], default="test")
    arguments.add_argument("--pairs", type=int, default=200)
    options = arguments.parse_args()
    torch.set_num_threads(1)
    facts = []
    summary = [dict(zip(("method", "its swaps", "baselines' swaps"), row, strict=True)) for row in COMPARISONS]
    for name in ("MUTAG", "Mutagenicity"):
        for settings in MODELS:
            with torch.enable_grad():
                model, train, test = trained(name, options.data_root, *settings)
            part, title = test if options.part == "test" else train.split()[1], f"{name}, {settings[0].upper()}"
            found, fact = study(model, part.graphs, options.pairs)
            print(f"{title}: mean KL, applied / undone, by the kind of swaps\n")
            means = {method: zip(SWAPS, kls.mean(0), strict=True) for method, kls in found.items()}
            print_table([{"method": key, **{s: cell(kl, ".3g") for s, kl in row}} for key, row in means.items()])
            facts.append({"model": title, **fact})
            for row in summary:
                row[title] = ratios(found, row["method"], row["its swaps"], row["baselines' swaps"])
    print("Mean KL over that of the best baseline, applied / undone\n")
    print_table(summary)
    print_table(facts)


if __name__ == "__main__":
    main()
