"""Edge-hash voting, and its joint certificate."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyg_bound.attacks.seeding import mix
from pyg_bound.defenses.base import register_defense
from pyg_bound.defenses.robust import Certified
from pyg_bound.defenses.wrapper import Wrapper
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import margins
from pyg_bound.threat import Threat
from pyg_bound.verification.own_proof import Verify


class VotingClassifier(Wrapper):
    """Edge-hash voting (GNNCert, Xia et al. 2024): the logits are the hard votes of ``base`` on subgraphs.

    A fixed hash of its two node indices within the graph sends each edge to one of the subgraphs, each of
    which has all nodes. A flip therefore touches one vote.
    """

    enumerable = False

    def __init__(self, base: nn.Module, subgraphs: int) -> None:
        super().__init__(base)
        if subgraphs < 1:
            raise ValueError(f"subgraphs must be at least 1, not {subgraphs}")
        self.subgraphs = subgraphs

    def subgraph(self, graphs: Graphs, chosen: Tensor) -> Graphs:
        """For each graph g its subgraph ``chosen[g]``."""
        low, high = graphs.local_index[graphs.edge_index].sort(0).values
        home = mix(mix(low, 0), high) % self.subgraphs
        return graphs.keeping_edges(home == chosen[graphs.batch[graphs.edge_index[0]]])

    def _ballots(self, graphs: Graphs) -> tuple[Graphs, Tensor]:
        copies = graphs.select(graphs.indices.repeat_interleave(self.subgraphs))
        copies = self.subgraph(copies, copies.indices % self.subgraphs)
        scores = super().classify(copies).reshape(len(copies), -1)
        if scores.size(1) < 2:
            raise ValueError("voting needs a base model with one output for each class")
        return copies, scores

    def classify(self, graphs: Graphs) -> Tensor:
        scores = self._ballots(graphs)[1]
        soft = scores.softmax(1)
        # The second term is zero, and gives attacks the gradient of the soft votes.
        votes = F.one_hot(scores.argmax(1), scores.size(1)) + (soft - soft.detach())
        return votes.view(len(graphs), self.subgraphs, -1).sum(1)

    def prove_margins(self, graphs: Graphs, eps: float, budget: int, verify: Verify) -> Tensor:
        copies, scores = self._ballots(graphs.without_attributes())
        cast = scores.argmax(1)
        firm = verify(self.base, copies.with_y(cast), eps, 0) > 0
        firm_votes = (F.one_hot(cast, scores.size(1)) * firm[:, None]).view(len(graphs), self.subgraphs, -1).sum(1)
        # A vote that is not proved firm may go to the best rival, and so may each vote that a flip touches.
        loose = self.subgraphs - firm_votes.sum(1)
        return margins(firm_votes.double(), graphs.y) - loose - 2 * min(budget, self.subgraphs)


@register_defense
@dataclass
class Voting(Certified):
    """Trains the base model on random subgraphs, with the certified loss for the features.

    Args:
        subgraphs: By default ``4 · flips + 3``, for 2 flips if the threat gives no count.
    """

    name = "voting"
    depth: int | None = 1
    subgraphs: int | None = None

    def wrap(self, model: nn.Module, threat: Threat) -> nn.Module:
        return VotingClassifier(model, self.subgraphs or 4 * (threat.flips if isinstance(threat.flips, int) else 2) + 3)

    def fit(self, model: nn.Module, graphs: Graphs, threat: Threat, progress: bool) -> None:
        assert isinstance(model, VotingClassifier)
        loss = self.loss(model.base, replace(threat, flips=0), len(graphs))

        def on_subgraphs(batch: Graphs, strength: float) -> Tensor:
            return loss.on(model.subgraph(batch, torch.randint_like(batch.y, model.subgraphs)), strength)

        self.descend(model.parameters(), on_subgraphs, graphs.without_attributes(), progress)
