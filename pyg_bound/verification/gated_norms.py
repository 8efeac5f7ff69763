"""Column norms of ``left · diag(gate_i) · right ⋯`` for every row i, the dearest step of one pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_bound.program.segments import chunk_scale, distinct_rows, take

#: Numbers in one block of per-node matrices.
_BLOCK = 2**17
#: With fewer rows a block waits on memory for the table that it is multiplied by.
_LEAST_ROWS = 128

#: Gates ``[rows, width]``, each with the matrix that follows it, if any.
Steps = Sequence[tuple[Tensor, Tensor | None]]


def norm(values: Tensor, dim: int) -> Tensor:
    return _root(values.square().sum(dim), values.size(dim))


def _root(sum_of_squares: Tensor, terms: int) -> Tensor:
    """Rounded up where squares underflow, which also keeps the gradient finite."""
    return (sum_of_squares + torch.finfo(sum_of_squares.dtype).tiny * terms).sqrt()


def gated_norms(left: Tensor | None, steps: Steps) -> Tensor:
    """``[rows, width]``. A ``left`` of None is the identity."""
    (first_gate, first_right), (last_gate, last_right) = steps[0], steps[-1]
    if last_right is None:
        before = gated_norms(left, steps[:-1]) if len(steps) > 1 else 1 if left is None else norm(left, 0)
        return before * last_gate.abs()
    assert first_right is not None
    if left is not None:
        steps, position = _distinct(steps)
        return take(_in_blocks(left, steps), position)
    if len(steps) == 1:
        return _root(first_gate.square() @ first_right.square(), len(first_right))
    return _in_blocks(torch.diag(first_gate.new_ones(first_gate.size(1))), steps)


def _distinct(steps: Steps) -> tuple[Steps, Tensor]:
    """In labelled graphs most nodes share their gates with others."""
    gates, rights = zip(*steps, strict=True)
    distinct, position = distinct_rows(torch.cat(gates, 1))
    if len(gates) > 1:
        # Rows with one first gate go together, so that a block finds its repeats.
        order = distinct[:, : gates[0].size(1)].detach().sum(1).argsort(stable=True)
        distinct, position = take(distinct, order), take(order.argsort(), position)
    return list(zip(distinct.split([gate.size(1) for gate in gates], 1), rights, strict=True)), position


def _in_blocks(left: Tensor, steps: Steps) -> Tensor:
    (gate, right), *rest = steps
    assert right is not None
    if not torch.is_grad_enabled() and bool((live := gate.any(0)).any()):
        # Many channels of a trained ReLU layer never fire.
        left, gate, right = left[:, live], gate[:, live], right[live]
    if left.size(0) > left.size(1) and bool(left.isfinite().all()):
        # Only the span of the columns matters, and it has no more dimensions than there are columns.
        left = torch.linalg.qr(left.detach()).Q.T @ left
    table = left.T[:, :, None] * right[:, None]
    rows = max(_BLOCK // table[0].numel(), min(_LEAST_ROWS, len(table))) * chunk_scale(gate)
    steps, starts = [(gate, right), *rest], range(0, max(1, len(gate)), rows)
    return torch.cat([norm(_products(table, [(g[at : at + rows], r) for g, r in steps]), 1) for at in starts])


def _products(table: Tensor, steps: Steps) -> Tensor:
    """Each row's matrix. ``table`` holds the first step's outer products."""
    *earlier, (gate, right) = steps
    assert right is not None
    if not earlier:
        return (gate @ table.flatten(1)).unflatten(1, table.shape[1:])
    if torch.is_grad_enabled():
        return (_products(table, earlier) * gate[:, None]) @ right
    distinct, position = _distinct(earlier)
    return take(_products(table, distinct), position).mul_(gate[:, None]) @ right
