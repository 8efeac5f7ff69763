"""Turns a user's model into a program by recording one forward pass."""

from pyg_bound.lowering import layer_rules  # noqa: F401  (fills the registry)
from pyg_bound.lowering.lower import Subject, lower
from pyg_bound.lowering.primitives import attend, propagate
from pyg_bound.lowering.registry import register_rule, supported_layers
from pyg_bound.lowering.replica import Replica

__all__ = ["Replica", "Subject", "attend", "lower", "propagate", "register_rule", "supported_layers"]
