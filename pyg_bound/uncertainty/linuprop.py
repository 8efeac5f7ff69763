"""The module that users call."""

import torch
from torch import Tensor, nn
from torch_geometric.typing import Adj

from pyg_bound.errors import InvalidGraphError, unknown_name
from pyg_bound.uncertainty.analysis import Uncertainty
from pyg_bound.uncertainty.coupling import read_coupling
from pyg_bound.uncertainty.edges import Edges
from pyg_bound.uncertainty.priors import dirichlet_prior, dirichlet_widths, node_mask, read_rows

PRIORS = ("labels", "dirichlet", "widths")


class LinUProp(nn.Module):
    """Propagates uncertainty over a graph, as PyG's ``LabelPropagation`` propagates labels.

    From *Linear Uncertainty Quantification of Graphical Model Inference* (NeurIPS 2024). With prior widths E,
    compatibility M and H = |M − 1/c|, it iterates B ← E + A·B·H + D·B·H².

    Args:
        num_layers: A fixed number of steps. By default it runs until the widths settle.
        epsilon: Sets the default compatibility, 1/c − ε + cε·I. Negative values make neighbours differ.
        prior: What ``y`` holds: ``"labels"``, ``"dirichlet"`` parameters or interval ``"widths"``.
        num_classes: By default it is read from ``y``.
        tol: The ℓ1 change at which the widths have settled.
        max_steps: The steps after which an iteration that has not settled raises ``ConvergenceError``.
    """

    def __init__(
        self,
        num_layers: int | None = None,
        epsilon: float = 0.001,
        *,
        prior: str = "labels",
        num_classes: int | None = None,
        tol: float = 1e-4,
        max_steps: int = 10_000,
    ) -> None:
        super().__init__()
        if prior not in PRIORS:
            raise unknown_name("prior", prior, PRIORS)
        if num_layers is not None and not (isinstance(num_layers, int) and num_layers >= 0):
            raise ValueError(f"num_layers must be None or an integer from 0, not {num_layers}")
        if not (tol > 0 and max_steps > 0):
            raise ValueError(f"tol and max_steps must be positive, not {tol} and {max_steps}")
        self.num_layers, self.epsilon, self.prior = num_layers, epsilon, prior
        self.num_classes, self.tol, self.max_steps = num_classes, tol, max_steps

    def forward(
        self,
        y: Tensor,
        edge_index: Adj,
        mask: Tensor | None = None,
        edge_weight: Tensor | None = None,
        compatibility: Tensor | None = None,
    ) -> Tensor:
        """The width of each node's belief in each class [nodes, classes].

        Args:
            y: Labels [nodes], or a table [nodes, classes] of what ``prior`` names.
            edge_index: An undirected graph, as indices or as a sparse adjacency. Self-loops are ignored.
            mask: A mask or the indices of the nodes whose ``y`` counts. The others get a flat Dirichlet prior.
            edge_weight: Multiplies each edge's M − 1/c.
            compatibility: M, symmetric and doubly stochastic: [classes, classes] or [edges, classes, classes].

        Raises:
            ConvergenceError: The coupling is too strong for this graph.
        """
        return self.analyse(y, edge_index, mask, edge_weight, compatibility).widths

    def analyse(
        self,
        y: Tensor,
        edge_index: Adj,
        mask: Tensor | None = None,
        edge_weight: Tensor | None = None,
        compatibility: Tensor | None = None,
    ) -> Uncertainty:
        """Takes the arguments of ``forward``, and gives attributions, beliefs and queries as well as the widths."""
        if not isinstance(y, Tensor):
            raise TypeError(f"y must be a tensor, not {type(y).__name__}")
        widths, alpha, unlabelled = self._read_prior(y, mask)
        edges = Edges(edge_index, edge_weight, widths)
        coupling = read_coupling(compatibility, self.epsilon, edges, widths)
        return Uncertainty(widths, alpha, unlabelled, edges, coupling, self.num_layers, self.tol, self.max_steps)

    def _read_prior(self, y: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
        if self.prior == "labels":
            alpha = dirichlet_prior(y, mask, self.num_classes)
            return dirichlet_widths(alpha), alpha, alpha.amax(1) == 1
        rows = read_rows(y, mask, 1.0, f"y, with prior={self.prior!r},", self.num_classes)
        outside = y.new_ones(len(y), dtype=torch.bool) if mask is None else ~node_mask(mask, y, "mask")
        if self.prior == "dirichlet":
            if not bool((rows > 0).all()):
                raise InvalidGraphError("Dirichlet parameters must be positive")
            return dirichlet_widths(rows), rows, outside
        if mask is not None:
            rows[outside] = dirichlet_widths(rows.new_ones(rows.size(1)))
        return rows, None, outside

    def extra_repr(self) -> str:
        return f"num_layers={self.num_layers}, epsilon={self.epsilon}, prior={self.prior!r}"
