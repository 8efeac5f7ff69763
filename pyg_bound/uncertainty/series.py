"""(I − T)⁻¹ as the series I + T + T² + …, and whether that converges."""

import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

from pyg_bound.uncertainty.coupling import Transfer

ADVICE = "Weaken the coupling: use a smaller epsilon, a compatibility nearer to uniform, or smaller edge weights."


class ConvergenceError(ValueError):
    """The propagation diverges, or does not settle within ``max_steps``."""


def sum_series(transfer: Transfer, start: Tensor, steps: int, tol: float | None = None) -> tuple[Tensor, int]:
    """Iterates B ← start + T·B, for ``steps`` or until the ℓ1 change is within ``tol``. Returns B and the steps taken.

    It carries the change, not B: the difference of two large iterates would be rounding noise well above ``tol``.
    """
    change, added = start @ transfer.basis, torch.zeros_like(start)
    taken, settled = 0, False
    while taken < steps and not settled:
        change, taken = transfer(change), taken + 1
        added += change
        # The change has no negative entry in the standard basis, so its sum there is its norm.
        settled = tol is not None and bool((transfer.basis @ change.sum(0)).sum() <= tol)
    if tol is not None and not settled:
        raise ConvergenceError(f"The widths have not settled after max_steps={steps}. Raise it. Or: {ADVICE}")
    return (added @ transfer.basis.T).clamp_(min=0).add_(start), taken


def require_convergence(transfer: Transfer, num_nodes: int, max_steps: int) -> None:
    """Raises unless ρ(T) < 1, following the powers of T until they prove one side or the other."""
    dominant = transfer.dominant()
    power = dominant.basis.new_ones(num_nodes, len(dominant.basis))
    for _ in range(max_steps):
        previous, power = power, dominant(power)
        # The largest entry is a norm of Tᵏ. The second test is ρ ≤ max(Ty/y), where y is not zero.
        if bool((power < 1).all() or ((power < previous) | (power == 0)).all()):
            return
        # T is symmetric, so it stretches no vector by more than ρ.
        stretch = float(power.norm(dtype=torch.float64) / previous.norm(dtype=torch.float64))
        if not stretch < 1:
            raise ConvergenceError(f"The widths diverge: the spectral radius is at least {stretch:.4g}. {ADVICE}")
    raise ConvergenceError(f"The spectral radius is not proved below 1 after max_steps={max_steps}. {ADVICE}")


def spectral_radius(transfer: Transfer, num_nodes: int) -> float:
    """ρ(T), by Lanczos iteration."""
    dominant = transfer.dominant()
    ones = dominant.basis.new_ones(num_nodes, len(dominant.basis))
    if not dominant(ones).any():
        return 0.0
    start = ones.flatten().cpu().numpy()
    operator = LinearOperator(
        (len(start), len(start)),
        matvec=lambda x: dominant(ones.new_tensor(x).view_as(ones)).flatten().cpu().numpy(),
        dtype=start.dtype,
    )
    return float(eigsh(operator, k=1, which="LA", v0=start, tol=1e-6, return_eigenvectors=False)[0])
