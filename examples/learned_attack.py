"""Records two attacks, learns the strategies behind them, and replays those on unseen graphs."""

import torch
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_undirected

from pyg_bound import Threat
from pyg_bound.attacks import attack
from pyg_bound.attacks.learned import Learned, fit_policy, record
from pyg_bound.defenses import Defense, defend

generator = torch.Generator().manual_seed(0)


def community(label: int) -> Data:
    """Two kinds of node. In class 1 like nodes are linked more often than unlike ones, and in class 0 less."""
    kind = torch.arange(12) % 2
    chance = torch.where((kind[:, None] == kind) == bool(label), 0.35, 0.1)
    edges = (torch.rand(12, 12, generator=generator) < chance).triu(1).nonzero().T
    return Data(x=torch.eye(2)[kind], edge_index=to_undirected(edges), y=torch.tensor([label]))


graphs = [community(index % 2) for index in range(300)]
train, unseen, threat = graphs[:100], Batch.from_data_list(graphs[100:]), Threat(flips=2)
model = defend(Defense(epochs=60), train, Threat())

recording = record(model, train, threat, ["greedy", "deeprobust.dice"])
policy = fit_policy(recording)
print(recording, policy, policy.responsibilities(recording).round(2), sep="\n\n", end="\n\n")

for name, attacks in {
    "none": [],
    "dice": ["deeprobust.dice"],
    "greedy": ["greedy"],
    "learned": [Learned(policy)],
}.items():
    error = (attack(model, unseen, threat, attacks).attacked_margin <= 0).float().mean()
    print(f"{name:8} error {error:.2f}")
