"""What ``ranking_thickness`` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch_geometric.explain import Explanation

if TYPE_CHECKING:
    import pandas as pd


class Stability(NamedTuple):
    """One value for each graph, and NaN for a graph with at most k items.

    Attributes:
        precision: The share of the top-k set that stays on top, at the worst point found.
        thickness: Θ, the mean lead of an item in the set over one outside it, on the way to the points found.
        order: The share of those pairs that are in order on the way. Unlike Θ it ignores the scale of the logits.
    """

    precision: Tensor
    thickness: Tensor
    order: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class RankingThickness:
    """How a top-k saliency fared under attack. A stronger attack may do worse, so this is no certificate.

    Attributes:
        clean: Without a perturbation. Its thickness is the gap, and its precision is below 1 where rank k is tied.
        by_attack: Under each attack, by name.
        explanation: The clean graphs with their saliency as the mask.
        attacked: The worst graphs found, with theirs. Edges carry their weights in ``edge_scale``.
    """

    k: int
    eps: float
    over: str
    clean: Stability
    by_attack: Mapping[str, Stability]
    explanation: Explanation
    attacked: Explanation

    @property
    def worst(self) -> Stability:
        """Each graph's least figures over the attacks."""
        return Stability(*(torch.stack(each).amin(0) for each in zip(*self.by_attack.values(), strict=True)))

    @property
    def precision(self) -> Tensor:
        return self.worst.precision

    @property
    def thickness(self) -> Tensor:
        return self.worst.thickness

    @property
    def order(self) -> Tensor:
        return self.worst.order

    def to_frame(self) -> "pd.DataFrame":
        """A row per graph, with the worst figures and the precision under each attack."""
        import pandas as pd

        each = {f"precision_{name}": found.precision for name, found in self.by_attack.items()}
        columns = {**self.worst._asdict(), "gap": self.clean.thickness, **each}
        return pd.DataFrame({name: values.tolist() for name, values in columns.items()})

    def __repr__(self) -> str:
        rows = [("no attack", self.clean), *self.by_attack.items(), ("worst", self.worst)]
        width, left_out = max(len(name) for name, _ in rows), int(self.precision.isnan().sum())
        lines = [
            f"Top {self.k} {self.over} of {len(self.precision) - left_out} graph(s), within eps = {self.eps:g}",
            f"{'':{width}}  precision  thickness   order",
        ]
        for name, found in rows:
            precision, thickness, order = (float(values.nanmean()) for values in found)
            lines.append(f"{name:{width}}  {precision:9.1%}  {thickness:9.3g}  {order:6.1%}")
        if left_out:
            lines.append(f"Left out: {left_out} graph(s) with at most {self.k} {self.over}.")
        return "\n".join([*lines, "These are the results of attacks, and no certificate."])
