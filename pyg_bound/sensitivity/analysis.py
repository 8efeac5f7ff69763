"""What ``BoundHook.sensitivity`` returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyg_bound.bounds import Limits
from pyg_bound.bounds.common import default_gamma
from pyg_bound.errors import Fault, InvalidGraphError, UnsupportedModelError, unknown_name
from pyg_bound.lowering import Subject
from pyg_bound.program import Block, Graphs, Program, margins
from pyg_bound.sensitivity import display
from pyg_bound.sensitivity.envelope import Envelope, find_envelope
from pyg_bound.sensitivity.jacobians import block_jacobians, logits_with
from pyg_bound.sensitivity.lowrank import LowRank
from pyg_bound.sensitivity.posterior import Posterior
from pyg_bound.threat import Threat

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class BlockSensitivity:
    """One block's Jacobian ``[classes, parameters]`` and its thin SVD, of rank ``min(classes, parameters)``.

    Attributes:
        directions: V, ``[parameters, rank]``. Where a singular value is 0, its column only completes the basis.
        envelope: (20) for this block as it is stored, or None if the model has no envelope.
    """

    block: Block
    jacobian: Tensor
    singular_values: Tensor
    directions: Tensor
    envelope: float | None

    @property
    def norm(self) -> float:
        return float(self.singular_values[0])

    @property
    def exceeds_envelope(self) -> bool:
        return self.envelope is not None and self.norm > self.envelope * (1 + 1e-9)


class Sensitivity:
    """How one graph's logits respond to each block. It is a diagnosis, and no certificate.

    Attributes:
        blocks: By name, in the order of ``hook.blocks``.
        envelope: None if the norm recursion does not cover the model or the graph; ``absent`` then says why.
    """

    def __init__(self, program: Program, graph: Graphs, envelope: Envelope | str, gamma: float, seed: int) -> None:
        self._program, self._graph, self._seed, self.gamma = program, graph, seed, gamma
        self.envelope = envelope if isinstance(envelope, Envelope) else None
        self.absent = envelope if isinstance(envelope, str) else None
        self.blocks: dict[str, BlockSensitivity] = {}
        jacobians = block_jacobians(program, graph)
        for block in program.blocks:
            _, values, directions = torch.linalg.svd(jacobians[block.name], full_matrices=False)
            limit = self.envelope.clean * self.envelope.rescaling[block.name] if self.envelope else None
            self.blocks[block.name] = BlockSensitivity(block, jacobians[block.name], values, directions.T, limit)

    @property
    def exceeded(self) -> list[str]:
        """The blocks whose measured norm is above the envelope, so that Lemma 2 does not hold for them."""
        return [name for name, block in self.blocks.items() if block.exceeds_envelope]

    def matrices(self, attacked: bool = False) -> dict[str, LowRank]:
        """The sensitivity matrices (21) and (22), or if ``attacked`` those of (26)."""
        envelope = self._required_envelope()
        scale = math.sqrt(envelope.blocks) * (envelope.attacked if attacked else envelope.clean)
        return {name: LowRank(each.directions, scale * envelope.rescaling[name]) for name, each in self.blocks.items()}

    @cached_property
    def posterior(self) -> Posterior:
        mean = {name: self._program.weights[name].clone() for name in self.blocks}
        directions = {name: block.directions for name, block in self.blocks.items()}
        return Posterior(mean, directions, self._required_envelope(), self._program.num_classes, self.gamma, self._seed)

    def logits(self, weights: Mapping[str, Tensor] | None = None) -> Tensor:
        """The graph's logits ``[classes]`` with some blocks replaced, for instance by a draw from the posterior."""
        given = {}
        for name, value in (weights or {}).items():
            if name not in self.blocks:
                raise unknown_name("block", name, self.blocks)
            own = self._program.weights[name]
            if value.shape != own.shape:
                raise ValueError(f"the block {name} has shape {list(own.shape)}, not {list(value.shape)}")
            given[name] = value.to(own)
        return logits_with(self._program, self._graph, given)

    def _required_envelope(self) -> Envelope:
        if self.envelope is None:
            raise ValueError(f"this needs the envelope (20), and there is none: {self.absent}")
        return self.envelope

    def rows(self) -> list[dict[str, Any]]:
        """The table as plain values, with NaN for what needs an envelope that is absent."""
        return [
            {
                "block": name,
                "role": each.block.role,
                "shape": each.block.shape,
                "uses": each.block.uses,
                "singular_values": tuple(each.singular_values.tolist()),
                "measured": each.norm,
                "recursion": self.envelope.slopes[name] if self.envelope else math.nan,
                "envelope": math.nan if each.envelope is None else each.envelope,
                "exceeds_envelope": each.exceeds_envelope,
                "kl": self.posterior.block_kl[name] if self.envelope else math.nan,
                "kl_share": self.posterior.block_kl[name] / self.posterior.kl if self.envelope else math.nan,
            }
            for name, each in self.blocks.items()
        ]

    def to_frame(self) -> "pd.DataFrame":
        """A row per block, indexed by its name."""
        import pandas as pd

        return pd.DataFrame(self.rows()).set_index("block")

    def plot(self) -> "Figure":
        """Each block's singular values against its bounds, beside its share of the KL."""
        return display.plot(self)

    def __str__(self) -> str:
        return display.describe(self)

    __repr__ = __str__


def analyse(
    subject: Subject, graph: Graphs, threat: Threat, limits: Limits, gamma: float | None, seed: int
) -> Sensitivity:
    """Without a ``gamma``, it is the largest power of two at or below the lead of the predicted class."""
    program = subject.program
    if program is None:
        raise UnsupportedModelError([Fault("model", "is a black box, which has no blocks", "leave out blackbox=True")])
    if not program.roles:
        raise ValueError("the model has no weights, so there is no sensitivity to measure")
    if len(graph) != 1:
        raise InvalidGraphError(f"sensitivity is measured on one graph, not on a batch of {len(graph)}; pass batch[i]")
    limits.require(graph)
    logits = subject.checked_logits(graph, threat)
    gamma = gamma or default_gamma(margins(logits, logits.argmax(1))) or 1.0
    return Sensitivity(program, graph, find_envelope(program, graph, threat, limits), gamma, seed)
