"""Loopy belief propagation.

Under weak coupling a label's effect shrinks a hundredfold with each hop, and a few hops away the probabilities round to
1/c. So everything here is held as a distance from uniform, through ``expm1`` and ``log1p``.
"""

import torch
from torch import Tensor

from pyg_bound.uncertainty.coupling import apply
from pyg_bound.uncertainty.edges import Edges
from pyg_bound.uncertainty.series import ADVICE, ConvergenceError


def excess(logits: Tensor) -> Tensor:
    """c·softmax(logits) − 1, accurate however small."""
    shortfall = (logits - logits.amax(1, keepdim=True)).expm1_()
    mean = shortfall.mean(1, keepdim=True)
    return shortfall.sub_(mean).div_(1 + mean)


def propagate_beliefs(alpha: Tensor, edges: Edges, coupling: Tensor, max_steps: int, tol: float) -> Tensor:
    """Sum-product beliefs as logits, with priors proportional to ``alpha`` and potentials 1/c + ``coupling``."""
    if edges.weight is not None and bool((edges.weight * coupling.amin((-2, -1)) < -1 / alpha.size(1) - 1e-6).any()):
        raise ValueError("an edge weight is so large that its compatibility has a negative entry")
    prior = (alpha / alpha.amax(1, keepdim=True)).log()
    logits, messages = prior, prior.new_zeros(len(edges.source), prior.size(1))
    # A zero in the compatibility must not send an infinite message, which could not be taken out again.
    floor = torch.finfo(prior.dtype).eps - 1
    reached, settled = 0, False
    for _ in range(max_steps):
        cavity = logits.index_select(0, edges.source).sub_(messages.index_select(0, edges.reverse))
        messages = apply(excess(cavity), coupling)
        if edges.weight is not None:
            messages *= edges.weight.unsqueeze(1)
        previous, logits = logits, prior + edges.collect(messages.clamp_(min=floor).log1p_())
        settled = bool(((logits - previous).abs() <= tol).all())
        # However faint, the first news to reach a node decides its class.
        reached, reached_before = int(logits.any(1).sum()), reached
        if settled and reached <= reached_before:
            break
    if not settled:
        raise ConvergenceError(f"Belief propagation has not settled after max_steps={max_steps}. {ADVICE}")
    return logits
