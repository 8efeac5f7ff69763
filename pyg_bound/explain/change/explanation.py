"""The result of explaining a change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from pyg_bound.explain.change import display
from pyg_bound.explain.change.selection import EdgeSelection, Selector
from pyg_bound.modes import own_modes
from pyg_bound.randomness import private_randomness

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class ChangeExplanation:
    """``contributions.sum(0) + feature_share + node_share + residual`` is ``logits_after − logits_before``.

    Attributes:
        edges: The changed edges in rising order, ``[2, changed]``. Unless ``directed``, each is listed once.
        added, removed: Masks over them. An edge that is neither has other attributes, or more or fewer copies.
        contributions: ``[changed, classes]``, in float64 like all logits here.
        feature_share, node_share: What changed features contribute, and nodes that only one version has.
        method: ``paths``, ``gradients`` or ``orders``.
        selection: The few edges that carry the change.
        node: The node whose prediction this is, or None for the graph's.
        unchanged_edges: The rest of the graph, for drawing.
        selector: What :meth:`select` needs, with a copy of the model as it was.
    """

    edges: Tensor
    added: Tensor
    removed: Tensor
    contributions: Tensor
    feature_share: Tensor
    node_share: Tensor
    logits_before: Tensor
    logits_after: Tensor
    method: str
    selection: EdgeSelection
    node: int | None
    directed: bool
    unchanged_edges: Tensor
    num_nodes: int
    selector: Selector

    @property
    def residual(self) -> Tensor:
        """The part of the change that nothing accounts for: rounding, or the error of integrated gradients."""
        explained = self.contributions.sum(0) + self.feature_share + self.node_share
        return self.logits_after - self.logits_before - explained

    @property
    def selected_edges(self) -> Tensor:
        return self.selection.edges

    @property
    def contrast(self) -> tuple[int, int]:
        """The new and the old class or, if they are one, those that gained and lost most probability."""
        new, old = int(self.logits_after.argmax()), int(self.logits_before.argmax())
        order = (self.logits_after.softmax(0) - self.logits_before.softmax(0)).argsort()
        return (new, old) if new != old else (int(order[-1]), int(order[0]))

    @property
    def effects(self) -> Tensor:
        """How far each changed edge moves the first class of ``contrast`` ahead of the second."""
        return self.contributions[:, self.contrast[0]] - self.contributions[:, self.contrast[1]]

    @property
    def kinds(self) -> list[str]:
        return [("altered", "added", "removed")[code] for code in (self.added + 2 * self.removed).tolist()]

    def select(self, size: int, goal: str = "both", swaps: str = "model") -> EdgeSelection:
        """Another selection from the same contributions, with the settings of :func:`explain_change`."""
        with own_modes(), private_randomness():
            return self.selector.select(size, goal, swaps)

    def to_frame(self) -> "DataFrame":
        """A row for each changed edge."""
        import pandas as pd

        source, target = self.edges.tolist()
        frame = pd.DataFrame({"source": source, "target": target, "change": self.kinds})
        classes = {f"class_{index}": column for index, column in enumerate(self.contributions.T.tolist())}
        return frame.assign(selected=frame.index.isin(self.selection.index.tolist()), **classes)

    def plot(self, labels: Sequence[Any] | None = None, pos: Tensor | None = None) -> "Figure":
        """The graph with its changed edges, beside their effects. ``labels`` and ``pos`` have a row for each node."""
        from pyg_bound.explain.change.drawing import draw

        return draw(self, labels, pos)

    def __repr__(self) -> str:
        return display.describe(self)
