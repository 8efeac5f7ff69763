"""The bound for one network drawn from a learned posterior (Rivasplata et al. 2020, Theorem 1)."""

import math
from dataclasses import dataclass

from pyg_bound.bounds.common import Bound, kl_inverse
from pyg_bound.threat import Threat


@dataclass(frozen=True)
class Draw:
    """What the bound needs to know about how a model was drawn. It holds for one model, sample and threat.

    Attributes:
        log_ratio: ln Q(θ)/P(θ) at the drawn weights.
        choices: The number of priors times the number of draws for each, all fixed beforehand.
        weights, sample: Digests of the drawn weights and of the certifying graphs.
    """

    log_ratio: float
    choices: int
    threat: Threat
    weights: str
    sample: int


def self_certified_bound(error: float, num_graphs: int, log_ratio: float, choices: int, delta: float) -> Bound:
    nats = max(0.0, log_ratio + math.log(2 * math.sqrt(num_graphs) * choices / delta))
    terms = {"log_ratio": log_ratio, "choices": choices, "nats": nats, "delta": delta}
    return Bound(kl_inverse(error, nats / num_graphs), error + math.sqrt(nats / (2 * num_graphs)), True, terms)
