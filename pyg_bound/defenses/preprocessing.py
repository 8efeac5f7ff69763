"""Defenses that change the graph before the model sees it."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

from pyg_bound.attacks.deeprobust.loader import load, quietly
from pyg_bound.defenses.base import Defense, register_defense
from pyg_bound.defenses.wrapper import Wrapper
from pyg_bound.errors import InvalidGraphError
from pyg_bound.models import Certifiable
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.parts import ANY_BUDGET
from pyg_bound.program.segments import take
from pyg_bound.threat import Threat
from pyg_bound.verification.own_proof import Verify

#: The SVD is dense, so larger graphs are refused.
MAX_SVD_NODES = 2_000


class Preprocessed(Wrapper):
    def preprocess(self, graphs: Graphs) -> Graphs:
        raise NotImplementedError

    def inner_budget(self, eps: float, budget: int) -> int:
        """The most flips by which the threat can change the preprocessed graph."""
        raise NotImplementedError

    def classify(self, graphs: Graphs) -> Tensor:
        return super().classify(self.preprocess(graphs))

    def prove_margins(self, graphs: Graphs, eps: float, budget: int, verify: Verify) -> Tensor:
        processed, inner = self.preprocess(graphs.without_attributes()), self.inner_budget(eps, budget)
        # Flips of the preprocessed graph yield simple graphs only, and so cannot stand for any others.
        index = (graphs.is_simple | (inner == 0)).nonzero()[:, 0]
        bounds = super().prove_margins(graphs, eps, budget, verify)
        return (
            bounds.index_copy(0, index, verify(self.base, processed.select(index), eps, inner))
            if len(index)
            else bounds
        )


class WithoutEdges(Preprocessed):
    enumerable = False

    def preprocess(self, graphs: Graphs) -> Graphs:
        return graphs.with_edges(graphs.edge_index[:, :0])

    def inner_budget(self, eps: float, budget: int) -> int:
        return 0


class JaccardFiltered(Preprocessed):
    """Drops the edges whose ends have a Jaccard similarity below ``threshold``, by DeepRobust's code."""

    def __init__(self, base: nn.Module, threshold: float = 0.01) -> None:
        super().__init__(base)
        self.threshold = threshold

    def preprocess(self, graphs: Graphs) -> Graphs:
        # Only which features are non-zero matters, so DeepRobust is asked once for each pair of such sets.
        supports, kind = (graphs.features != 0).to(torch.int8).unique(dim=0, return_inverse=True)
        low, high = kind[graphs.edge_index].sort(0).values
        keys, pair = (low * len(supports) + high).unique(return_inverse=True)
        low, high = (keys // len(supports)).cpu().numpy(), (keys % len(supports)).cpu().numpy()
        # Equal sets are always similar enough, and two empty ones would make DeepRobust divide by zero.
        asked = scipy.sparse.csr_matrix(((low != high) * 1.0, (low, high)), shape=(len(supports),) * 2)
        asked.eliminate_zeros()
        settings = SimpleNamespace(threshold=self.threshold, binary_feature=True)
        jaccard = load("graph.defense.gcn_preprocess").GCNJaccard
        with quietly():
            kept = jaccard.drop_dissimilar_edges(settings, supports.cpu().numpy(), asked).tocoo()
        survivors = kept.row[kept.data != 0].astype(np.int64) * len(supports) + kept.col[kept.data != 0]
        similar = torch.from_numpy(np.isin(keys.cpu().numpy(), survivors) | (low == high))
        return graphs.keeping_edges(take(similar.to(graphs.device), pair))

    def inner_budget(self, eps: float, budget: int) -> int:
        # The least move can make any feature non-zero, and so keep or drop any edge.
        return ANY_BUDGET if eps else budget


class LowRank(Preprocessed):
    """Keeps the pairs that exceed ½ in DeepRobust's truncated SVD of each adjacency. Self-loops stay."""

    def __init__(self, base: nn.Module, rank: int = 10) -> None:
        super().__init__(base)
        self.rank = rank

    def preprocess(self, graphs: Graphs) -> Graphs:
        if (largest := int(graphs.sizes.max())) > MAX_SVD_NODES:
            raise InvalidGraphError(f"the svd defense takes graphs of up to {MAX_SVD_NODES} nodes, not {largest}")
        truncate = load("graph.defense.gcn_preprocess").GCNSVD.truncatedSVD
        ptr, edge_ptr, found = graphs.ptr.tolist(), graphs.edge_ptr.tolist(), []
        edges = graphs.edge_index.cpu().numpy()
        for graph, start in enumerate(ptr[:-1]):
            adjacency = np.zeros((ptr[graph + 1] - start,) * 2)
            adjacency[tuple(edges[:, edge_ptr[graph] : edge_ptr[graph + 1]] - start)] = 1
            smoothed = truncate(None, adjacency, self.rank)
            # Just above ½, which symmetric graphs reach exactly and rounding would then decide.
            kept = (smoothed + smoothed.T) / 2 > 0.5 + 1e-6
            np.fill_diagonal(kept, adjacency.diagonal())
            found.append(np.stack(kept.nonzero()) + start)
        return graphs.with_edges(torch.from_numpy(np.concatenate(found, axis=1)).to(graphs.device))

    def inner_budget(self, eps: float, budget: int) -> int:
        return ANY_BUDGET if budget else 0


@dataclass
class _Preprocessing(Defense):
    def fit(self, model: nn.Module, graphs: Graphs, threat: Threat, progress: bool) -> None:
        if isinstance(model, Preprocessed):
            graphs, model = model.preprocess(graphs.without_attributes()), model.base
        super().fit(model, graphs, threat, progress)


@register_defense
@dataclass
class StructureBlind(_Preprocessing):
    """A model on node features alone. No flip hurts it, so a structure defense has to beat it."""

    name = "structure-blind"
    ignores_threat = True
    anneal: bool = True

    def architecture(self, graphs: Graphs, classes: int, threat: Threat) -> nn.Module:
        return Certifiable(graphs.features.size(1), classes, depth=0)

    def wrap(self, model: nn.Module, threat: Threat) -> nn.Module:
        is_blind = isinstance(model, Certifiable) and not model.convs and not model.smoothing
        return model if is_blind else WithoutEdges(model)


@register_defense
@dataclass
class Jaccard(_Preprocessing):
    """Wu et al. 2019. With one-hot features it drops every edge between unlike nodes."""

    name = "jaccard"
    ignores_threat = True
    threshold: float = 0.01

    def wrap(self, model: nn.Module, threat: Threat) -> nn.Module:
        return JaccardFiltered(model, self.threshold)


@register_defense
@dataclass
class SVD(_Preprocessing):
    """Entezari et al. 2020."""

    name = "svd"
    ignores_threat = True
    rank: int = 10

    def wrap(self, model: nn.Module, threat: Threat) -> nn.Module:
        return LowRank(model, self.rank)
