"""The definitions, against explicit loops and PyG's own edge weights."""

from itertools import product

import pytest
import torch
from hypothesis import given, settings
from torch.autograd.functional import hessian
from torch_geometric.data import Batch, Data

from pyg_bound import Threat
from pyg_bound.attacks import Task
from pyg_bound.explain import saliency
from pyg_bound.explain.ranking.derivatives import twice_differentiable
from pyg_bound.explain.ranking.items import Items
from pyg_bound.explain.ranking.search import OWN_ATTACKS, Search, along
from pyg_bound.explain.ranking.top import TopK
from pyg_bound.intake import read_graphs
from pyg_bound.lowering import lower
from pyg_bound.models import GraphClassifier
from tests.support.graphs import SEEDS, build, case, margin, random_graph


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def layout(*sizes):
    return read_graphs(Batch.from_data_list([Data(x=torch.zeros(size, 1)) for size in sizes]), Threat())


def pairs(top, graph):
    mine = top.layout.batch == graph
    return list(product(*((mine & side).nonzero()[:, 0].tolist() for side in (top.inside, ~top.inside))))


def quadratic(seed, size=6, curvature=1.0, offset=100.0):
    """Items of the margin ``offset + bᵀx + xᵀHx/2`` at x = 0, and H."""
    slope, matrix = normal(seed, size), curvature * normal(seed + 1, size, size)
    matrix = (matrix + matrix.T) / 2
    return Items(layout(size), lambda x: (offset + slope @ x + x.T @ matrix @ x / 2).view(1)), matrix


def searching(items, k, eps):
    scores = items.saliency(items.clean)
    task = Task(None, items.layout, items.layout, eps, 0, torch.tensor([7]))
    return Search(items, TopK.of(scores, items.layout, k), scores, task)


@settings(max_examples=20)
@given(SEEDS)
def test_gaps_and_standing_equal_their_explicit_pairs(seed):
    k, rows = 1 + seed % 4, layout(7, 2, 5, 9)
    before, after = normal(seed, 23).abs(), (2 * normal(seed + 1, 23)).abs().round()
    top = TopK.of(before, rows, k)
    gap, near = top.gap(after), top.gap(before, top.depth(before) < 2)
    kept, order = top.standing(after)
    for graph, values in enumerate(before.split(rows.sizes.tolist())):
        if len(values) <= k:
            assert not top.ranked[graph] and gap[graph] == near[graph] == 0
            continue
        mine, ranked = rows.batch == graph, values.sort(descending=True).values
        assert before[mine & top.inside].sort(descending=True).values.equal(ranked[:k])
        leads = torch.stack([after[i] - after[j] for i, j in pairs(top, graph)])
        torch.testing.assert_close(gap[graph], leads.mean())
        torch.testing.assert_close(order[graph], (leads > 0).double().mean())
        torch.testing.assert_close(near[graph], (ranked[:k][-2:, None] - ranked[k : k + 2]).mean())
        outsiders_first = sorted(zip((-after[mine]).tolist(), top.inside[mine].tolist(), strict=True))
        assert kept[graph] == sum(inside for _, inside in outsiders_first[:k])


@pytest.mark.parametrize(("name", "over"), [("gin", "edges"), ("gat", "edges"), ("stock-gcn", "nodes")])
@settings(max_examples=2)
@given(seed=SEEDS)
def test_batched_saliency_equals_each_graphs_own(name, over, seed):
    model = build(name, seed=seed)
    graphs = [random_graph(size, seed + size, simple=size != 5) for size in (6, 1, 5)]
    together, *alone = (saliency(model, data, over) for data in (Batch.from_data_list(graphs), *graphs))
    (mask,) = together.available_explanations
    torch.testing.assert_close(together[mask], torch.cat([each[mask] for each in alone]))


@pytest.mark.parametrize("name", ["gcn-reversed", "tag", "graphconv"])
def test_the_margin_and_its_hessian_are_those_of_pygs_edge_weights(name):
    model, program, _, graphs = case(name, 4, [7])
    source, target = graphs.edge_index
    ends = sorted({tuple(sorted(edge)) for edge in graphs.edge_index.T.tolist() if edge[0] != edge[1]})
    spread = torch.tensor([[{*edge} == {*pair} for pair in ends] for edge in graphs.edge_index.T.tolist()]).double()

    def own(point):
        x, weight = graphs.x, spread @ point[:, 0] + (source == target)
        for conv in model.convs:
            x = model.act(conv(x, graphs.edge_index, weight))
        logits = model.head(x.mean(0))
        return logits[graphs.y[0]] - logits[torch.arange(3) != graphs.y[0]].max()

    items = Items.of(graphs, "edges", twice_differentiable(program, "edges").logits, torch.float64)
    point = 1 + 0.2 * normal(0, len(ends), 1)
    assert len(ends) > 3 and hessian(own, point).abs().max() > 0
    torch.testing.assert_close(items.margin(point)[0], own(point))
    torch.testing.assert_close(hessian(lambda at: items.margin(at)[0], point), hessian(own, point))


