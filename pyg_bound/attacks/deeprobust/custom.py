"""Plugs in a user's own attack that is written to DeepRobust's conventions."""

from collections.abc import Callable
from typing import Any

import scipy.sparse as sp
import torch
from torch import Tensor

from pyg_bound.attacks.deeprobust.driver import MAX_DENSE_NODES, StructureAttack
from pyg_bound.attacks.deeprobust.victim import Victim

#: What normalising in float32 and undoing it may leave of an exact 0 or 1.
_ROUNDING = 1e-5


class _Surrogate(Victim):
    """Also takes the normalised adjacency that DeepRobust's attacks hand their GCN, and undoes the normalising."""

    def forward(self, features: Tensor | None, adj: Tensor) -> Tensor:
        adj = adj.to_dense().double()
        if bool((adj.diagonal() > 0).all()):
            # The diagonal of D^-1/2 (A + I) D^-1/2 is 1 / D.
            root = adj.diagonal().rsqrt()
            adj = adj * root[:, None] * root
            error = (adj - adj.round()).detach()
            adj = adj - error * (error.abs() < _ROUNDING)
        return super().forward(features, adj)


class DeepRobustAttack(StructureAttack):
    """A DeepRobust-style attack on edges, run on each graph in turn.

    Args:
        factory: A class or function, called as ``factory(model, nnodes)``. What it returns has
            ``attack(ori_features, ori_adj, labels, idx_train, n_perturbations)``, which sets ``modified_adj``.
        name: Its name in the report. By default that of ``factory``.
        sparse: Hand it SciPy matrices and NumPy arrays in place of dense tensors.
        max_nodes: A larger graph is reported as a failure. None lifts the limit.
        **options: Passed on to ``attack``.
    """

    def __init__(
        self,
        factory: Callable[[Any, int], Any],
        name: str | None = None,
        *,
        sparse: bool = False,
        max_nodes: int | None = MAX_DENSE_NODES,
        **options: Any,
    ) -> None:
        if isinstance(factory, torch.nn.Module) or not callable(factory):
            raise TypeError(
                "pass the attack's class, or a function of (model, nnodes): each graph needs its own attack"
            )
        self.factory, self.sparse, self.max_nodes, self.options = factory, sparse, max_nodes, options
        self.name = name or str(getattr(factory, "__name__", type(factory).__name__))

    def __repr__(self) -> str:
        return f"DeepRobustAttack({self.name!r}, sparse={self.sparse}, max_nodes={self.max_nodes}, **{self.options})"

    def rewire(self, victim: Victim, budget: int) -> Any:
        attack = self.factory(_Surrogate(victim.subject, victim.graph), victim.nnodes)
        x, labels, nodes = victim.x.clone(), victim.labels.clone(), torch.arange(victim.nnodes)
        if self.sparse:
            features = sp.csr_matrix(x.numpy())
            attack.attack(features, victim.adjacency(), labels.numpy(), nodes.numpy(), budget, **self.options)
        else:
            attack.attack(x, victim.dense(), labels, nodes, budget, **self.options)
        return attack.modified_adj
