"""How a model that cannot be lowered as a whole brings a proof of its own."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from torch import Tensor, nn

from pyg_bound.program.graphs import Graphs

#: ``verify(module, graphs, eps, budget)``: proved lower bounds on a submodule's margins for ``graphs.y``.
Verify = Callable[[nn.Module, Graphs, float, int], Tensor]


@runtime_checkable
class BringsProof(Protocol):
    """A wrapper whose robustness follows from that of the model inside it. Attacks see it as a black box.

    Attributes:
        enumerable: Where its proof fails at ε = 0, trying every flip set is cheap enough to be worth it.
    """

    enumerable: bool

    def prove_margins(self, graphs: Graphs, eps: float, budget: int, verify: Verify) -> Tensor:
        """A lower bound on each graph's margin for ``graphs.y``, with −inf where there is none."""
