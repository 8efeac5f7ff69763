"""How uncertain each node's belief is, and why."""

from pyg_bound.uncertainty.analysis import Uncertainty
from pyg_bound.uncertainty.linuprop import LinUProp
from pyg_bound.uncertainty.priors import dirichlet_prior, dirichlet_widths
from pyg_bound.uncertainty.series import ConvergenceError

__all__ = ["ConvergenceError", "LinUProp", "Uncertainty", "dirichlet_prior", "dirichlet_widths"]
