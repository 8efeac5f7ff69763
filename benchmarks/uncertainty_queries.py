"""The active-learning study of ``benchmarks.uncertainty``."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import LargestConnectedComponents
from torch_geometric.utils import degree, from_scipy_sparse_matrix, remove_self_loops, to_undirected

from pyg_bound.uncertainty import LinUProp, Uncertainty, dirichlet_prior
from pyg_bound.uncertainty.beliefs import excess
from pyg_bound.uncertainty.edges import Edges
from pyg_bound.uncertainty.ranking import largest, unit_range

MODEL = LinUProp(prior="dirichlet")
ROUNDS = (5, 10, 20)


def spread(values: Sequence[float], digits: int = 1) -> str:
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"


def load(path: Path, connected: bool) -> tuple[Tensor, Tensor]:
    with np.load(path, allow_pickle=False) as stored:
        parts = stored["adj_data"], stored["adj_indices"], stored["adj_indptr"]
        edge_index, _ = from_scipy_sparse_matrix(scipy.sparse.csr_matrix(parts, shape=stored["adj_shape"]))
        labels = torch.from_numpy(stored["labels"]).long()
    graph = Data(y=labels, edge_index=to_undirected(remove_self_loops(edge_index)[0]), num_nodes=len(labels))
    graph = LargestConnectedComponents()(graph) if connected else graph
    return graph.y, graph.edge_index


def entropy(result: Uncertainty, _: Tensor) -> Tensor:
    """c times the entropy's distance below its maximum, negated. The series keeps faint beliefs from tying."""
    x = excess(result.logits)
    return -torch.where(x.abs() < 1e-5, x**2 / 2 - x**3 / 6, (1 + x) * x.log1p() - x).sum(1)


def netconf_doubt(result: Uncertainty, edge_index: Tensor) -> Tensor:
    """Minus NETCONF's certainty, as LinUProp's authors score it: the top count's lead over the mean of the others."""
    edges, classes = Edges(edge_index, None, result.alpha), result.alpha.size(1)
    # The modulation matrix c/(c − 1)·max(M − 1/c, 0) is this multiple of the identity.
    modulation, degrees = classes * MODEL.epsilon, edges.ptr.diff().unsqueeze(1)
    # Counts that all classes share cancel in the lead, and would only drown the faint ones.
    counts = change = result.alpha - 1
    for _ in range(30):
        change = (modulation * (edges @ change) - modulation**2 * degrees * change) / (1 - modulation**2)
        counts = counts + change
    return (counts.sum(1) - classes * counts.amax(1)) / (classes - 1)


#: Each scores every node, and the largest are asked for.
BASELINES: dict[str, Callable[[Uncertainty, Tensor], Tensor]] = {
    "random": lambda result, _: torch.zeros(len(result.alpha)),
    "unpropagated widths": lambda result, _: result.prior_widths.sum(1),
    "least confidence": lambda result, _: -excess(result.logits).amax(1),
    "entropy": entropy,
    "NETCONF certainty": netconf_doubt,
    "highest degree": lambda result, edge_index: degree(edge_index[0], len(result.alpha)),
}
OURS = {"LinUProp, width": "width", "LinUProp, confidence": "confidence"}


def accuracies(labels: Tensor, edge_index: Tensor, method: str, seed: int) -> list[float]:
    """Percent of 1,000 held-out nodes that belief propagation gets right after each of ``ROUNDS``."""
    generator, classes = torch.Generator().manual_seed(seed), int(labels.max()) + 1
    test, rest = torch.randperm(len(labels), generator=generator).tensor_split([1000])
    known = torch.cat([rest[labels[rest] == label][:2] for label in range(classes)])
    # Sorted as in `query`, so that every method draws the same lots.
    pool, alpha = rest[~torch.isin(rest, known)].sort().values, dirichlet_prior(labels, known).double()
    result, scores = MODEL.analyse(alpha, edge_index), []
    for done in range(1, ROUNDS[-1] + 1):
        lots = int(torch.randint(2**31, (), generator=generator))
        if method in OURS:
            asked = result.query(classes, OURS[method], pool, lots)
        else:
            parts = [BASELINES[name](result, edge_index)[pool] for name in method.split(" + ")]
            asked = pool[largest(parts[0] if len(parts) == 1 else sum(map(unit_range, parts)), classes, lots)]
        alpha[asked, labels[asked]] += 1
        result, pool = MODEL.analyse(alpha, edge_index), pool[~torch.isin(pool, asked)]
        if done in ROUNDS:
            # A node that no label reaches ties in every class, and earns what a random guess would.
            top = result.logits[test] == result.logits[test].amax(1, keepdim=True)
            scores.append(100 * float((top[torch.arange(len(test)), labels[test]] / top.sum(1)).mean()))
    return scores


def active_learning(root: Path, connected: bool, seeds: int = 10) -> Iterator[dict[str, Any]]:
    graphs = {name: load(root / f"{name.lower()}.npz", connected) for name in ("Cora", "Citeseer")}
    for method in (*OURS, *BASELINES, "highest degree + least confidence"):
        row = {"largest component" if connected else "whole graph": method}
        for name, graph in graphs.items():
            columns = zip(*(accuracies(*graph, method, seed) for seed in range(seeds)), strict=True)
            row |= {f"{name}, {done}": spread(column) for done, column in zip(ROUNDS, columns, strict=True)}
        yield row
