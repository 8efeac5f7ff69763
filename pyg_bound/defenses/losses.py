"""Training losses. Each is built once around a model, then called on batches in any training loop."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_bound.attacks import PGD, Attack, Greedy, Rewire, Task
from pyg_bound.attacks.base import resolve_attacks
from pyg_bound.attacks.learned.understudy import with_understudies
from pyg_bound.bounds import Extent, Limits
from pyg_bound.bounds.spectral import complexity_term
from pyg_bound.defenses.live import LiveModel
from pyg_bound.errors import Fault, UnsupportedModelError
from pyg_bound.intake import UNLABELLED, read_graphs, refuse_graphs
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.norms import Drift, obstacle
from pyg_bound.program.parts import budgets, parts
from pyg_bound.threat import Threat
from pyg_bound.verification.differentiable import training_bounds


def cross_entropy(leads: Tensor) -> Tensor:
    """Of the true class's leads over its rivals, ``[graphs, rivals]``."""
    return F.pad(-leads, (1, 0)).logsumexp(1).mean()


def softened_error(leads: Tensor) -> Tensor:
    return 1 - F.pad(-leads, (1, 0)).softmax(1)[:, 0].mean()


def with_random_flips(graphs: Graphs, rate: float) -> Graphs:
    """Toggles about ``rate`` pairs of each graph, half of them edges and half any pair."""
    draws = math.ceil(rate)
    owner = graphs.indices.repeat(draws)
    start, size = graphs.ptr[owner], graphs.sizes[owner]
    pairs = start + (torch.rand(2, len(owner), device=graphs.device) * size).long().minimum(size - 1)
    pairs = pairs[:, torch.rand(len(owner), device=graphs.device) < rate / draws / 2]
    edge_owner = graphs.batch[graphs.edge_index[0]]
    cut = torch.rand(len(edge_owner), device=graphs.device) * graphs.edge_ptr.diff()[edge_owner] < rate / 2
    pairs = torch.cat([pairs, graphs.edge_index[:, cut]], 1).sort(0).values
    keys = (pairs[0] * graphs.num_nodes + pairs[1])[pairs[0] != pairs[1]].unique()
    return graphs.toggled(keys // graphs.num_nodes, keys % graphs.num_nodes)


class Loss:
    """Cross-entropy on the clean graphs."""

    def __init__(self, model: nn.Module, threat: Threat | None = None) -> None:
        self.threat = threat or Threat()
        self.live = LiveModel(model, self.threat)

    def __call__(self, batch: Data, strength: float = 1.0) -> Tensor:
        """The mean loss. Raising ``strength`` from 0 to 1 early in training eases the model into the threat."""
        weight = next(self.live.model.parameters())
        graphs = read_graphs(batch, self.threat, weight.device, weight.dtype)
        refuse_graphs(graphs.y == UNLABELLED, "has no label y, which training needs")
        return self.on(graphs, strength)

    def on(self, graphs: Graphs, strength: float) -> Tensor:
        return F.cross_entropy(self.live.logits(graphs), graphs.y)


class DropEdgeLoss(Loss):
    """Cross-entropy with each undirected edge dropped with probability ``rate`` (Rong et al. 2020)."""

    def __init__(self, model: nn.Module, rate: float = 0.2) -> None:
        super().__init__(model)
        self.rate = rate

    def on(self, graphs: Graphs, strength: float) -> Tensor:
        low, high = graphs.edge_index.sort(0).values
        pairs, pair = (low * graphs.num_nodes + high).unique(return_inverse=True)
        kept = (torch.rand(len(pairs), device=graphs.device) >= self.rate)[pair]
        return super().on(graphs.keeping_edges(kept), strength)


class AdversarialLoss(Loss):
    """Cross-entropy on attacked graphs, mixed with a ``clean_share`` of that on the clean ones.

    By default edges are attacked greedily and then features by PGD, as far as the threat allows each.
    """

    def __init__(
        self, model: nn.Module, threat: Threat, attacks: Iterable[str | Attack] | None = None, clean_share: float = 0.2
    ) -> None:
        super().__init__(model, threat)
        structure = Rewire(stars=2, flips=0) if threat.flips == "any" else Greedy(candidates=12, stop_early=False)
        attacks = [structure, PGD(steps=3)] if attacks is None else attacks
        self.attacks = resolve_attacks(with_understudies(attacks)) or []
        self.clean_share = clean_share

    def attacked(self, graphs: Graphs, strength: float) -> Graphs:
        changes, eps = [], self.threat.eps * strength
        with torch.no_grad():
            subject = self.live.subject(graphs)
            for index, budget in parts(graphs, budgets(graphs, self.threat), self.threat, None):
                part = graphs.select(index)
                task = Task(subject, part, part, eps, budget, torch.randint_like(part.y, 2**62))
                for attack in self.attacks:
                    if attack.applies(eps, budget > 0):
                        task = task.starting_from(attack.perturb(task))
                changes.append((index, task.worst))
        attacked = graphs.replaced_all(changes)
        return attacked if attacked.x is None else attacked.with_x(attacked.x.to(graphs.features.dtype))

    def on(self, graphs: Graphs, strength: float) -> Tensor:
        share = strength * (1 - self.clean_share)
        return torch.lerp(super().on(graphs, strength), super().on(self.attacked(graphs, strength), strength), share)


class CertifiedLoss(Loss):
    """A loss on the verifier's own lower bounds, mixed with a ``clean_share`` of the clean cross-entropy.

    Args:
        flips: ``"relaxed"`` trains on the relaxation of all flip sets. ``"worst"`` trains on the feature
            bound of the worst flips that a greedy attack finds, which suits an exact search.
        bounded: Use a softened 0-1 error in place of the cross-entropy, so that graphs which no model could
            make robust stop pulling the model toward ignoring its input.
        sampled_flips: Under a structure threat, the cross-entropy sees about this many random flips per graph.
    """

    def __init__(
        self,
        model: nn.Module,
        threat: Threat,
        clean_share: float = 0.1,
        flips: str = "relaxed",
        bounded: bool = False,
        sampled_flips: float = 0.0,
    ) -> None:
        super().__init__(model, threat)
        if flips not in ("relaxed", "worst"):
            raise ValueError(f"flips must be 'relaxed' or 'worst', not {flips!r}")
        self.clean_share, self.flips, self.bounded, self.sampled_flips = clean_share, flips, bounded, sampled_flips

    @cached_property
    def _adversary(self) -> AdversarialLoss:
        adversary = AdversarialLoss(self.live.model, replace(self.threat, eps=0.0))
        adversary.live = self.live
        return adversary

    def on(self, graphs: Graphs, strength: float) -> Tensor:
        # The model's own pass comes first, so that BatchNorm's statistics follow the data.
        sampled = self.threat.flips and self.sampled_flips
        logits = self.live.logits(with_random_flips(graphs, self.sampled_flips) if sampled else graphs)
        if not strength:
            return F.cross_entropy(logits, graphs.y)
        program = self.live.program(graphs)
        threat, attacked = replace(self.threat, eps=self.threat.eps * strength), graphs
        if threat.flips and program.reads_edges and (self.flips == "worst" or program.has_edge_values):
            threat, attacked = replace(threat, flips=0), self._adversary.attacked(graphs, strength)
        leads = training_bounds(program, attacked, threat)
        if self.threat.flips and program.reads_edges:
            unflipped = training_bounds(program, graphs, replace(threat, flips=0))
            leads = torch.lerp(unflipped, leads.minimum(unflipped), strength)
        verified = 2 * softened_error(2 * leads) if self.bounded else cross_entropy(leads)
        return torch.lerp(verified, F.cross_entropy(logits, graphs.y), self.clean_share)


class SpectralLoss(Loss):
    """Cross-entropy plus ``weight`` times the ``spectral`` bound's complexity term at γ = 1.

    Args:
        num_graphs: The size of the training set, the bound's m.
    """

    def __init__(self, model: nn.Module, threat: Threat, num_graphs: int, weight: float = 0.1) -> None:
        super().__init__(model, threat)
        self.num_graphs, self.weight, self._extent = num_graphs, weight, Extent()

    def on(self, graphs: Graphs, strength: float) -> Tensor:
        loss, program = super().on(graphs, strength), self.live.program(graphs)
        if reason := obstacle(program):
            raise UnsupportedModelError([Fault("model", f"has no spectral bound: {reason}", "use another defense")])
        self._extent |= Extent.of(graphs, budgets(graphs, self.threat), None)
        drift = Drift(program, self._extent.population(Limits(), self.threat))
        return loss + strength * self.weight * complexity_term(drift, self.num_graphs).to(loss)
