"""From verified margins to a bound on the robust error of unseen graphs."""

from pyg_bound.bounds.common import Bound, kl_inverse, margin_error
from pyg_bound.bounds.holdout import holdout_bound
from pyg_bound.bounds.population import Extent, Limits
from pyg_bound.bounds.training import training_bounds

__all__ = ["Bound", "Extent", "Limits", "holdout_bound", "kl_inverse", "margin_error", "training_bounds"]
