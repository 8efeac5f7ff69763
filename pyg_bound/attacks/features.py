"""Our attacks on node features, batched over graphs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_bound.attacks.base import Attack, Task, project, register_attack
from pyg_bound.attacks.seeding import node_noise
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import margins
from pyg_bound.program.segments import take


def _unit(rows: Tensor) -> Tensor:
    rows = rows.nan_to_num(0, 0, 0)
    return rows / torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)


class _Best:
    """The features with the least margin so far, graph by graph."""

    def __init__(self, graphs: Graphs) -> None:
        self.graphs, self.x = graphs, graphs.features.clone()
        self.margin = self.x.new_full((len(graphs),), torch.inf)

    def offer(self, x: Tensor, margin: Tensor) -> None:
        margin = margin.nan_to_num(-torch.inf)
        nodes = take(margin < self.margin, self.graphs.batch).nonzero()[:, 0]
        self.x.index_copy_(0, nodes, take(x, nodes))
        self.margin = self.margin.minimum(margin)


@register_attack
@dataclass
class PGD(Attack):
    """Projected gradient descent on the margin, with each node in its own ℓ2 ball.

    Args:
        restarts: Further runs from random points, each aimed at another of the nearest classes.
    """

    name = "pgd"
    moves_features = True
    steps: int = 10
    restarts: int = 0

    def perturb(self, task: Task) -> Graphs:
        origin, graphs = task.clean.features, task.worst
        best, rivals = _Best(graphs), None
        for run in range(self.restarts + 1):
            x = origin + task.eps * _unit(node_noise(graphs, task.seeds, run)) if run else graphs.features
            for step in range(self.steps):
                with torch.enable_grad():
                    x = x.detach().requires_grad_()
                    logits = task.subject.logits(graphs.with_x(x))
                    margin = loss = margins(logits, graphs.y)
                    if rivals is None:
                        rivals = logits.detach().scatter(1, graphs.y[:, None], -torch.inf).argsort(1, descending=True)
                    if run:
                        rival = rivals[:, run % (logits.size(1) - 1), None]
                        loss = logits.gather(1, graphs.y[:, None]) - logits.gather(1, rival)
                    if not loss.requires_grad:
                        if task.subject.program is None:
                            task.fail_where(graphs.sizes > 0, "the model has no gradient with respect to its features")
                        return graphs
                    gradient = torch.autograd.grad(loss.sum(), x, materialize_grads=True)[0]
                best.offer(x.detach(), margin.detach())
                length = 2 * task.eps * (1 - step / self.steps) ** 2
                x = origin + project(x.detach() - origin - length * _unit(gradient), task.eps)
            best.offer(x, task.margins(graphs.with_x(x)))
        return graphs.with_x(best.x)


@register_attack
@dataclass
class FGSM(PGD):
    """One full step against the gradient."""

    name = "fgsm"
    steps: int = 1


@register_attack
@dataclass
class SPSA(Attack):
    """Descent on gradients estimated from forward passes alone (Spall 1992), for models without any."""

    name = "spsa"
    moves_features = True
    steps: int = 12
    samples: int = 8

    def perturb(self, task: Task) -> Graphs:
        origin, graphs = task.clean.features, task.worst
        best, x, estimate = _Best(graphs), graphs.features, torch.zeros_like(graphs.features)
        for step in range(self.steps):
            estimate = 0.8 * estimate
            for sample in range(self.samples):
                probe = task.eps * _unit(node_noise(graphs, task.seeds, step * self.samples + sample))
                found = []
                for point in (origin + project(x - origin + sign * probe, task.eps) for sign in (1, -1)):
                    found.append(task.margins(graphs.with_x(point)))
                    best.offer(point, found[-1])
                estimate = estimate + take(found[0] - found[1], graphs.batch)[:, None] * probe
            x = origin + task.eps * _unit(-estimate)
            best.offer(x, task.margins(graphs.with_x(x)))
        return graphs.with_x(best.x)
