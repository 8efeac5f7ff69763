"""The Clopper–Pearson bound, for graphs that played no part in training or choosing the model."""

from scipy.special import betainccinv
from torch import Tensor

from pyg_bound.bounds.common import Bound


def holdout_bound(margins: Tensor, delta: float) -> Bound:
    """Holds with probability ``1 − delta`` for any deterministic classifier, given verified margins."""
    total, wrong = len(margins), int((~(margins > 0)).sum())
    value = 1.0 if wrong == total else float(betainccinv(wrong + 1, total - wrong, delta))
    terms = {"not_verified": wrong, "num_graphs": total, "delta": delta, "sampling_slack": value - wrong / total}
    return Bound(value, value, True, terms)
