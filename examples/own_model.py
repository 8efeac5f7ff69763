"""Trains an ordinary PyG model in an ordinary loop, and certifies it."""

import torch
import torch.nn.functional as F
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

from pyg_bound import BoundHook, Threat
from pyg_bound.datasets import load_dataset


class Net(torch.nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first, self.second, self.head = GCNConv(features, 32), GCNConv(32, 32), torch.nn.Linear(32, classes)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
        x = self.second(self.first(x, edge_index).relu(), edge_index).relu()
        return self.head(global_mean_pool(x, batch))


torch.manual_seed(0)
train, test = load_dataset("digits").split()
model = Net(train.num_features, train.num_classes)
optimiser = torch.optim.Adam(model.parameters(), 0.02)
for _ in range(10):
    for batch in DataLoader(train.graphs, batch_size=64, shuffle=True):
        optimiser.zero_grad()
        F.cross_entropy(model(batch.x, batch.edge_index, batch.batch), batch.y).backward()
        optimiser.step()

hook = BoundHook(model, Threat(eps=0.02), held_out=True)
for batch in DataLoader(test.graphs, batch_size=128):
    hook.update(batch)
print(hook.compute())
