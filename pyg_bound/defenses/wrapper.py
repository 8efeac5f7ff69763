"""A model around another, which brings its own proof."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_bound.intake import graphs_from_tensors
from pyg_bound.lowering.calling import call
from pyg_bound.program.graphs import Graphs
from pyg_bound.verification.own_proof import Verify


class Wrapper(nn.Module):
    """Takes a ``Data`` or ``(x, edge_index, batch)``, and calls ``base`` in whichever way that expects.

    The base sees the features and the edges, and no other attribute.
    """

    enumerable = True

    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        self.base = base

    def forward(self, x: Any, edge_index: Tensor | None = None, batch: Tensor | None = None) -> Tensor:
        if isinstance(x, Data):
            x, edge_index, batch = x.x, x.edge_index, x.batch
        return self.classify(graphs_from_tensors(x, edge_index, batch))

    def classify(self, graphs: Graphs) -> Tensor:
        return call(self.base, graphs)

    def prove_margins(self, graphs: Graphs, eps: float, budget: int, verify: Verify) -> Tensor:
        return graphs.y.double() - torch.inf
