"""The limits on graphs that the training-set bounds need: declared by the user, or read off the sample."""

import math
from dataclasses import astuple, dataclass, fields
from numbers import Real

import torch
from torch import Tensor

from pyg_bound.errors import InvalidGraphError
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.norms import Population
from pyg_bound.program.program import Program
from pyg_bound.program.segments import segment_sum, take
from pyg_bound.program.wiring import Edges
from pyg_bound.threat import Threat


@dataclass(frozen=True)
class Limits:
    """What is known to hold for every graph that the model will meet, before any attack.

    A limit left out is read off the sample, which adds a small tail term to ``spectral``.

    Args:
        feature_norm: The largest ℓ2 norm of a feature row, the paper's B.
        num_nodes: The most nodes in a graph.
        degree: The largest in- or out-degree, counting repeated edges and self-loops.
    """

    feature_norm: float | None = None
    num_nodes: int | None = None
    degree: int | None = None

    def __post_init__(self) -> None:
        for field, limit in zip(fields(self), astuple(self), strict=True):
            if limit is not None and not (isinstance(limit, float | Real) and 0 <= float(limit) < math.inf):
                raise ValueError(f"the limit {field.name} must be a finite number and not negative, not {limit!r}")

    def require(self, graphs: Graphs) -> None:
        if self == Limits():
            return
        measures = {
            "feature_norm": _row_norms(graphs),
            "num_nodes": take(graphs.sizes, graphs.batch),
            "degree": _degrees(graphs),
        }
        for name, found in measures.items():
            if (limit := getattr(self, name)) is not None and bool((found > limit).any()):
                node = found.argmax()
                cause = f"has {name} {found[node].item()}, above the declared limit of {limit}"
                raise InvalidGraphError(f"graph {int(graphs.batch[node])} of this batch {cause}")


def _row_norms(graphs: Graphs) -> Tensor:
    return graphs.batch.double() * 0 if graphs.x is None else torch.linalg.vector_norm(graphs.x.double(), dim=1)


def _degrees(graphs: Graphs) -> Tensor:
    return torch.maximum(*(torch.bincount(end, minlength=graphs.num_nodes) for end in graphs.edge_index))


@dataclass(frozen=True)
class Extent:
    """The largest values in a sample.

    Attributes:
        attacked_degree: The largest degree that the threat can bring about.
        irregularity: A kind of edge in the sample for which the norm recursion fails.
    """

    feature_norm: float = 0.0
    num_nodes: int = 0
    attacked_degree: int = 0
    irregularity: str = ""

    @staticmethod
    def of(graphs: Graphs, budgets: Tensor, program: Program | None) -> "Extent":
        degree = _degrees(graphs)
        if bool(budgets.any()):
            room = take(graphs.sizes, graphs.batch) - 1 - graphs.degree
            degree = degree + take(budgets, graphs.batch).minimum(room)
        irregularity = "" if program is None else _irregularity(graphs, program)
        return Extent(float(_row_norms(graphs).max()), int(graphs.sizes.max()), int(degree.max()), irregularity)

    def __or__(self, other: "Extent") -> "Extent":
        return Extent(*map(max, astuple(self), astuple(other)))

    def population(self, limits: Limits, threat: Threat) -> Population:
        norm = self.feature_norm if limits.feature_norm is None else limits.feature_norm
        nodes = self.num_nodes if limits.num_nodes is None else int(limits.num_nodes)
        degree = self.attacked_degree
        if limits.degree is not None:
            budget = threat.budget(nodes, nodes * int(limits.degree) // 2)
            degree = min(int(limits.degree) + budget, nodes) if budget else int(limits.degree)
        return Population(norm + threat.eps, nodes, degree)


def _irregularity(graphs: Graphs, program: Program) -> str:
    for wiring in dict.fromkeys(op.wiring for op in program.wired_ops if op.wiring.kind == "neighbours"):
        if wiring.is_normalised:
            source, target, weight, _ = Edges(weight=wiring.edges.weight).resolve(graphs, torch.float64)
            keys = torch.cat([source * graphs.num_nodes + target, target * graphs.num_nodes + source])
            pairs, pair = keys.unique(return_inverse=True)
            imbalance = segment_sum(torch.cat([weight, -weight]), pair, len(pairs))
            if bool(imbalance.any()) or not bool((weight >= 0).all()) or wiring.edges.loop_weight < 0:
                return "the sample has directed edges or negative weights, under which normalisation can amplify"
            continue
        for edges in (wiring.edges, *(factor.edges for factor in wiring.source + wiring.target)):
            if edges.weight is not None and not bool((edges.resolve(graphs, torch.float64)[2] == 1).all()):
                return "the sample has edge weights other than 1 in a layer that does not normalise them"
    return ""
