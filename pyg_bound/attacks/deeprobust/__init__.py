"""DeepRobust's own attacks, driven on graph classifiers. Its code is loaded when one of them first runs."""

from pyg_bound.attacks.deeprobust.custom import DeepRobustAttack
from pyg_bound.attacks.deeprobust.images import ImageFGSM, ImagePGD
from pyg_bound.attacks.deeprobust.loader import load, quietly
from pyg_bound.attacks.deeprobust.relaxed import PRBCD, MinMax, TopologyPGD
from pyg_bound.attacks.deeprobust.sampling import DICE, RandomFlips
from pyg_bound.attacks.deeprobust.targeted import FGA, IntegratedGradients
from pyg_bound.attacks.deeprobust.transfer import Metattack, Nettack

__all__ = [
    "DICE",
    "FGA",
    "PRBCD",
    "DeepRobustAttack",
    "ImageFGSM",
    "ImagePGD",
    "IntegratedGradients",
    "Metattack",
    "MinMax",
    "Nettack",
    "RandomFlips",
    "TopologyPGD",
    "load",
    "quietly",
]
