"""Symmetric matrices over a block's parameters that never take parameters × parameters of memory."""

from dataclasses import dataclass

import torch
from torch import Tensor

#: 128 MiB in float64.
MAX_DENSE_SIZE = 4096


@dataclass(frozen=True, eq=False)
class LowRank:
    """``inside · VVᵀ + outside · (I − VVᵀ)``.

    Attributes:
        directions: V, ``[parameters, rank]``, with orthonormal columns.
        inside, outside: The eigenvalue along those directions, and across them.
    """

    directions: Tensor
    inside: float
    outside: float = 0.0

    def __matmul__(self, vectors: Tensor) -> Tensor:
        """The product with ``[parameters]`` or ``[parameters, columns]``."""
        vectors = vectors.to(self.directions)
        along = self.directions @ (self.directions.T @ vectors)
        return self.inside * along + self.outside * (vectors - along)

    def sqrt(self) -> "LowRank":
        return LowRank(self.directions, self.inside**0.5, self.outside**0.5)

    def dense(self) -> Tensor:
        """The whole matrix, for blocks of up to 4,096 parameters."""
        size = len(self.directions)
        if size > MAX_DENSE_SIZE:
            raise ValueError(f"dense() serves up to {MAX_DENSE_SIZE} parameters, not {size}; multiply with @ instead")
        return self @ torch.eye(size, dtype=self.directions.dtype, device=self.directions.device)
