"""The constant classifier that every other must beat."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch_geometric.nn import global_mean_pool

from pyg_bound.defenses.base import Defense, register_defense
from pyg_bound.program.graphs import Graphs
from pyg_bound.threat import Threat


class Constant(nn.Module):
    """The same logits for every graph."""

    def __init__(self, out_channels: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: Tensor | None, edge_index: Tensor, batch: Tensor) -> Tensor:
        ones = torch.ones_like(batch, dtype=self.logits.dtype)[:, None]
        return global_mean_pool(ones, batch) @ self.logits[None]


@register_defense
@dataclass
class Majority(Defense):
    """Always answers the most common class of the training graphs."""

    name = "majority"
    ignores_threat = True

    def architecture(self, graphs: Graphs, classes: int, threat: Threat) -> nn.Module:
        return Constant(classes)

    def wrap(self, model: nn.Module, threat: Threat) -> nn.Module:
        if not isinstance(model, Constant):
            raise ValueError("the majority baseline takes no model")
        return model

    def fit(self, model: nn.Module, graphs: Graphs, threat: Threat, progress: bool) -> None:
        assert isinstance(model, Constant)
        with torch.no_grad():
            model.logits[graphs.y.bincount().argmax()] = 1
