"""From a model and two versions of a graph to an explanation."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data

from pyg_bound.errors import InvalidGraphError, unknown_name
from pyg_bound.explain.change.estimates import MAX_ORDERED, has_gradients, integrated_gradients, ordered_contributions
from pyg_bound.explain.change.explanation import ChangeExplanation
from pyg_bound.explain.change.paths import has_paths, path_contributions
from pyg_bound.explain.change.predictor import NotOfNodesError, Predictor, marked, replica_of
from pyg_bound.explain.change.reading import attribute_names, read_versions, shared_with
from pyg_bound.explain.change.selection import Selector, require_settings
from pyg_bound.explain.change.versions import Change
from pyg_bound.intake import refuse_graphs
from pyg_bound.modes import own_modes
from pyg_bound.program.graphs import Graphs
from pyg_bound.randomness import private_randomness

#: The residual, as a share of the largest change in a logit, past which ``auto`` tries the next method.
_TOLERANCES = {"paths": 1e-9, "gradients": 0.02, "orders": torch.inf}


def explain_change(
    model: nn.Module,
    before: Data,
    after: Data | None = None,
    *,
    size: int = 3,
    node: int | None = None,
    goal: str = "both",
    swaps: str = "model",
    method: str = "auto",
    seed: int = 0,
    forward_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Splits the change in logits among the changed edges, and selects the few that carry it.

    Args:
        before, after: Two versions of a graph, whose nodes are matched by index. What ``BoundHook``'s transform
            returns may be given as ``after``, or alone.
        size: How many edges to select, if so many changed and have any effect.
        node: Explain this node's prediction by a node classifier.
        goal: The selected changes should give the new prediction when ``applied`` to ``before``, the old one when
            ``undone`` in ``after``, or ``both``.
        swaps: Improve the selection by the ``contributions`` alone, then also by rerunning the ``model``, or ``none``.
        method: ``paths``, ``gradients``, ``orders``, or ``auto`` for the first of these that fits the model.
        seed: For the method ``orders``.

    Returns:
        A :class:`ChangeExplanation`, or for a ``Batch`` a list with one for each graph.
    """
    require_settings(size, goal, swaps)
    if method not in ("auto", *_TOLERANCES):
        raise unknown_name("method", method, ["auto", *_TOLERANCES])
    node = None if node is None else operator.index(node)
    with own_modes(), private_randomness():
        replica = replica_of(model, node is not None, forward_kwargs)
        first, second = read_versions(before, after, replica.device)
        if node is not None:
            lacking = (first.sizes.minimum(second.sizes) <= node) | (node < 0)
            refuse_graphs(lacking, f"lacks node {node} before or after; give a new node to both, without edges before")
            try:
                replica.logits(marked(first.select(first.indices[:1]), node))
            except NotOfNodesError:
                raise ValueError("node= needs a model that returns one tensor with a row for each node") from None
        predictor = Predictor.of(replica, first, node is not None)
        first, second = marked(first, node), marked(second, node)
        logits = torch.stack([replica.logits(first), replica.logits(second)], 1)
        refuse_graphs(~logits.isfinite(), "gets NaN or infinite logits from the model")
        first, second, compared = _comparable(predictor, first, second, logits)
        results = []
        for index in first.indices[:, None]:
            change = Change.between(first.select(index), second.select(index), compared)
            results.append(_explain(predictor, change, logits[index][0], node, method, seed, (size, goal, swaps)))
    return results if isinstance(before, Batch) or len(results) > 1 else results[0]


def _comparable(predictor: Predictor, first: Graphs, second: Graphs, logits: Tensor) -> tuple[Graphs, Graphs, set[str]]:
    """Both with the attributes that they share, and the edge attributes whose change is a change to the model."""
    shared = shared_with(first, second), shared_with(second, first)
    sides = list(zip(shared, logits.unbind(1), strict=True))
    unshared = (attribute_names(first) | attribute_names(second)) - attribute_names(shared[0])
    if unshared and any(predictor.misses(*side) for side in sides):
        raise InvalidGraphError(f"the model reads one of {sorted(unshared)}, which before and after do not both have")
    if predictor.program is not None:
        return *shared, predictor.program.edge_attributes & shared[0].edge_attrs.keys()
    reads = shared[0].edge_attrs and any(predictor.misses(replace(g, edge_attrs={}), z) for g, z in sides)
    return *shared, set(shared[0].edge_attrs if reads else ())


def _explain(
    predictor: Predictor,
    whole: Change,
    logits: Tensor,
    node: int | None,
    method: str,
    seed: int,
    settings: tuple[int, str, str],
) -> ChangeExplanation:
    change, rows = whole, torch.arange(len(whole), device=logits.device)
    if node is not None and predictor.program is not None:
        change, rows = whole.near(node, predictor.hops)
    padded = logits if bool(change.exists.all()) else predictor.rerun(change, change.ends)
    method, shares = _attribute(predictor, change, padded[1] - padded[0], method, seed)
    node_share = (logits - padded).diff(dim=0)[0]
    selector = Selector(predictor, change, rows, shares[:-1], logits, shares[-1] + node_share)
    return ChangeExplanation(
        edges=whole.edges,
        added=~whole.has(-1),
        removed=~whole.has(1),
        contributions=shares.new_zeros(len(whole), shares.size(1)).index_copy(0, rows, shares[:-1]),
        feature_share=shares[-1],
        node_share=node_share,
        logits_before=logits[0],
        logits_after=logits[1],
        method=method,
        selection=selector.select(*settings),
        node=node,
        directed=whole.directed,
        unchanged_edges=whole.entries[:, whole.item < 0],
        num_nodes=whole.exists.size(1),
        selector=selector,
    )


def _attribute(predictor: Predictor, change: Change, total: Tensor, method: str, seed: int) -> tuple[str, Tensor]:
    program, fitting = predictor.program, dict[str, Callable[[], Tensor]]()
    if program is not None and has_paths(program):
        fitting["paths"] = partial(path_contributions, program, change)
    if program is not None and has_gradients(program) and (method != "auto" or not fitting):
        fitting["gradients"] = partial(integrated_gradients, program, change)
    if method != "auto" or not fitting or len(change) <= MAX_ORDERED:
        fitting["orders"] = partial(ordered_contributions, predictor, change, seed)
    if method not in ("auto", *fitting):
        raise ValueError(f"the method {method!r} does not fit this model; use {' or '.join(map(repr, fitting))}")
    for name in fitting if method == "auto" else [method]:
        shares = fitting[name]()
        if float((total - shares.sum(0)).abs().max()) <= _TOLERANCES[name] * float(total.abs().max()) + 1e-9:
            break
    if not bool(shares.isfinite().all()):
        raise InvalidGraphError("the model gives NaN or infinite logits on a graph between before and after")
    return name, shares
