import pytest
import torch
from hypothesis import given
from torch_geometric.utils import to_undirected

from pyg_bound.uncertainty import ConvergenceError, LinUProp
from pyg_bound.uncertainty.ranking import largest, unit_range
from tests.support.graphs import SEEDS
from tests.uncertainty.cases import CLASSES, LABELS, NODES, PATH, case, close, every_kind


def chain(length, ring=False):
    nodes = torch.arange(length if ring else length - 1)
    return to_undirected(torch.stack([nodes, (nodes + 1) % length]))


@every_kind
@given(seed=SEEDS)
def test_beliefs_on_a_tree_are_the_exact_marginals(kind, seed):
    problem = case(kind, seed, strength=0.9, tree=True)
    states = torch.cartesian_prod(*[torch.arange(CLASSES)] * NODES)
    joint = problem.table[torch.arange(NODES), states].prod(1)
    for (u, v), centred in zip(problem.edge_index.T, problem.couplings(), strict=True):
        if u < v:
            joint *= (centred + 1 / CLASSES)[states[:, u], states[:, v]]
    marginals = torch.stack([column.bincount(joint) for column in states.T]) / joint.sum()
    close(problem.analyse(prior="dirichlet").logits.softmax(1), marginals)


def test_far_nodes_take_the_nearer_label_under_weak_coupling():
    labels = torch.tensor([1] + [-1] * 22 + [2])
    assert LinUProp().analyse(labels, chain(24)).logits.argmax(1).tolist() == [1] * 12 + [2] * 12


def test_hard_constraints_give_finite_beliefs():
    alpha = torch.tensor([[1e30, 1], [1, 1], [1, 1], [1, 1]])
    logits = LinUProp(prior="dirichlet").analyse(alpha, PATH, compatibility=1 - torch.eye(2)).logits
    assert logits.isfinite().all()
    assert logits.argmax(1).tolist() == [0, 1, 0, 1]


def test_beliefs_that_cannot_be_had_are_errors():
    with pytest.raises(ConvergenceError, match="Belief propagation"):
        _ = LinUProp(epsilon=0.3, max_steps=2).analyse(LABELS, PATH).logits
    with pytest.raises(ValueError, match="negative entry"):
        _ = LinUProp(epsilon=0.3).analyse(LABELS, PATH, edge_weight=torch.full((6,), 2.0)).logits
    with pytest.raises(ValueError, match="widths alone"):
        case("shared", 0).analyse().query(1, "confidence")


@given(seed=SEEDS)
def test_both_rules_follow_their_definitions(seed):
    result, pool = case("shared", seed).analyse(prior="dirichlet"), torch.tensor([1, 2, 4, 5, 7, 8])
    width, confidence = result.widths[pool].sum(1), result.logits[pool].softmax(1).amax(1)
    scaled = [(score - score.min()) / (score.max() - score.min()) for score in (confidence, width)]
    assert result.query(4, pool=pool).equal(pool[width.topk(4).indices])
    assert result.query(4, "confidence", pool).equal(pool[(scaled[0] - scaled[1]).argsort()[:4]])


@pytest.mark.parametrize("rule", ["width", "confidence"])
def test_only_unlabelled_nodes_are_asked_for(rule):
    assert sorted(LinUProp().analyse(LABELS, PATH, torch.tensor([0, 2])).query(9, rule).tolist()) == [1, 3]
    assert LinUProp().analyse(LABELS, PATH, torch.tensor([0, 1, 2])).query(1, rule).tolist() == [3]
    assert LinUProp().analyse(LABELS, PATH).query(1, rule).tolist() == []


@pytest.mark.parametrize("rule", ["width", "confidence"])
def test_ties_are_broken_by_the_seed_alone(rule):
    result = LinUProp(num_classes=3).analyse(torch.full((5,), -1), chain(5, ring=True))
    state = torch.get_rng_state()
    assert {int(result.query(1, rule, seed=seed)) for seed in range(40)} == set(range(5))
    assert result.query(5, rule, seed=3).equal(result.query(5, rule, seed=3))
    assert torch.get_rng_state().equal(state)


def test_rounding_does_not_decide_a_tie():
    scores = torch.tensor([0.1 + 0.2, 0.3, 0.29], dtype=torch.float64)
    assert {int(largest(scores, 1, seed)) for seed in range(20)} == {0, 1}
    assert unit_range(scores[:2]).tolist() == [0, 0]


def test_a_run_of_close_scores_is_not_one_tie():
    assert largest(1 + torch.arange(10_000) * 2e-7, 5, seed=0).min() > 9_980
