"""What the learned attack is compared with: feature matching, and training on the recordings alone."""

from dataclasses import replace

import torch
from scipy.optimize import minimize_scalar
from torch_geometric.data import Batch

from pyg_bound import Threat
from pyg_bound.attacks import Attack, Task
from pyg_bound.attacks.learned import Policy, Recording
from pyg_bound.attacks.learned.choices import Choices
from pyg_bound.attacks.learned.mixture import Mixture
from pyg_bound.digests import graph_digests
from pyg_bound.intake import read_graphs
from pyg_bound.program.graphs import Graphs


def feature_matching(recording: Recording, rounds: int = 8) -> Policy:
    """Apprenticeship learning by projection (Abbeel and Ng, ICML 2004), on the same standardised features.

    Its policies are deterministic and so have no likelihood. Each round's reward is therefore given the softmax
    temperature that suits the recording best, and the likeliest of them is returned.
    """
    tables = [table for _, table in recording.tables()]
    generator = torch.Generator().manual_seed(0)
    base = Mixture.uniform(Choices.joined([table.sampled(128, table.features[:, -1], generator) for table in tables]))
    centre, scale = (values[: base.theta.size(1)] for values in (base.centre, base.scale))

    def mean_features(reward: torch.Tensor | None) -> torch.Tensor:
        rows = []
        for table in tables:
            if reward is not None:
                table = replace(table, chosen=((reward / scale) @ table.features + table.log_weight).argmax(1))
            rows.append(table.at_chosen(table.features))
        return (torch.cat(rows).mean(0) - centre) / scale

    def tempered(reward: torch.Tensor) -> tuple[float, Mixture]:
        def at(sharpness: float) -> Mixture:
            return replace(base, theta=(sharpness * reward / reward.norm())[None])

        def cost(sharpness: float) -> float:
            return -sum(float(at(sharpness).log_joint(table).sum()) for table in tables)

        best = minimize_scalar(cost, bounds=(0, 10), method="bounded", options={"xatol": 0.02})
        return best.fun, at(best.x)

    # The uniform policy's standardised features average 0.
    expert, reached, found = mean_features(None), torch.zeros_like(centre), []
    for _ in range(rounds):
        reward = expert - reached
        found.append(tempered(reward))
        step = mean_features(reward) - reached
        reached = reached + step * (step @ reward / (step @ step)).clamp(0, 1)
    return Policy.of(min(found, key=lambda each: each[0])[1], torch.ones(1), {})


class Stored(Attack):
    """Hands back the attacked version that was recorded of each graph, whatever the model has become."""

    name = "recordings"
    flips_edges = True

    def __init__(self, clean: Batch, attacked: Batch) -> None:
        self.place = {digest: at for at, digest in enumerate(graph_digests(read_graphs(clean, Threat())))}
        self.attacked = read_graphs(attacked, Threat())

    def perturb(self, task: Task) -> Graphs:
        index = torch.tensor([self.place[digest] for digest in graph_digests(task.clean)])
        return task.clean.with_edges(self.attacked.select(index).edge_index)
