"""Learns which strategies lie behind recorded attacks, and replays them.

After *Enhancing Robustness of Graph Neural Networks on Social Media with Explainable Inverse Reinforcement
Learning* (NeurIPS 2024).
"""

from pyg_bound.attacks.learned.fitting import fit_policy
from pyg_bound.attacks.learned.policy import Expert, Policy
from pyg_bound.attacks.learned.ranking import rank_flips
from pyg_bound.attacks.learned.recorder import record, record_observed
from pyg_bound.attacks.learned.recording import Recording
from pyg_bound.attacks.learned.replay import Learned

__all__ = ["Expert", "Learned", "Policy", "Recording", "fit_policy", "rank_flips", "record", "record_observed"]
