"""Lemma 2: what no block's Jacobian should exceed, on any graph within the limits."""

import math
import sys
from dataclasses import dataclass

import torch

from pyg_bound.bounds import Extent, Limits
from pyg_bound.bounds.paper import complexity
from pyg_bound.program import Graphs, Program
from pyg_bound.program.norms import Drift, obstacle
from pyg_bound.program.parts import budgets
from pyg_bound.threat import Threat

#: Leaves room to square the envelope and the weights' norm and to multiply them.
_LARGEST_LOG = math.log(sys.float_info.max) / 5


@dataclass(frozen=True)
class Envelope:
    """
    Attributes:
        form: ``mpgnn``, ``gcn`` or ``extended``, as in the ``paper`` bound.
        blocks: The paper's d.
        clean, attacked: ``Bs`` of (20) and ``(B + ε)s`` of (26), for the rescaled blocks.
        squared_weights: ‖w‖² of the rescaled blocks.
        rescaling: What each block is multiplied by first. It is 1 unless the form is ``gcn``, whose analysis
            gives all blocks one spectral norm.
        slopes: The norm recursion's proved bound on each block's own Jacobian, without attack.
    """

    form: str
    blocks: int
    clean: float
    attacked: float
    squared_weights: float
    rescaling: dict[str, float]
    slopes: dict[str, float]


def find_envelope(program: Program, graph: Graphs, threat: Threat, limits: Limits) -> Envelope | str:
    """The envelope, or why there is none."""
    if reason := obstacle(program) or Extent.of(graph, budgets(graph, threat), program).irregularity:
        return reason
    drifts = [
        Drift(program, Extent.of(graph, budgets(graph, each), program).population(limits, each))
        for each in (Threat(), threat)
    ]
    clean, attacked = map(complexity, drifts)
    if not all(abs(log) < _LARGEST_LOG for log in (attacked.log_jacobian, attacked.log_weights / 2)):
        return "the weights or features are zero, or their norms leave the range of float64"
    norms = torch.tensor([block.spectral_norm for block in program.blocks], dtype=torch.float64)
    rescaling = norms.log().mean().exp() / norms if clean.form == "gcn" else torch.ones_like(norms)
    return Envelope(
        clean.form,
        clean.blocks,
        math.exp(clean.log_jacobian),
        math.exp(attacked.log_jacobian),
        math.exp(clean.log_weights),
        dict(zip(program.roles, rescaling.tolist(), strict=True)),
        dict(zip(program.roles, drifts[0].slopes().tolist(), strict=True)),
    )
