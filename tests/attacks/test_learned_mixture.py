"""The mathematics, on made-up tables."""

from dataclasses import replace
from itertools import islice

import pytest
import torch
from hypothesis import given
from scipy.optimize import linear_sum_assignment

from pyg_bound.attacks.learned.choices import Choices
from pyg_bound.attacks.learned.mixture import Mixture
from tests.support.graphs import SEEDS


def made_up(seed, experts, states=40, flips=12, sharpness=1.0):
    """A mixture, and a table of states of several sizes whose recorded flips are drawn from it."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    sizes = torch.randint(flips // 2, flips + 1, (states, 1), generator=generator)
    context = torch.cat([torch.ones(states, 1), normal(states, 1)], 1)
    table = Choices(normal(states, 4, flips), (torch.arange(flips) < sizes).double().log(), context, sizes[:0, 0])
    centre = normal(6) * torch.tensor([1, 1, 1, 1, 0, 1])
    truth = Mixture(sharpness * normal(experts, 4), normal(experts, 2) / 3, centre, (normal(6) / 5).exp())
    chosen = torch.multinomial(truth.log_probabilities(table).exp(), 1, generator=generator)[:, 0]
    return truth, replace(table, chosen=chosen)


def after(rounds, start, table, ridge=0.3):
    return next(islice(start.em(table, ridge), rounds, None))


@given(seed=SEEDS)
def test_probabilities_and_rewards_follow_their_definitions_and_sum_to_one(seed):
    mixture, table = made_up(seed, 3, states=5)
    found, joint = mixture.log_probabilities(table).exp(), mixture.log_joint(table).exp()
    for state in range(len(table)):
        size = int(table.log_weight[state].isfinite().sum())
        f = (table.features[state, :, :size].T - mixture.centre[:4]) / mixture.scale[:4]
        gate = (mixture.phi @ ((table.context[state] - mixture.centre[4:]) / mixture.scale[4:])).softmax(0)
        expected = (f @ mixture.theta.T).softmax(0) @ gate
        assert torch.allclose(found[state, :size], expected)
        assert torch.allclose(mixture.rewards(table)[state, :size], f @ mixture.theta.T @ gate)
        assert float((joint[state] / expected[table.chosen[state]]).sum()) == pytest.approx(1, abs=1e-12)
    assert (found.sum(1) - 1).abs().max() < 1e-12


@given(seed=SEEDS)
def test_the_m_steps_gradient_is_that_of_its_objective(seed):
    mixture, table = made_up(seed, 3)
    responsibility = mixture.log_joint(table).softmax(1)
    value, gradient = mixture.expected_objective(table, responsibility, 0.7)
    free = replace(mixture, theta=mixture.theta.clone().requires_grad_(), phi=mixture.phi.clone().requires_grad_())
    expected = (responsibility * free.log_joint(table)).sum() - 0.35 * torch.cat([free.theta, free.phi], 1).norm() ** 2
    assert torch.allclose(value, expected)
    assert torch.allclose(gradient, torch.cat(torch.autograd.grad(expected, [free.theta, free.phi]), 1))


@given(seed=SEEDS)
@pytest.mark.parametrize("size", [12, 4])
def test_em_never_lowers_the_penalised_likelihood(seed, size):
    table = made_up(seed, 2)[1]
    table = table.sampled(size, table.features[:, 0], torch.Generator().manual_seed(seed))
    rounds = list(islice(made_up(seed + 1, 3, sharpness=3)[0].em(table, 2.0), 15))
    values = torch.tensor([value for _, value in rounds], dtype=torch.float64)
    assert values.diff().min() > -1e-9 and values[-1] > values[0] + 1
    last = rounds[-1][0]
    likelihood = table.at_chosen(last.log_probabilities(table)[:, None]).sum()
    assert torch.allclose(values[-1], likelihood - last.theta.square().sum() - last.phi.square().sum())


@given(seed=SEEDS)
def test_one_expert_is_a_single_softmax_policy(seed):
    table = made_up(seed, 2)[1]
    found = after(8, Mixture.uniform(table), table)[0]

    def cost(theta):
        scores = (theta / found.scale[:4]) @ table.features + table.log_weight
        return torch.nn.functional.cross_entropy(scores, table.chosen, reduction="sum") + 0.15 * theta @ theta

    theta = torch.zeros(4, dtype=torch.float64)
    for _ in range(8):
        theta = theta - torch.autograd.functional.hessian(cost, theta).inverse() @ torch.func.grad(cost)(theta)
    assert torch.allclose(found.theta[0], theta, atol=1e-4)


def test_planted_experts_are_recovered_up_to_permutation():
    truth, table = made_up(3, 3, states=1500, sharpness=2)
    start = max((after(4, made_up(seed, 3)[0], table) for seed in (10, 11, 12)), key=lambda each: each[1])[0]
    found = after(25, start, table)[0]
    cosines = torch.cosine_similarity((truth.theta / truth.scale[:4])[:, None], found.theta / found.scale[:4], dim=2)
    assert cosines[linear_sum_assignment(cosines, maximize=True)].min() > 0.98


@given(seed=SEEDS)
def test_the_sampled_normaliser_is_unbiased_and_keeps_the_recorded_and_the_best_flips(seed):
    table, draws = made_up(seed, 1, states=3, flips=40)[1], 3000
    copies = Choices.joined([table] * draws)
    sample = copies.sampled(8, copies.features[:, 0], torch.Generator().manual_seed(seed))

    def normaliser(choices):
        return (choices.features[:, 1] + choices.log_weight).exp().sum(1)

    estimates = normaliser(sample).view(draws, 3)
    assert ((estimates.mean(0) - normaliser(table)).abs() < 4 * estimates.std(0) / draws**0.5).all()
    assert torch.allclose(sample.log_weight.exp().sum(1), copies.log_weight.exp().sum(1))
    assert torch.equal(sample.at_chosen(sample.features), copies.at_chosen(copies.features))
    best = (copies.features[:, 0] + copies.log_weight).topk(3).values
    assert (sample.features[:, 0, :4, None] == best[:, None]).any(1).all() and not sample.log_weight[:, :4].any()


def test_a_state_with_few_flips_keeps_them_all():
    mixture, table = made_up(0, 2, flips=12)
    few = table.log_weight.isfinite().sum(1) <= 10
    sample = table.sampled(10, table.features[:, 0], torch.Generator().manual_seed(0))
    assert few.any() and torch.allclose(mixture.log_joint(sample)[few], mixture.log_joint(table)[few])
