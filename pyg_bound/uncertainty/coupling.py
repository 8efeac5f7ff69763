"""How strongly neighbours' classes are tied, and the linear map T that this gives."""

from typing import Protocol

import torch
from torch import Tensor

from pyg_bound.uncertainty.edges import Edges


def read_coupling(compatibility: Tensor | None, epsilon: float, edges: Edges, like: Tensor) -> Tensor:
    """M − 1/c, of shape [c, c] or [edges, c, c], before edge weights."""
    classes = like.size(1)
    if compatibility is None:
        if not -1 / (classes * (classes - 1)) <= epsilon <= 1 / classes:
            limits = f"-1/{classes * (classes - 1)} and 1/{classes}"
            raise ValueError(f"with {classes} classes epsilon must lie between {limits}, not at {epsilon}")
        return epsilon * (classes * torch.eye(classes).to(like) - 1)
    matrix = torch.as_tensor(compatibility).detach().to(like.device, torch.float64)
    shapes = [classes, classes], [edges.num_given, classes, classes]
    if list(matrix.shape) not in shapes:
        raise ValueError(f"compatibility must have shape {shapes[0]} or {shapes[1]}, not {list(matrix.shape)}")
    if not bool((matrix >= 0).all() and ((matrix.sum(-1) - 1).abs() < 1e-5).all()):
        raise ValueError("compatibility must be doubly stochastic: no negative entry, and rows that sum to 1")
    if not torch.allclose(matrix, matrix.mT, rtol=0, atol=1e-6):
        raise ValueError("compatibility must be symmetric")
    if matrix.dim() == 3:
        matrix = edges.align(matrix, "compatibility")
    return (matrix - 1 / classes).to(like.dtype)


def apply(rows: Tensor, matrix: Tensor) -> Tensor:
    """Each row times the shared matrix, or times its own."""
    return rows @ matrix if matrix.dim() == 2 else (rows.unsqueeze(1) @ matrix).squeeze(1)


class Transfer(Protocol):
    """The symmetric map T, acting on tables whose rows are written in an orthonormal ``basis``."""

    basis: Tensor

    def __call__(self, x: Tensor) -> Tensor: ...

    def dominant(self) -> "Transfer":
        """A map without negative entries, as small as may be, that has T's spectral radius."""


class SharedTransfer:
    """X ↦ A·X·H + D·X·H². In the eigenbasis of H the columns part, so a step is one sparse product."""

    def __init__(self, edges: Edges, strength: Tensor) -> None:
        self.edges = edges
        self.eigenvalues, self.basis = torch.linalg.eigh(strength)
        degree = edges.ptr.diff() if edges.weight is None else edges.collect(edges.weight.square())
        self.echo = degree.unsqueeze(1) * self.eigenvalues

    def __call__(self, x: Tensor) -> Tensor:
        return (self.edges @ x).addcmul_(self.echo, x).mul_(self.eigenvalues)

    def dominant(self) -> Transfer:
        """ηA + η²D, where η is the largest eigenvalue of H."""
        return SharedTransfer(self.edges, self.eigenvalues[-1:, None])


class PerEdgeTransfer:
    """The map with blocks T_vu = H_vu and T_vv = Σ_u H_vu²."""

    def __init__(self, edges: Edges, strength: Tensor) -> None:
        self.edges = edges
        self.strength = strength if edges.weight is None else strength * edges.weight.view(-1, 1, 1)
        self.echo = edges.collect(self.strength @ self.strength)
        self.basis = torch.eye(strength.size(1)).to(strength)

    def __call__(self, x: Tensor) -> Tensor:
        return self.edges.collect(apply(x.index_select(0, self.edges.source), self.strength)) + apply(x, self.echo)

    def dominant(self) -> Transfer:
        return self
