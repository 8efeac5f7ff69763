"""Gradient ascent on the free parameters of a bound."""

import torch
from torch import Tensor

from pyg_bound.program.segments import take
from pyg_bound.verification.coupling import TunableBound
from pyg_bound.verification.proved import proved

#: Proved graphs are cut out once they hold this share of the nodes.
_WORTH_CUTTING = 0.2


def tune(bound: TunableBound, known: Tensor, threshold: float, steps: int) -> Tensor:
    """Ascends by the sign of a smoothed gradient, which treats every parameter of every graph on its own."""
    best, places, result = known[:, None], bound.enclosure.graphs.indices, known.clone()
    momenta = {key: torch.zeros_like(parameter) for key, parameter in bound.parameters.items()}
    for step in range(steps if momenta else 0):
        with torch.enable_grad():
            leaves = [parameter.requires_grad_() for parameter in bound.parameters.values()]
            found = bound()
            total = found.sum()
        # A proved graph keeps its bound, which would otherwise depend on how long its batch-mates take.
        best = torch.maximum(best, proved(found.detach())).where(best.amin(1, keepdim=True) <= threshold, best)
        result[places] = best.amin(1)
        undecided = best.amin(1) <= threshold
        # Without a gradient, every activation lies behind a box or a median.
        if step == steps - 1 or not found.requires_grad or not bool(undecided.any()):
            break
        rate = 0.3 * (1 - step / steps) ** 2
        for key, gradient in zip(momenta, torch.autograd.grad(total, leaves, materialize_grads=True), strict=True):
            direction = momenta[key].lerp_(gradient, 0.7).sign()
            bound.parameters[key] = direction.mul_(rate).add_(bound.parameters[key].detach()).clamp_(0, 1)
        graphs = bound.enclosure.graphs
        if int(graphs.sizes[~undecided].sum()) >= _WORTH_CUTTING * graphs.num_nodes:
            bound, rows = bound.keeping(undecided)
            momenta = {key: take(momentum, rows[key]) for key, momentum in momenta.items()}
            best, places = best[undecided], places[undecided]
    return result
