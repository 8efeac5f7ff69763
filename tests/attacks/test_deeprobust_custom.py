"""A user's own DeepRobust-style attack."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F

from pyg_bound import BoundHook, Threat
from pyg_bound.attacks import DeepRobustAttack, attack
from pyg_bound.attacks.deeprobust import load
from tests.support.graphs import build, labelled_by, margin, random_graph


class Steepest:
    def __init__(self, model, nnodes):
        self.surrogate, self.nnodes = model, nnodes

    def attack(self, ori_features, ori_adj, labels, idx_train, n_perturbations, normalise=False):
        adj = ori_adj.clone().requires_grad_()
        shown = load("graph.utils").normalize_adj_tensor(adj) if normalise else adj
        loss = F.nll_loss(self.surrogate(ori_features, shown)[idx_train], labels[idx_train])
        gain = (torch.autograd.grad(loss, adj)[0] * (1 - 2 * ori_adj)).triu(1)
        flips = torch.zeros_like(gain).flatten().index_fill(0, gain.flatten().topk(n_perturbations).indices, 1)
        flips = flips.view_as(gain)
        self.modified_adj = (ori_adj - flips - flips.T).abs()


def returning(result):
    class Fixed(Steepest):
        def attack(self, ori_features, ori_adj, labels, idx_train, n_perturbations):
            self.modified_adj = result(ori_adj)

    return Fixed


@pytest.fixture
def case():
    model = build("gcn")
    return model, labelled_by(model, [random_graph(6, seed) for seed in range(4)])


def failures(case, chosen, **options):
    model, batch = case
    hook = BoundHook(model, Threat(flips=1), attacks=[chosen], effort="fast", **options)
    hook.update(batch)
    return hook.compute().failures


def test_it_may_normalise_the_adjacency_or_not(case):
    model, batch = case
    plain, normalised = (
        attack(model, batch, Threat(flips=1), DeepRobustAttack(Steepest, normalise=flag)) for flag in (False, True)
    )
    assert (plain.attacked_margin < margin(model, batch) - 1e-6).any()
    assert torch.equal(plain.edge_index, normalised.edge_index)


def test_a_factory_with_scipy_matrices(case):
    seen = []

    def unchanged(adjacency):
        seen.append(sp.issparse(adjacency))
        return adjacency

    chosen = DeepRobustAttack(lambda model, nnodes: returning(unchanged)(model, nnodes), "mine", sparse=True)
    assert not failures(case, chosen)
    assert seen == [True] * 4


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (lambda adj: 1 // 0, "ZeroDivisionError"),
        (lambda adj: None, "not an adjacency matrix"),
        (lambda adj: np.zeros((2, 2)), "not an adjacency matrix"),
        (lambda adj: adj + 0.5, "not a simple undirected graph"),
        (lambda adj: adj * torch.nan, "not a simple undirected graph"),
        (lambda adj: torch.ones_like(adj).triu(), "not a simple undirected graph"),
        (lambda adj: 1 - adj, "more flips than the budget"),
    ],
)
def test_a_failure_is_counted_and_named(case, result, reason):
    ((stated, count),) = failures(case, DeepRobustAttack(returning(result)))["Fixed"].items()
    assert count == 4
    assert reason in stated


def test_a_gradient_of_a_black_box_is_refused(case):
    found = failures(case, DeepRobustAttack(Steepest), blackbox=True)
    assert found == {"Steepest": {"a black box has no gradient with respect to its edges": 4}}


def test_an_instance_is_refused():
    with pytest.raises(TypeError, match="pass the attack's class"):
        DeepRobustAttack(Steepest(None, 3))
