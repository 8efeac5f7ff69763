"""The saliency of a user's model, and how its top k stands up to attack."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.explain import Explanation

from pyg_bound.attacks.base import Attack, Task
from pyg_bound.attacks.seeding import content_seeds
from pyg_bound.errors import Fault, UnsupportedModelError
from pyg_bound.explain.ranking.arguments import require_counts, require_sizes
from pyg_bound.explain.ranking.derivatives import twice_differentiable
from pyg_bound.explain.ranking.explanations import items_named, mask_scores, to_explanation
from pyg_bound.explain.ranking.items import Items, saliency_of
from pyg_bound.explain.ranking.result import RankingThickness, Stability
from pyg_bound.explain.ranking.search import OWN_ATTACKS, Search, chosen_attacks
from pyg_bound.explain.ranking.top import TopK
from pyg_bound.intake import read_graphs, refuse_graphs
from pyg_bound.lowering import Replica, Subject
from pyg_bound.lowering.lower import subject_or_black_box
from pyg_bound.modes import own_modes
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.parts import budgets, parts
from pyg_bound.threat import Threat

_BLACK_BOX = "the model runs as a black box, in which the attacks cannot aim at a ReLU's kink and may be much weaker"


def _read(model: nn.Module, data: Data, over: str, forward_kwargs: Mapping[str, Any] | None) -> tuple[Subject, Graphs]:
    replica = Replica(model, forward_kwargs)
    graphs = read_graphs(data, Threat(), replica.device)
    if "edge_scale" in data:
        raise ValueError("these graphs have an edge_scale from an attack, which the model does not read; delete it")
    if over == "nodes":
        return subject_or_black_box(replica, graphs, Threat()), graphs
    try:
        return Subject.of(replica, graphs.select(graphs.indices[:3]), Threat()), graphs
    except UnsupportedModelError as refusal:
        advice = "use over='nodes', or add a rule with pyg_bound.register_rule"
        cause = "cannot be given a weight on each edge"
        raise UnsupportedModelError([Fault("model", cause, advice), *refusal.faults]) from None


def _explained(subject: Subject, graphs: Graphs, over: str) -> Iterator[tuple[Graphs, Items, Tensor]]:
    """Consecutive parts that fit in memory, labelled with their predicted classes, with their items and saliency."""
    program = subject.program
    logits = subject.logits if program is None else twice_differentiable(program, over, feel_kinks=True).logits
    for index, _ in parts(graphs, budgets(graphs, Threat()), Threat(), program):
        part = graphs.select(index)
        subject.require_fit(part)
        part = part.with_y(subject.checked_logits(part, Threat()).argmax(1))
        items = Items.of(part, over, logits, torch.float64)
        margin, gradient = items.gradient(items.clean)
        broken = ~(margin + items.length(gradient)).isfinite()
        refuse_graphs(broken, "has logits or gradients that are NaN or infinite under this model", index)
        yield part, items, saliency_of(gradient)


def saliency(
    model: nn.Module, data: Data, over: str | None = None, *, forward_kwargs: Mapping[str, Any] | None = None
) -> Explanation:
    """The size of the gradient of the predicted class's margin, as an ``edge_mask`` or a ``node_mask``."""
    over = items_named(data, over)
    with own_modes():
        subject, graphs = _read(model, data, over, forward_kwargs)
        found = [(part.y, scores) for part, _, scores in _explained(subject, graphs, over)]
        predicted, scores = map(torch.cat, zip(*found, strict=True))
        return to_explanation(data, subject.replica, graphs.with_y(predicted), over, scores)


def ranking_thickness(
    model: nn.Module,
    data: Data,
    k: int = 4,
    eps: float = 0.3,
    *,
    over: str | None = None,
    attacks: str | Attack | Iterable[str | Attack] = OWN_ATTACKS,
    steps: int = 30,
    restarts: int = 1,
    points: int = 4,
    seed: int = 0,
    forward_kwargs: Mapping[str, Any] | None = None,
) -> RankingThickness:
    """Attacks the ``k`` most salient items of each graph without changing its class. The result is no certificate.

    Args:
        data: A ``Data`` or ``Batch``, or an ``Explanation``, whose mask then picks the top-k set.
        eps: The ℓ2 distance that all of a graph's edge weights, or all of its features, may move together.
        over: ``"edges"`` or ``"nodes"``. By default the edges, unless an explanation has only a node mask.
        attacks: Any of ``"erattack"``, ``"mse"``, ``"swap"`` and ``"random"``. For nodes, also any feature
            attack of :mod:`pyg_bound.attacks`, whose result is drawn into the ball.
        restarts: Further runs of each attack, from random points.
        points: Of the midpoint rule for the integral in the thickness.
    """
    require_counts(1, k=k, steps=steps, points=points)
    require_counts(0, restarts=restarts)
    require_sizes(eps=eps)
    over = items_named(data, over)
    chosen = chosen_attacks(attacks, over)
    with own_modes():
        subject, graphs = _read(model, data, over, forward_kwargs)
        if subject.program is None:
            warnings.warn(_BLACK_BOX, stacklevel=2)
        figures, tensors = [], []
        for part, items, scores in _explained(subject, graphs, over):
            top = TopK.of(mask_scores(part, over)[0] if isinstance(data, Explanation) else scores, items.layout, k)
            task = Task(subject, part, part, float(eps), 0, content_seeds(part, seed))
            table, worst = Search(items, top, scores, task).measure(chosen.values(), steps, restarts + 1, points)
            for reason in dict.fromkeys(reason for _, reason in task.failures):
                warnings.warn(f"an attack failed on some graphs: {reason}", stacklevel=2)
            figures.append(table)
            tensors.append((part.y, scores, items.saliency(worst), worst))
        predicted, scores, attacked, worst = map(torch.cat, zip(*tensors, strict=True))
        clean, *found = (Stability(*table) for table in torch.cat(figures, 2))
        graphs = graphs.with_y(predicted)
        masks = (
            to_explanation(data, subject.replica, graphs, over, scores),
            to_explanation(data, subject.replica, graphs, over, attacked, worst),
        )
    return RankingThickness(k, float(eps), over, clean, dict(zip(chosen, found, strict=True)), *masks)
