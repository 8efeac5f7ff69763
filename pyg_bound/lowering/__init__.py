"""Turns a user's model into a program by recording one forward pass."""

from pyg_bound.lowering import (  # noqa: F401  (these fill the registry)
    activation_rules,
    arithmetic_rules,
    channel_rules,
    clamp_rules,
    edge_rules,
    layer_rules,
    structure_rules,
    value_rules,
)
from pyg_bound.lowering.lower import Subject, lower
from pyg_bound.lowering.primitives import attend, propagate
from pyg_bound.lowering.registry import register_rule, supported_functions, supported_layers
from pyg_bound.lowering.replica import Replica

__all__ = [
    "Replica",
    "Subject",
    "attend",
    "lower",
    "propagate",
    "register_rule",
    "supported_functions",
    "supported_layers",
]