@given(SEEDS)
def test_node_saliency_is_the_models_own_gradient(seed):
    model, _, listed, _ = case("sage", seed, [5, 4])
    batch = Batch.from_data_list(listed)
    (gradient,) = torch.autograd.grad(margin(model, batch.update({"x": batch.x.requires_grad_()})).sum(), batch.x)
    torch.testing.assert_close(saliency(model, batch, "nodes").node_mask, gradient.abs().sum(1, keepdim=True))


@pytest.mark.parametrize("over", ["edges", "nodes"])
@given(seed=SEEDS)
def test_the_finite_difference_approaches_the_hessian_vector_product(over, seed):
    _, program, _, graphs = case("tag", seed, [9, 6])
    items = Items.of(graphs, over, twice_differentiable(program, over).logits, torch.float64)
    gradient, batch = items.gradient(items.clean)[1], items.layout.batch
    signs = [gradient[batch == graph].sign() for graph in range(2)]
    direction = torch.cat([sign / sign.norm().clamp(min=1) for sign in signs])
    product = torch.autograd.functional.hvp(lambda at: items.margin(at).sum(), items.clean, direction)[1]
    exact = torch.stack([product[batch == graph].norm() for graph in range(2)])
    coarse, fine = ((items.curvature(gradient, kappa) - exact).norm() for kappa in (1e-2, 1e-5))
    assert fine <= 0.01 * coarse + 1e-9 and fine <= 1e-4 * exact.norm() + 1e-9


@settings(max_examples=6)
@given(SEEDS)
def test_thickness_stays_within_its_bound_of_the_gap_for_a_quadratic(seed):
    (items, matrix), eps = quadratic(seed), 0.4
    search, limits = searching(items, 2, eps), matrix.norm(dim=1)
    for i, j in pairs(search.top, 0)[::3]:
        # The move that lowers this pair's lead fastest comes closest to the bound.
        signed = items.gradient(items.clean)[1].sign() * matrix
        point = items.within(100 * (signed[j] - signed[i])[:, None], eps)
        path = torch.stack([items.saliency(point * (step + 0.5) / 8) for step in range(8)])
        lead = search.saliency[i] - search.saliency[j]
        assert abs((path[:, i] - path[:, j]).mean() - lead) <= eps / 2 * (limits[i] + limits[j]) + 1e-12
    explicit = torch.stack([path[:, i] - path[:, j] for i, j in pairs(search.top, 0)])
    torch.testing.assert_close(
        torch.cat(along(items, search.top, point, 8)), torch.stack([explicit.mean(), (explicit > 0).double().mean()])
    )
    thickness = search.measure(OWN_ATTACKS, 4, 1, 4)[0][:, 1, 0]
    allowed = eps / 2 * torch.stack([limits[i] + limits[j] for i, j in pairs(search.top, 0)]).mean()
    assert ((thickness - thickness[0]).abs() <= allowed).all() and thickness[1] < thickness[0]


@settings(max_examples=6)
@given(SEEDS)
def test_no_attack_moves_the_top_of_a_quadratic_whose_leads_exceed_the_bound(seed):
    items, matrix = quadratic(seed)
    clean, limits = searching(items, 2, 0), matrix.norm(dim=1)
    safe = min((clean.saliency[i] - clean.saliency[j]) / (limits[i] + limits[j]) for i, j in pairs(clean.top, 0))
    inside, outside = (searching(items, 2, share * float(safe)).measure(OWN_ATTACKS, 6, 1, 2)[0] for share in (0.99, 4))
    assert (inside[:, [0, 2]] == 1).all()
    assert outside[3, 0] < 1


@settings(max_examples=6)
@given(SEEDS)
def test_every_point_found_is_in_the_ball_and_keeps_its_class(seed):
    items = quadratic(seed, offset=0.05)[0]
    items = Items(items.layout, items.margin, floor=-0.2)
    search = searching(items, 2, 1.0)
    points = [point for attack in OWN_ATTACKS for point in search.found_by(attack, 6, 2)]
    assert all(point.norm() <= 1 + 1e-12 and point.min() >= -0.2 and items.margin(point) > 0 for point in points)
    assert max(point.norm() for point in points) > 0.3


def test_felt_kinks_change_the_second_derivative_alone():
    _, program, _, graphs = case("graphconv", 1, [6])
    plain, felt = (
        Items.of(graphs, "nodes", twice_differentiable(program, "nodes", feel).logits, torch.float64)
        for feel in (False, True)
    )
    assert all(map(torch.equal, plain.gradient(graphs.x), felt.gradient(graphs.x)))
    assert [bool(hessian(each.margin, graphs.x).any()) for each in (plain, felt)] == [False, True]


def test_a_saturated_softplus_has_a_finite_hessian():
    graph = random_graph(4, 1)
    program = lower(GraphClassifier(3, 2, activation=torch.nn.Softplus(5)), graph)
    items = Items.of(
        read_graphs(graph, Threat()), "nodes", twice_differentiable(program, "nodes").logits, torch.float64
    )
    assert hessian(items.margin, 1e4 * graph.x).isfinite().all()
