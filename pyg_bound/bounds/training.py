"""The three bounds that may be computed on the graphs that the model was trained on."""

from dataclasses import asdict, astuple, replace

from torch import Tensor

from pyg_bound.bounds.common import Bound, default_gamma, power_of_two_below
from pyg_bound.bounds.paper import published_bounds
from pyg_bound.bounds.population import Extent, Limits
from pyg_bound.bounds.spectral import spectral_bound
from pyg_bound.program.norms import Drift, obstacle
from pyg_bound.program.program import Program
from pyg_bound.threat import Threat

NAMES = ("spectral", "paper", "isotropic")
#: How many powers of two below γ* are tried.
_GAMMA_STEPS = 16


def training_bounds(
    program: Program | None,
    margins: Tensor,
    extent: Extent,
    limits: Limits,
    threat: Threat,
    delta: float,
    gamma: float | None,
) -> tuple[dict[str, Bound], dict[str, str]]:
    """The bounds that apply, and for each other the reason why it does not."""
    if program is None:
        return {}, dict.fromkeys(NAMES, "the model is not read as blocks")
    reason = obstacle(program) or extent.irregularity or (None if program.roles else "the model has no weights")
    if reason:
        return {}, dict.fromkeys(NAMES, reason)
    drift = Drift(program, extent.population(limits, threat))
    steps = _GAMMA_STEPS if gamma is None else 1
    gamma = default_gamma(margins) if gamma is None else gamma
    exponents = [] if gamma is None else [power_of_two_below(gamma) - step for step in range(steps)]
    # That the edges are regular is read off the sample too, and shares the event of an undeclared limit.
    needs_regular = any(op.wiring.is_normalised or op.wiring.edge_attributes for op in program.wired_ops)
    spectral = spectral_bound(drift, margins, exponents, delta, max(astuple(limits).count(None), needs_regular))
    spectral = replace(spectral, terms={**spectral.terms, **asdict(drift.population)})
    return {"spectral": spectral, **published_bounds(drift, margins, gamma, delta)}, {}
