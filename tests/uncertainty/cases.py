"""Small random problems, with T written out in full."""

from dataclasses import dataclass

import pytest
import torch
from torch_geometric.utils import to_undirected

from pyg_bound.uncertainty import LinUProp

every_kind = pytest.mark.parametrize("kind", ["shared", "weighted", "per-edge", "weighted per-edge"])
NODES, CLASSES = 9, 3
PATH = to_undirected(torch.tensor([[0, 1, 2], [1, 2, 3]]))
LABELS = torch.tensor([0, 1, 2, 0])


@dataclass
class Case:
    table: torch.Tensor
    edge_index: torch.Tensor
    weight: torch.Tensor | None
    compatibility: torch.Tensor

    def analyse(self, table=None, prior="widths", tol=1e-13, **settings):
        table = self.table if table is None else table
        model = LinUProp(prior=prior, tol=tol, **settings)
        return model.analyse(table, self.edge_index, None, self.weight, self.compatibility)

    def couplings(self):
        centred = (self.compatibility - 1 / CLASSES).expand(self.edge_index.size(1), CLASSES, CLASSES)
        return centred if self.weight is None else centred * self.weight.view(-1, 1, 1)

    def matrix(self, signed=False):
        """T, or with ``signed`` the map of linearised belief propagation."""
        blocks = torch.zeros(NODES, CLASSES, NODES, CLASSES).double()
        for (u, v), centred in zip(self.edge_index.T, self.couplings(), strict=True):
            blocks[v, :, u] += centred if signed else centred.abs()
            blocks[v, :, v] += -centred @ centred if signed else centred.abs() @ centred.abs()
        return blocks.view(NODES * CLASSES, -1)

    def inverse(self, signed=False):
        return (torch.eye(NODES * CLASSES) - self.matrix(signed)).inverse()

    def radius(self):
        return float(torch.linalg.eigvals(self.matrix()).abs().max())


def case(kind, seed, strength=0.15, tree=False):
    """Shuffled edges, a repeated one unless it is a tree, and a last node without any."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape):
        return torch.rand(*shape, generator=generator, dtype=torch.float64)

    later = torch.arange(1, NODES - 1).repeat(1 if tree else 2)
    pairs = torch.stack([later, (uniform(len(later)) * later).long()])
    order = torch.randperm(2 * len(later), generator=generator)
    # A function of the endpoints, so that both directions and repeats agree.
    key = (pairs[0] * NODES + pairs[1]).repeat(2)[order]
    swaps = torch.eye(CLASSES).double()[torch.tensor([[0, 1, 2], [1, 0, 2], [2, 1, 0], [0, 2, 1]])]
    mixtures = torch.einsum("ek,kij->eij", (4 * uniform(NODES**2, 4)).softmax(1), swaps)
    matrices = (1 - strength) / CLASSES + strength * mixtures
    return Case(
        uniform(NODES, CLASSES),
        torch.cat([pairs, pairs.flip(0)], dim=1)[:, order],
        uniform(NODES**2)[key] if "weighted" in kind else None,
        matrices[key] if "per-edge" in kind else matrices[0],
    )


def close(found, expected, tol=1e-10):
    torch.testing.assert_close(found, expected, atol=tol, rtol=0)
