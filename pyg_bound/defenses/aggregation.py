"""Defenses that change how each of a model's layers gathers its messages."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import Aggregation, MedianAggregation, MessagePassing
from torch_geometric.utils import scatter

from pyg_bound.defenses.base import Defense, register_defense
from pyg_bound.defenses.wrapper import Wrapper
from pyg_bound.lowering import register_rule
from pyg_bound.models import GraphClassifier
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.pattern import Pattern
from pyg_bound.program.segments import take
from pyg_bound.threat import Threat


def _layers(model: nn.Module) -> list[MessagePassing]:
    layers = [module for module in model.modules() if isinstance(module, MessagePassing)]
    if not layers:
        raise ValueError("this defense changes MessagePassing layers, and the model has none")
    return layers


class Median(Aggregation):
    """PyG's ``MedianAggregation``, which raises when the first node of a batch has no neighbour, without that fault."""

    def __init__(self) -> None:
        super().__init__()
        self.same = MedianAggregation()

    def forward(self, x: Tensor, index: Tensor, ptr: Any = None, dim_size: int = 0, dim: int = -2) -> Tensor:
        rows = torch.arange(len(x), device=x.device)
        pattern = Pattern.from_entries(index, rows, x.new_ones(len(x)), (dim_size, len(x)))
        return pattern.median(take(x.flatten(1), pattern.source)).view(dim_size, *x.shape[1:])


@register_rule(Median)
def _median(layer: Median, x: Tensor, index: Tensor, ptr: Any = None, dim_size: int = 0, dim: int = -2) -> Tensor:
    return layer.same.forward(x, index, ptr, dim_size, dim)


@register_defense
@dataclass
class MedianDefense(Defense):
    """Every layer takes the channelwise median of its messages (Chen et al. 2021)."""

    name = "median"
    ignores_threat = True

    def architecture(self, graphs: Graphs, classes: int, threat: Threat) -> nn.Module:
        return GraphClassifier(graphs.features.size(1), classes, layer="sage")

    def wrap(self, model: nn.Module, threat: Threat) -> nn.Module:
        for layer in _layers(model):
            layer.aggr, layer.aggr_module, layer.fuse = "median", Median(), False
        return model


class Guarded(Wrapper):
    """Weighs each message by the cosine similarity of its two ends in that layer, in the style of GNNGuard.

    Similarities below ``threshold`` are pruned, and the rest scaled to a mean of 1 over each node's edges.
    """

    def __init__(self, base: nn.Module, threshold: float = 0.1) -> None:
        super().__init__(base)
        self.threshold = threshold

    def classify(self, graphs: Graphs) -> Tensor:
        weights: list[Tensor] = []

        def weigh(layer: MessagePassing, inputs: tuple[Any, ...]) -> None:
            edge_index, _, values = inputs
            x = values["x"][0] if isinstance(values["x"], tuple) else values["x"]
            source, target = edge_index if layer.flow == "source_to_target" else edge_index.flip(0)
            similarity = F.cosine_similarity(take(x, source).flatten(1), take(x, target).flatten(1))
            similarity = similarity * (similarity >= self.threshold)
            weights.append(similarity / take(scatter(similarity, target, 0, len(x), "mean"), target).clamp(min=1e-12))

        def apply(layer: MessagePassing, inputs: Any, messages: Tensor) -> Tensor:
            return messages * weights.pop().view(-1, *[1] * (messages.dim() - 1))

        handles = [layer.register_propagate_forward_pre_hook(weigh) for layer in _layers(self.base)]
        handles += [layer.register_message_forward_hook(apply) for layer in _layers(self.base)]
        try:
            return super().classify(graphs)
        finally:
            for handle in handles:
                handle.remove()


@register_defense
@dataclass
class GNNGuard(Defense):
    """After Zhang and Zitnik 2020, without its learned pruning and its memory across layers."""

    name = "gnnguard"
    ignores_threat = True
    threshold: float = 0.1

    def wrap(self, model: nn.Module, threat: Threat) -> nn.Module:
        return Guarded(model, self.threshold)
