"""The published bounds, with explicit constants. Neither is a certificate; docs/bounds.md says why."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp
from torch import Tensor

from pyg_bound.bounds.common import Bound, margin_error
from pyg_bound.bounds.forms import paper_form
from pyg_bound.program.norms import Drift

KAPPA = 1 + 2 * math.log(2) + math.sqrt(4 * math.log(2))


def _log(number: float) -> float:
    return math.log(number) if number > 0 else -math.inf if number == 0 else math.inf


@dataclass(frozen=True)
class Complexity:
    """The model's part in both bounds, in logarithms since deep models overflow.

    Attributes:
        form: ``mpgnn`` (Theorem 1), ``gcn`` (Corollary 1) or ``extended``.
        blocks: The paper's d.
        log_jacobian: ln J, the envelope of every block's Jacobian. For ``gcn`` the blocks are first
            rescaled to equal spectral norms, which leaves the function as it is.
        log_isotropic_jacobian: The same as Sun and Lin (2024) bound it.
        log_weights: ln ‖w‖².
        cover: The cover has ``cover[0] · m ** cover[1]`` points.
    """

    form: str
    blocks: int
    log_jacobian: float
    log_isotropic_jacobian: float
    log_weights: float
    cover: tuple[int, float]


def complexity(drift: Drift) -> Complexity:
    program, form = drift.program, paper_form(drift.program)
    blocks = {block.name: block for block in program.blocks}
    log_features = _log(drift.population.feature_norm)
    log_weights = float(logsumexp([2 * _log(block.frobenius_norm) for block in blocks.values()]))
    if form is None:
        count, log_j = len(blocks), _log(float(drift.slopes().max()))
        return Complexity("extended", count, log_j, log_j, log_weights, (count + 1, 1 / (2 * count)))
    depth = form.depth
    if form.is_gcn:
        log_norms = [_log(block.spectral_norm) for block in blocks.values()]
        log_beta = sum(log_norms) / depth
        ranks = sum(
            (block.frobenius_norm / block.spectral_norm) ** 2 for block in blocks.values() if block.spectral_norm
        )
        log_j = log_features + (depth - 1) * log_beta
        return Complexity("gcn", depth, log_j, log_j, 2 * log_beta + _log(ranks), (depth, 1 / (2 * depth)))
    m1, m2 = (max(1.0, *(blocks[name].spectral_norm for name in names)) for names in (form.inputs, form.messages))
    lipschitz = max(form.lipschitz)
    log_tau = 3 * _log(lipschitz) + _log(m2)
    # Summing the powers of τ covers both cases of (19) without dividing by τ − 1.
    log_s = _log(lipschitz) + _log(m1) + _log(m2) + float(logsumexp([power * log_tau for power in range(depth - 1)]))
    log_smallest = _log(min(block.spectral_norm for block in blocks.values()))
    cover = (3, 1 / 4) if log_tau == 0 else (depth + 1, 1 / (2 * depth))
    isotropic = log_features + max(-depth * log_smallest, log_s)
    return Complexity("mpgnn", 2 * depth - 1, log_features + log_s, isotropic, log_weights, cover)


def published_bounds(drift: Drift, margins: Tensor, gamma: float | None, delta: float) -> dict[str, Bound]:
    """``paper``, equation (68), and ``isotropic``, equations (10) and (11), each put into (9)."""
    model, program, size = complexity(drift), drift.program, len(margins)
    d, width = model.blocks, max(program.num_classes, *program.widths)
    log_factors = {
        "paper": math.log(8 * (math.e**4 + 1) * KAPPA * d**2 * program.num_classes) + 2 * model.log_jacobian,
        "isotropic": math.log(16 * math.e**6 * d**2 * width * math.log(4 * d * width))
        + 2 * model.log_isotropic_jacobian,
    }
    cover = model.cover[0] * size ** model.cover[1]
    bounds = {}
    for name, log_factor in log_factors.items():
        terms = {"form": model.form, "gamma": gamma, "blocks": d, "cover": cover, "delta": delta}
        log_kl = math.nan if gamma is None else log_factor + model.log_weights - 2 * math.log(gamma)
        if gamma is None or size < 2 or math.isnan(log_kl):
            bounds[name] = Bound(1.0, math.inf, False, {**terms, "log10_raw": math.inf})
            continue
        error = margin_error(margins, gamma)
        log_gap = (
            np.logaddexp(math.log(2) + log_kl, math.log(math.log(8 * size * cover / delta))) - math.log(2 * (size - 1))
        ) / 2
        with np.errstate(over="ignore"):
            raw, kl = error + float(np.exp(log_gap)), float(np.exp(log_kl))
        log10_raw = float(np.logaddexp(_log(error), log_gap)) / math.log(10)
        bounds[name] = Bound(
            min(1.0, raw), raw, False, {**terms, "margin_error": error, "kl": kl, "log10_raw": log10_raw}
        )
    return bounds
