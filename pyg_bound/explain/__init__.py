"""Why a prediction changed, and how stable an explanation is."""

from pyg_bound.explain.change import *  # noqa: F403
from pyg_bound.explain.ranking import *  # noqa: F403
