import math

import pytest
import torch
import torch_geometric.nn as gnn
from scipy.stats import beta, binom
from torch import nn
from torch_geometric.data import Batch, Data

from pyg_bound import BoundHook, InvalidGraphError, Limits, Threat
from pyg_bound.bounds import holdout_bound, kl_inverse
from pyg_bound.bounds.spectral import Posterior, index_cost
from pyg_bound.program.norms import Drift, Population
from tests.support.graphs import build, case, labelled_by, random_graph, undirected
from tests.support.zoo import Custom


def kl(q, p):
    return (q * math.log(q / p) if q else 0) + (1 - q) * math.log((1 - q) / (1 - p))


@pytest.mark.parametrize(("wrong", "total"), [(0, 1), (0, 50), (13, 200), (199, 200)])
def test_holdout_is_clopper_pearson(wrong, total):
    margins = torch.ones(total)
    margins[:wrong] = torch.tensor([0.0, math.nan, -1.0]).repeat(total)[:wrong]
    value = holdout_bound(margins, 0.05).value
    assert value == pytest.approx(beta.ppf(0.95, wrong + 1, total - wrong))
    assert binom.cdf(wrong, total, value) == pytest.approx(0.05)
    assert holdout_bound(-margins.abs(), 0.05).value == 1


@pytest.mark.parametrize(("error", "budget"), [(0.0, 0.1), (0.3, 0.01), (0.9, 0.3)])
def test_the_kl_inverse_errs_upward(error, budget):
    assert budget <= kl(error, kl_inverse(error, budget)) <= budget + 1e-9


def test_the_index_costs_are_a_distribution():
    assert (-index_cost(torch.arange(-(10**5), 10**5).double())).exp().sum() <= 1


def separable(count=400, **settings):
    """A tiny model with a wide margin, for which the bound is far from vacuous."""
    model = Custom(lambda m, d: m.head(gnn.global_mean_pool(m.conv(d.x, d.edge_index).relu(), d.batch)))
    model.conv, model.head = gnn.GCNConv(2, 2), nn.Linear(2, 2, bias=False)
    model.conv.lin.weight.data, model.head.weight.data = torch.eye(2), 3 * torch.eye(2)
    graphs = [
        Data(x=torch.eye(2)[[i % 2] * 3], edge_index=undirected([(0, 1)]), y=torch.tensor([i % 2]))
        for i in range(count)
    ]
    graphs[0].y = 1 - graphs[0].y
    hook = BoundHook(model, Threat(0.1), attacks=[], **settings)
    hook.update(Batch.from_data_list(graphs))
    return hook, hook.compute()


@pytest.mark.parametrize("candidates", [1, 7])
def test_spectral_follows_from_its_own_radii(candidates):
    hook, report = separable(candidates=candidates)
    bound, delta, m = report.bounds["spectral"], 0.05 / candidates, 400
    gamma, radii = bound.terms["gamma"], bound.terms["block_radii"]
    t1, tb, t2 = radii["conv.lin.weight"], radii["conv.bias"], radii["head.weight"]
    drift = 3 * (t1 * 1.1 + tb) + t2 * ((1 + t1) * 1.1 + tb)
    assert 0.99 * gamma / 2 <= math.sqrt(2) * drift <= gamma / 2

    def cost(k):
        return math.log(2 * (abs(k) + 1) * (abs(k) + 2))

    nats = cost(math.log2(gamma)) + math.log(2 * math.sqrt(m) / (0.9 * delta))
    for block in hook.blocks:
        rows, columns = (1, *block.shape)[-2:]
        p, sigma = rows * columns, radii[block.name] / (math.sqrt(rows) + math.sqrt(columns))
        nats += min(
            p * math.log(s / narrow)
            + block.frobenius_norm**2 / (2 * s**2)
            + math.log(2)
            + cost(k)
            - (1 - narrow**2 / s**2) * max(0, p - math.sqrt(2 * p)) / 2
            for k in range(-80, 80)
            for s, narrow in [(2 ** (k / 4), min(sigma, 2 ** (k / 4)))]
        )
    tail = 3 * (1 - (delta / 30) ** (1 / m))
    assert nats - 1e-9 <= bound.terms["nats"] <= nats * 1.1
    assert bound.raw == pytest.approx(1 / m + math.sqrt(bound.terms["nats"] / (2 * m)) + tail)
    assert kl(1 / m, bound.value - tail) == pytest.approx(bound.terms["nats"] / m)
    assert report.bound == bound.value < 0.3
    assert bound.proved
    assert "holdout" not in report.bounds


def test_the_divergence_bounds_that_of_the_cut_gaussian():
    program = case("paper-gcn", 0, (1,))[1]
    posterior, name = Posterior(Drift(program, Population(1.0, 5, 2))), next(iter(program.roles))
    block, sigma, s = program.weights[name], 0.05, 0.7
    radius = sigma * sum(math.sqrt(side) for side in block.shape)
    noise = sigma * torch.randn(20_000, *block.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    inside = torch.linalg.matrix_norm(noise, 2) <= radius
    log_q = torch.distributions.Normal(0, sigma).log_prob(noise[inside]).sum((1, 2)) - inside.double().mean().log()
    measured = (log_q - torch.distributions.Normal(0, s).log_prob(block + noise[inside]).sum((1, 2))).mean()
    assert inside.double().mean() >= 0.5
    assert measured <= posterior.divergence(torch.full((3, 1), radius), torch.tensor(s))[0] <= measured + 5


def test_declared_limits_shrink_the_tail_and_are_enforced():
    def tail(**limits):
        return separable(40, limits=Limits(**limits))[1].bounds["spectral"].terms["tail"]

    assert tail(feature_norm=1) == pytest.approx(tail() * 2 / 3)
    # That fresh graphs are undirected is still read off the sample.
    assert tail(feature_norm=1, num_nodes=3, degree=1) == pytest.approx(tail() / 3)
    for limit in ({"feature_norm": 0.9}, {"num_nodes": 2}, {"degree": 0}):
        with pytest.raises(InvalidGraphError, match="above the declared limit"):
            tail(**limit)


def test_a_users_gamma_is_rounded_down_for_spectral_alone():
    bounds = separable(40, gamma=0.7)[1].bounds
    assert (bounds["spectral"].terms["gamma"], bounds["paper"].terms["gamma"]) == (0.5, 0.7)


def test_with_no_graph_verified_every_bound_is_vacuous():
    model = build("gcn")
    hook = BoundHook(model, Threat(1e3), held_out=True, attacks=[], effort="fast")
    hook.update(labelled_by(model, [random_graph(4, seed) for seed in range(5)]))
    bounds = hook.compute().bounds
    assert {name: (bound.value, bound.raw) for name, bound in bounds.items()} == {
        "holdout": (1, 1),
        **dict.fromkeys(("spectral", "paper", "isotropic"), (1, math.inf)),
    }


@pytest.mark.parametrize(("name", "applies"), [("gcn", False), ("sage", True)])
def test_normalisation_on_directed_graphs_has_no_norm_bound(name, applies):
    model = build(name)
    hook = BoundHook(model, Threat(0.01), attacks=[])
    hook.update(labelled_by(model, [random_graph(6, seed, simple=False) for seed in range(5)]))
    report = hook.compute()
    assert ("spectral" in report.bounds) == applies
    assert applies or (report.bound == 1 and "directed" in str(report))
