"""A stored bound worked out again from its counts and terms, with δ shared among a board's models."""

import math

import torch

from pyg_bound.bench.leaderboard.entry import SeedResult
from pyg_bound.bench.records import BoundRecord
from pyg_bound.bounds import holdout_bound, kl_inverse
from pyg_bound.bounds.self_certified import self_certified_bound

PROVED = ("holdout", "spectral", "self-certified")
PUBLISHED = ("paper", "isotropic")


def recomputed(result: SeedResult, name: str, delta: float, candidates: int = 1) -> BoundRecord:
    """The bound as ``BoundHook(delta=delta, candidates=candidates)`` gives it.

    ``spectral`` keeps the γ that was best for one candidate, which is sound, and at worst a little loose.
    """
    terms, shared = result.bounds[name].terms, delta / candidates

    def term(key: str, least: float = 0.0) -> float:
        if not isinstance(number := terms.get(key), int | float) or number < least:
            raise ValueError(f"its term {key} must be a number from {least:g} up, not {number!r}")
        return number

    def record(value: float, raw: float | None) -> BoundRecord:
        log10_raw = None if raw is None else math.log10(raw)
        return BoundRecord(value=min(1.0, value), raw=raw, log10_raw=log10_raw, proved=name in PROVED)

    if name == "holdout":
        margins = torch.ones(result.num_graphs, dtype=torch.int8)
        margins[: result.not_verified] = 0
        bound = holdout_bound(margins, shared)
        return record(bound.value, bound.raw)
    size, error = int(term("num_graphs", 1)), term("verified_error")
    if name == "self-certified":
        bound = self_certified_bound(error, size, term("log_ratio", -math.inf), int(term("choices", 1)), shared)
        return record(bound.value, bound.raw)
    if "margin_error" not in terms:
        return record(1.0, None)
    error = term("margin_error", error)
    if name == "spectral":
        nats = term("nats") + math.log(candidates)
        tail = term("tail") * math.expm1(math.log(shared / 30) / size) / math.expm1(math.log(delta / 30) / size)
        return record(kl_inverse(error, nats / size) + tail, error + math.sqrt(nats / (2 * size)) + tail)
    if terms.get("kl") is None:
        # The KL overflowed, so only the stored logarithm is left, and δ makes no difference to it.
        return result.bounds[name].model_copy(update={"value": 1.0, "proved": False})
    raw = error + math.sqrt((term("kl") + math.log(8 * size * term("cover", 1) / shared) / 2) / (size - 1))
    return record(raw, raw)
