"""Attacks. They bound the robust error from below, and never certify."""

from pyg_bound.attacks.base import ATTACKS, Attack, Task, register_attack
from pyg_bound.attacks.deeprobust import DeepRobustAttack
from pyg_bound.attacks.features import FGSM, PGD, SPSA
from pyg_bound.attacks.learned import Learned
from pyg_bound.attacks.rewiring import Rewire
from pyg_bound.attacks.standalone import attack
from pyg_bound.attacks.structure import Beam, Exhaustive, Greedy, Joint

__all__ = [
    "ATTACKS",
    "FGSM",
    "PGD",
    "SPSA",
    "Attack",
    "Beam",
    "DeepRobustAttack",
    "Exhaustive",
    "Greedy",
    "Joint",
    "Learned",
    "Rewire",
    "Task",
    "attack",
    "register_attack",
]
