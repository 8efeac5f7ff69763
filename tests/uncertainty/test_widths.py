import pytest
import torch
from hypothesis import given
from scipy.optimize import brentq
from torch_geometric.utils import to_dense_adj, to_undirected

from pyg_bound.uncertainty import ConvergenceError, LinUProp, dirichlet_prior, dirichlet_widths
from tests.support.graphs import SEEDS
from tests.uncertainty.cases import CLASSES, LABELS, NODES, PATH, case, close, every_kind


@every_kind
@given(seed=SEEDS)
def test_the_iteration_equals_the_closed_form(kind, seed):
    problem = case(kind, seed)
    expected = problem.inverse() @ problem.table.flatten()
    close(problem.analyse().widths.flatten(), expected)
    close(problem.analyse(problem.table.float()).widths.flatten(), expected.float(), 1e-5)


def test_the_defaults_follow_the_definition_step_by_step():
    alpha = torch.tensor([[10.0, 1, 1], [1, 1, 1], [1, 1, 10], [1, 1, 1]])
    prior = 2 * torch.distributions.Dirichlet(alpha).stddev
    close(dirichlet_widths(dirichlet_prior(LABELS, torch.tensor([0, 2]))), prior, 1e-7)
    adjacency, strength = to_dense_adj(PATH)[0], 0.001 * (1 + torch.eye(3))
    iterates = [prior]
    while len(iterates) < 2 or (iterates[-1] - iterates[-2]).abs().sum() >= 1e-4:
        last = iterates[-1]
        iterates.append(prior + adjacency @ last @ strength + adjacency.sum(1).diag() @ last @ strength @ strength)
    for steps, expected in enumerate(iterates):
        close(LinUProp(steps)(LABELS, PATH, torch.tensor([0, 2])), expected, 2e-7)
    assert LinUProp().analyse(LABELS, PATH, torch.tensor([0, 2])).steps == len(iterates) - 1


@every_kind
@given(seed=SEEDS)
def test_widths_exceed_the_priors_and_are_linear_and_monotone_in_them(kind, seed):
    problem = case(kind, seed)
    first, second = problem.table, case(kind, seed + 1).table.round()
    one, other = problem.analyse(first).widths, problem.analyse(second).widths
    assert (one >= first).all()
    assert (other >= second).all()
    close(problem.analyse(2 * first + 3 * second).widths, 2 * one + 3 * other)
    assert (problem.analyse(first + second).widths >= one - 1e-12).all()
    close(problem.analyse(first * 1e-9, tol=1e-4).widths * 1e9, one, 1e-2)


@every_kind
def test_without_coupling_the_priors_stay(kind):
    problem = case(kind, 0, strength=0)
    assert problem.analyse().widths.equal(problem.table)
    assert problem.analyse().spectral_radius() == 0


@every_kind
@given(seed=SEEDS)
def test_widths_bound_those_of_linearised_belief_propagation(kind, seed):
    problem = case(kind, seed)
    # The exact range of a linear map over a box.
    reached = problem.inverse(signed=True).abs() @ problem.table.flatten()
    assert (reached <= problem.analyse().widths.flatten() + 1e-11).all()


@every_kind
@given(seed=SEEDS)
def test_contributions_match_the_inverse_and_sum_to_the_widths(kind, seed):
    problem, node, label = case(kind, seed), seed % NODES, seed % CLASSES
    parts = (problem.inverse() * problem.table.flatten()).view(NODES, CLASSES, NODES, CLASSES)
    result = problem.analyse()
    close(result.attribution(node, label), parts[node, label])
    close(result.attribution(torch.tensor([0, 3])), parts[[0, 3]].sum((0, 1)))
    close(result.influence(), parts.sum((0, 1)))
    for result in (problem.analyse(tol=0.1), problem.analyse(num_layers=2)):
        close(result.attribution(node, label).sum(), result.widths[node, label])
        close(result.influence().sum(), result.widths.sum())


@every_kind
@given(seed=SEEDS)
def test_it_converges_exactly_when_the_spectral_radius_is_below_one(kind, seed):
    problem = case(kind, seed)
    weight = torch.ones(problem.edge_index.size(1)).double() if problem.weight is None else problem.weight
    assert problem.analyse().spectral_radius() == pytest.approx(problem.radius(), rel=1e-6)

    def radius(scale):
        problem.weight = weight * scale
        return problem.radius()

    critical = brentq(lambda scale: radius(scale) - 1, 0, 1000, rtol=1e-4)
    assert radius(0.98 * critical) < 1
    close(problem.analyse(tol=1e-5).widths.flatten(), problem.inverse() @ problem.table.flatten(), 1e-3)
    assert radius(1.01 * critical) > 1
    for settings in ({}, {"num_layers": 1}, {"table": problem.table * 0}):
        with pytest.raises(ConvergenceError, match="diverge"):
            _ = problem.analyse(**settings).widths


def test_the_default_radius_has_its_closed_form_and_a_hub_is_not_refused():
    star = to_undirected(torch.stack([torch.zeros(100).long(), torch.arange(1, 101)]))
    labels, adjacency, eta = torch.arange(101) % 3, to_dense_adj(star)[0], 2 * (3 - 1) * 0.015
    result = LinUProp(epsilon=0.015).analyse(labels, star)
    expected = torch.linalg.eigvalsh(eta * adjacency + eta**2 * adjacency.sum(1).diag())[-1]
    assert result.spectral_radius() == pytest.approx(float(expected), rel=1e-4)
    assert expected < 1 < 100 * (eta + eta**2)
    assert result.widths.isfinite().all()


def test_a_radius_of_exactly_one_diverges():
    # Two nodes have ρ = η + η², and 2ε is η.
    with pytest.raises(ConvergenceError):
        LinUProp(epsilon=(5**0.5 - 1) / 4, prior="widths", max_steps=100)(torch.ones(2, 2).double(), PATH[:, :2])


def test_running_out_of_steps_is_an_error():
    with pytest.raises(ConvergenceError, match="max_steps=2"):
        LinUProp(epsilon=0.05, max_steps=2)(LABELS, PATH)


def test_a_graph_scores_its_mean_width_whatever_shares_its_batch():
    model, table = LinUProp(epsilon=0.05, prior="widths", tol=1e-13), case("shared", 0).table[:8]
    scores = model.analyse(table, torch.cat([PATH, PATH + 4], 1)).graph_scores(torch.arange(8) // 4)
    close(scores, torch.stack([model(part, PATH).mean() for part in table.split(4)]))
    close(model.analyse(table[:4], PATH).graph_scores(), scores[:1])
