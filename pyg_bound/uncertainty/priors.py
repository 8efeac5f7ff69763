"""What is known of each node before propagation."""

import torch
from torch import Tensor

from pyg_bound.errors import InvalidGraphError

#: The Dirichlet parameter of a known label. Every other parameter is 1.
KNOWN = 10.0


def node_mask(nodes: Tensor, like: Tensor, name: str) -> Tensor:
    """A fresh boolean mask over the rows of ``like``, from a mask or from indices."""
    nodes, count = torch.as_tensor(nodes, device=like.device), len(like)
    if nodes.dtype == torch.bool and nodes.shape == (count,):
        return nodes.clone()
    if nodes.numel() and (nodes.dtype not in (torch.int32, torch.int64) or nodes.dim() > 1):
        raise InvalidGraphError(f"{name} must be {count} booleans or node indices, not {describe(nodes)}")
    if count > 2 and nodes.shape == (count,) and bool(((nodes == 0) | (nodes == 1)).all()):
        raise InvalidGraphError(
            f"{name} has a 0 or 1 for each node, which would be read as indices; pass {name}.bool()"
        )
    if bool(((nodes < -count) | (nodes >= count)).any()):
        raise InvalidGraphError(f"{name} names a node outside the graph's {count}")
    return like.new_zeros(count, dtype=torch.bool).index_fill_(0, nodes.long(), True)


def describe(value: Tensor) -> str:
    return f"{value.dtype} of shape {list(value.shape)}"


def read_rows(y: Tensor, mask: Tensor | None, outside: float, name: str, num_classes: int | None) -> Tensor:
    """A checked copy of a [nodes, classes] table, holding ``outside`` in the rows that the mask leaves out."""
    if y.dim() != 2 or y.size(1) < 2 or num_classes not in (None, y.size(1)):
        raise InvalidGraphError(f"{name} must have shape [nodes, {num_classes or '2 or more classes'}], not {y.shape}")
    dtype = torch.promote_types(y.dtype, torch.float32) if y.is_floating_point() else torch.get_default_dtype()
    rows = y.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    if mask is not None:
        rows[~node_mask(mask, y, "mask")] = outside
    if not bool((rows.isfinite() & (rows >= 0)).all()):
        raise InvalidGraphError(f"{name} must be finite and not negative")
    return rows


def dirichlet_prior(y: Tensor, mask: Tensor | None = None, num_classes: int | None = None) -> Tensor:
    """Dirichlet parameters [nodes, classes]: 10 on a known label and 1 elsewhere.

    Args:
        y: Class indices [nodes] or [nodes, 1], negative where unknown, or one-hot or soft labels [nodes, classes].
        mask: A mask or the indices of the nodes whose labels are known. All, by default.
        num_classes: By default one more than the largest label, in the mask or not.
    """
    if y.dim() == 2 and y.size(1) > 1:
        soft = read_rows(y, mask, 0.0, "soft labels", num_classes)
        if bool((soft > 1).any()):
            raise InvalidGraphError("soft labels must not exceed 1; for other tables set LinUProp's prior")
        return 1 + (KNOWN - 1) * soft
    if y.is_floating_point() or y.dim() not in (1, 2):
        raise InvalidGraphError(f"labels must be integers [nodes] or a table [nodes, classes], not {describe(y)}")
    labels = y.flatten().long()
    if num_classes is None:
        num_classes = int(labels.max()) + 1 if len(labels) else 0
    if num_classes < 2:
        raise InvalidGraphError("at least 2 classes are needed; pass num_classes if the labels do not show them all")
    known = labels >= 0 if mask is None else (labels >= 0) & node_mask(mask, y, "mask")
    if bool((labels[known] >= num_classes).any()):
        raise InvalidGraphError(f"label {int(labels[known].max())} does not fit num_classes={num_classes}")
    alpha = torch.ones(len(labels), num_classes, device=y.device)
    alpha[known, labels[known]] = KNOWN
    return alpha


def dirichlet_widths(alpha: Tensor) -> Tensor:
    """Two standard deviations of each class's probability under Dirichlet(alpha)."""
    total = alpha.sum(-1, keepdim=True)
    mean = alpha / total
    return (mean * (1 - mean) * (4 / (total + 1))).sqrt()
