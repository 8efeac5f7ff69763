"""The convex problem, against autograd and every subset, and selections against the model itself."""

from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from torch_geometric.data import Batch, Data

from pyg_bound.explain import explain_change
from pyg_bound.explain.change.convex import Objective, project
from tests.support.graphs import SEEDS, build, logits, random_graph, undirected

SUBSETS = torch.tensor(list(combinations(range(7), 3)))


def problem(seed):
    generator = torch.Generator().manual_seed(seed)
    rows, start = torch.randn(8, 2 + seed % 3, generator=generator).double().split([7, 1])
    ends, terms = torch.cat([start, start + rows.sum(0)]), 1 + seed % 2
    objective = Objective(rows, ends[:terms], ends.flip(0)[:terms], torch.tensor([[1.0], [-1]]).double()[:terms])
    return objective, 3 * torch.randn(7, generator=generator).double()


@settings(max_examples=30)
@given(SEEDS)
def test_the_lower_bound_never_exceeds_any_subset_and_descent_closes_in_on_it(seed):
    objective, point = problem(seed)
    best = objective.of_total(objective.contributions[SUBSETS].sum(1)).min()
    solved, start = objective.minimise(3), torch.full_like(point, 3 / 7)
    assert max(objective.lower_bound(x, 3) for x in (project(point, 3), solved, start)) <= best + 1e-12
    values = [float(objective.of_total(x @ objective.contributions)) for x in (solved, start)]
    assert values[0] <= values[1] and values[0] <= best + 0.05
    assert values[0] - objective.lower_bound(solved, 3) <= 0.5 * (values[1] - objective.lower_bound(start, 3))


@given(SEEDS)
def test_the_gradient_and_the_fisher_metric_are_those_of_the_objective(seed):
    objective, point = problem(2 * seed)
    rows, x = objective.contributions, project(point, 3)
    value = lambda x: objective.of_total(x @ rows)  # noqa: E731
    q = (objective.start[0] + x @ rows).softmax(0)
    torch.testing.assert_close(objective.gradient(x), torch.autograd.functional.jacobian(value, x))
    torch.testing.assert_close(rows @ (q.diag() - q.outer(q)) @ rows.T, torch.autograd.functional.hessian(value, x))


@settings(max_examples=30)
@given(SEEDS)
def test_projection_finds_the_nearest_feasible_point(seed):
    point, size = problem(seed)[1].round(decimals=seed % 3), 1 + seed % 6
    x = project(point, size)
    assert x.min() >= 0 and x.max() <= 1 and float(x.sum()) == pytest.approx(size, abs=1e-12)
    assert (point - x).topk(size).values.sum() <= (point - x) @ x + 1e-12


def kl(model, wanted, found):
    with torch.no_grad():
        p, q = (logits(model, Batch.from_data_list([graph]))[0].softmax(0) for graph in (wanted, found))
    return float((p * (p / q).log()).sum())


@pytest.mark.parametrize(("goal", "seed"), [("applied", 1), ("undone", 2), ("both", 3)])
def test_no_single_swap_improves_a_selection_and_its_kl_is_the_models_own(goal, seed):
    model, x = build("gin", seed=seed), random_graph(7, seed).x
    old = {(0, 1), (1, 2), (2, 3), (3, 4), (4, 5)}
    new = old ^ {(0, 1), (2, 3), (4, 5), (0, 5), (1, 4), (0, 2), (3, 6)}

    def version(pairs, is_new):
        nodes = 7 if is_new or (3, 6) in pairs else 6
        return Data(
            x=x[:nodes] + 0.1 * is_new * (torch.arange(nodes) < 6)[:, None].double(), edge_index=undirected(pairs)
        )

    before, after = version(old, False), version(new, True)
    result = explain_change(model, before, after, goal=goal)

    def measured(rows):
        flips = set(map(tuple, result.edges.T[list(rows)].tolist()))
        return kl(model, after, version(old ^ flips, True)), kl(model, before, version(new ^ flips, False))

    def cost(rows):
        applied, undone = measured(rows)
        return applied * (goal != "undone") + undone * (goal != "applied")

    def neighbours(selection):
        return [rows for rows in SUBSETS.tolist() if len(set(rows) & set(selection.index.tolist())) == 2]

    chosen = result.selection
    assert torch.equal(result.selected_edges, result.edges[:, chosen.index]) and len(chosen.index) == 3
    assert (chosen.kl_applied, chosen.kl_undone) == pytest.approx(measured(chosen.index.tolist()), abs=1e-10)
    assert cost(chosen.index.tolist()) <= min(map(cost, neighbours(chosen))) + 1e-10
    estimated, estimate = result.select(3, goal, "contributions"), result.selector.objective(goal).of_rows
    assert estimated.lower_bound <= estimated.estimate <= min(map(estimate, neighbours(estimated))) + 1e-12
    assert estimated.estimate <= result.select(3, goal, "none").estimate
    whole = result.select(99, goal)
    assert len(whole.index) == 7 and whole.estimate + whole.kl_applied + whole.kl_undone < 1e-12
