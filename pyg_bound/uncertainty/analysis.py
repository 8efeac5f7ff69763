"""The questions that one graph with its priors can answer."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch_geometric.nn import global_mean_pool

from pyg_bound.errors import InvalidGraphError, unknown_name
from pyg_bound.uncertainty.beliefs import excess, propagate_beliefs
from pyg_bound.uncertainty.coupling import PerEdgeTransfer, SharedTransfer, Transfer
from pyg_bound.uncertainty.edges import Edges
from pyg_bound.uncertainty.priors import node_mask
from pyg_bound.uncertainty.ranking import largest, unit_range
from pyg_bound.uncertainty.series import require_convergence, spectral_radius, sum_series

RULES = ("width", "confidence")


@dataclass(eq=False, repr=False)
class Uncertainty:
    """What ``LinUProp.analyse`` returns. Each part is computed when first asked for.

    Attributes:
        prior_widths: E, the widths before propagation [nodes, classes].
        alpha: The Dirichlet parameters, or None if widths were given.
        unlabelled: The mask of nodes that ``query`` picks from by default.
    """

    prior_widths: Tensor
    alpha: Tensor | None
    unlabelled: Tensor
    _edges: Edges
    _coupling: Tensor
    _num_layers: int | None
    _tol: float
    _max_steps: int

    def __repr__(self) -> str:
        nodes, classes = self.prior_widths.shape
        return f"Uncertainty(nodes={nodes}, classes={classes}, unlabelled={int(self.unlabelled.sum())})"

    @property
    def widths(self) -> Tensor:
        """B, the width of each node's belief in each class [nodes, classes]."""
        return self._solution[0]

    @property
    def steps(self) -> int:
        """How many steps the widths took."""
        return self._solution[1]

    @cached_property
    def logits(self) -> Tensor:
        """The beliefs of loopy belief propagation, before the softmax [nodes, classes]."""
        if self.alpha is None:
            raise ValueError("beliefs need labels or Dirichlet parameters, and widths alone were given")
        with self._full_precision():
            return propagate_beliefs(self.alpha, self._edges, self._coupling, self._max_steps, self._tol)

    def spectral_radius(self) -> float:
        """ρ(T). The widths converge exactly when it is below 1."""
        with self._full_precision():
            return spectral_radius(self._transfer, self._edges.num_nodes)

    def attribution(self, node: int | Tensor, label: int | None = None) -> Tensor:
        """What each prior width [nodes, classes] adds to ``widths[node, label]``.

        Several nodes (a mask or indices) are summed over, and so are the classes if ``label`` is None.
        """
        chosen = torch.zeros_like(self.prior_widths)
        if label is not None and not 0 <= label < chosen.size(1):
            raise ValueError(f"label must be one of the {chosen.size(1)} classes, not {label}")
        chosen[node_mask(torch.as_tensor(node), chosen, "node"), slice(None) if label is None else label] = 1
        # T is its own transpose. With as many steps as the widths took, the parts sum to them at any tolerance.
        with self._full_precision():
            return self.prior_widths * sum_series(self._transfer, chosen, self.steps)[0]

    def influence(self) -> Tensor:
        """What each prior width [nodes, classes] adds to the sum of all widths."""
        return self.attribution(torch.ones_like(self.unlabelled))

    def query(self, count: int, rule: str = "width", pool: Tensor | None = None, seed: int = 0) -> Tensor:
        """The nodes to label next, best first.

        Args:
            count: How many. A smaller pool is returned whole.
            rule: ``"width"`` takes the largest summed widths. ``"confidence"`` takes the smallest top belief minus
                summed width, each scaled to [0, 1] over the pool.
            pool: A mask or the indices of the candidates, by default ``unlabelled``.
            seed: Breaks ties.
        """
        if rule not in RULES:
            raise unknown_name("rule", rule, RULES)
        if count < 0:
            raise ValueError(f"count must not be negative, not {count}")
        nodes = (self.unlabelled if pool is None else node_mask(pool, self.unlabelled, "pool")).nonzero().flatten()
        if not (len(nodes) and count):
            return nodes[:0]
        scores = self.widths[nodes].sum(1)
        if rule == "confidence":
            scores = unit_range(scores) - unit_range(excess(self.logits[nodes]).amax(1))
        return nodes[largest(scores, min(count, len(nodes)), seed)]

    def graph_scores(self, batch: Tensor | None = None) -> Tensor:
        """Each graph's mean width [graphs]. It is a heuristic, and proves nothing about a network."""
        if batch is not None and batch.shape != self.unlabelled.shape:
            raise InvalidGraphError(f"batch must have shape [{len(self.unlabelled)}], not {list(batch.shape)}")
        return global_mean_pool(self.widths, batch).mean(1)

    @cached_property
    def _transfer(self) -> Transfer:
        return (SharedTransfer if self._coupling.dim() == 2 else PerEdgeTransfer)(self._edges, self._coupling.abs())

    @cached_property
    def _solution(self) -> tuple[Tensor, int]:
        with self._full_precision():
            require_convergence(self._transfer, self._edges.num_nodes, self._max_steps)
            if self._num_layers is not None:
                return sum_series(self._transfer, self.prior_widths, self._num_layers)
            # Tiny widths would pass an absolute tolerance before they had spread.
            tol = self._tol * min(1.0, float(self.prior_widths.sum()))
            return sum_series(self._transfer, self.prior_widths, self._max_steps, tol)

    def _full_precision(self) -> torch.autocast:
        return torch.autocast(self.prior_widths.device.type, enabled=False)
