"""Recording, fitting and replaying on graphs."""

import json
import random
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool
from torch_geometric.utils import to_dense_adj

from pyg_bound import BoundHook, InvalidGraphError, Threat
from pyg_bound.attacks import Greedy, attack
from pyg_bound.attacks.learned import (
    Expert,
    Learned,
    Policy,
    Recording,
    fit_policy,
    fitting,
    rank_flips,
    record,
    record_observed,
    replay,
)
from pyg_bound.attacks.learned.features import State
from pyg_bound.lowering import Subject
from pyg_bound.program import influence
from tests.support.graphs import SEEDS, build, case, labelled_by, margin, random_graph, undirected
from tests.support.zoo import Custom

TWO = Threat(flips=2)
STEEPEST = Policy(experts=[Expert(weights={"gradient": 5})])
PLANTED = Policy(experts=[Expert(weights={"removal": 3, "degree_sum": 1}), Expert(weights={"similarity": -5})])


@cache
def setting(count=60):
    """A model whose margins are too wide to break, so that no attack stops early."""
    model = build("gcn", seed=2)
    model.head.bias.data[0] += 50
    graphs = [random_graph(5 + seed % 6, seed) for seed in range(count)]
    return model, graphs, labelled_by(model, graphs)


@cache
def greedy_recording():
    return record(*setting()[:2], TWO, Greedy())


def flips_between(clean, attacked):
    dense = [to_dense_adj(graph.edge_index, max_num_nodes=clean.num_nodes)[0] for graph in (clean, attacked)]
    return {tuple(pair) for pair in (dense[0] != dense[1]).triu().nonzero().tolist()}


def test_the_features_are_those_of_the_dense_graph():
    model, graph = (
        setting()[0],
        Data(x=random_graph(6, 0).x, edge_index=undirected([(0, 1), (1, 2), (0, 2), (2, 3), (3, 4), (4, 4)])),
    )
    frame = rank_flips(PLANTED, model, graph)
    adjacency = to_dense_adj(graph.edge_index, max_num_nodes=6)[0].double().fill_diagonal_(0)
    degree = adjacency.sum(0)
    rank = torch.linalg.solve(torch.eye(6) - 0.85 * adjacency / degree.clamp(min=1), torch.full_like(degree, 0.15))
    excess = rank - 0.15 - 0.85 * degree / degree.mean()
    assert (
        len(frame) == 15 and frame.probability.sum() == pytest.approx(1) and frame.probability.is_monotonic_decreasing
    )
    for (i, j), row in frame.iterrows():
        expected = [adjacency[i, j], degree[i] + degree[j], abs(degree[i] - degree[j]), adjacency[i] @ adjacency[j]]
        expected += [torch.cosine_similarity(graph.x[i], graph.x[j], 0), excess[i] + excess[j]]
        assert list(row["removal":"pagerank"]) == pytest.approx(list(map(float, expected)), abs=1e-2)
    assert (frame.gradient.max(), frame.gradient.mean()) == pytest.approx((1, 0))


@given(seed=SEEDS)
def test_each_recorded_flip_is_the_chosen_column_among_those_not_yet_made(seed):
    _, program, _, graphs = case("gcn", seed, (3, 7, 12, 4))
    state = State(Subject(None, program), graphs, graphs, 3).after(torch.tensor([[0, 1]] * 4))
    for index, pairs, table in state.blocks(gradient=True):
        probability = PLANTED.mixture(graphs.device).log_probabilities(table).exp()
        assert torch.equal(probability > 0, (pairs[:, 1] < graphs.sizes[index, None]) & (pairs[:, 1] > 1))
        assert (probability.sum(1) - 1).abs().max() < 1e-12 and (table.context[:, 3] == 1 / 3).all()
    step = greedy_recording().steps[seed % 2].select(torch.tensor([seed % 20, 20 + seed % 20]))
    for (_, table), (index, pairs, _) in zip(Recording((step,)).tables(), step.state.blocks(True), strict=True):
        assert torch.equal(pairs[table.chosen], step.pairs[index])


def test_a_graph_that_spans_several_tiles_has_the_same_table(monkeypatch):
    model, graph = setting()[0], random_graph(20, 1)
    whole = rank_flips(STEEPEST, model, graph).sort_index()
    monkeypatch.setattr(influence, "_TILE", 128)
    assert np.allclose(rank_flips(STEEPEST, model, graph).sort_index(), whole)


def test_flips_are_recorded_in_full_and_in_the_order_that_lowers_the_margin_most():
    model, graphs, batch = setting()
    attacked = attack(model, batch, Threat(flips=3), "deeprobust.random").to_data_list()
    at = next(at for at in range(60) if len(flips_between(graphs[at], attacked[at])) == 3)
    left = flips_between(graphs[at], attacked[at])
    for step in record_observed(model, graphs[at], attacked[at], Threat(flips=3)).steps:
        versions = {pair: step.state.after(torch.tensor([pair])).current for pair in left}
        batches = {p: Batch.from_data_list([Data(x=g.x, edge_index=g.edge_index, y=g.y)]) for p, g in versions.items()}
        best = min(left, key=lambda pair: margin(model, batches[pair]).item())
        assert tuple(step.pairs[0].tolist()) == best
        left.remove(best)
    assert not left


def test_recordings_mix_keep_harmless_flips_and_split_by_graph():
    model, graphs, _ = setting()
    mixed = greedy_recording() + record(model, DataLoader(graphs, 7), Threat(0.1, 2), "deeprobust.random")
    assert mixed.sources == {"greedy": len(greedy_recording()), "deeprobust.random": 120}
    kept, held_out = ({int(origin) for step in side.steps for origin in step.origin} for side in mixed.split())
    assert (len(kept), len(held_out), kept & held_out) == (48, 12, set())
    shares = PLANTED.responsibilities(mixed)
    assert set(shares.index) == set(mixed.sources) and np.allclose(shares.sum(axis=1), 1)


@pytest.mark.parametrize("candidates", [128, 16])
def test_planted_experts_and_their_number_are_recovered_from_graphs(candidates, monkeypatch):
    monkeypatch.setattr(fitting, "_CACHED_PAIRS", 1000 * candidates // 2)
    recording = record(*setting(600)[:2], Threat(flips=1), Learned(PLANTED, samples=1))
    policy = fit_policy(recording, (1, 2), candidates=candidates, restarts=2)
    assert len(policy.experts) == 2 and policy.held_out[2] > policy.held_out[1] + 0.1
    true, found = (each.mixture(torch.device("cpu")) for each in (PLANTED, policy))
    assert torch.cosine_similarity(true.theta[:, None], found.theta / found.scale[:7], dim=2).amax(1).min() > 0.95


def test_an_expert_whose_gain_is_within_the_noise_is_not_kept():
    noise = torch.tensor([1.0, -1.0] * 50)
    assert fitting._fewest_as_good({1: noise - 0.5, 2: noise * 0, 3: noise + 0.05}) == 2
    assert fitting._fewest_as_good({1: noise - 0.5, 2: noise * 0, 3: noise + 0.2}) == 3


def test_a_fitted_policy_attacks_unseen_graphs_nearly_as_well_as_its_teacher():
    model, batch = setting()[0], Batch.from_data_list(setting(600)[1][100:160])
    attacks = [Learned(fit_policy(greedy_recording(), 2)), "greedy", Learned(Policy(), samples=1)]
    learned, teacher, uniform = (
        (margin(model, batch) - attack(model, batch, TWO, a).attacked_margin).sum() for a in attacks
    )
    assert learned > 0.8 * teacher > 2 * uniform


@pytest.mark.parametrize(("samples", "flips"), [(0, 3), (2, "any"), (1, "30%")])
def test_the_hook_takes_it_and_no_graph_depends_on_its_batch(samples, flips):
    model = setting()[0]
    graphs = [random_graph(size, size) for size in (1, 2, 4, 6)]
    attacks = [Learned(PLANTED, samples), Learned(STEEPEST)]
    hook = BoundHook(model, Threat(flips=flips), attacks=attacks, effort="fast")
    hook.update(batch := labelled_by(model, graphs))
    report = hook.compute()
    assert not report.failures and report.attacked_margin[-1] < report.clean_margin[-1]
    assert torch.allclose(hook(batch).attacked_margin, torch.cat([hook(graph).attacked_margin for graph in graphs]))


def test_samples_follow_the_mixture_and_the_default_takes_its_maximum():
    model, graph = setting()[0], setting()[1][1]
    expected = rank_flips(PLANTED, model, graph).probability
    state = record(model, graph, TWO, Learned(PLANTED)).steps[0].state
    assert tuple(Learned(PLANTED)._choose(state, torch.tensor([0]))[0].tolist()) == expected.index[0]
    drawn = Learned(PLANTED, samples=1)._choose(state.select(torch.zeros(4000).long()), torch.arange(4000))
    assert max(abs((drawn == torch.tensor(pair)).all(1).double().mean() - p) for pair, p in expected.items()) < 0.025


def test_what_it_cannot_do_is_reported(monkeypatch):
    model, graphs, _ = setting()
    blind = fit_policy(greedy_recording(), 2, gradient=False)

    def failures(policy, **options):
        hook = BoundHook(model, Threat(flips=1), attacks=[Learned(policy)], effort="fast", **options)
        hook.update(Batch.from_data_list(graphs[:6]))
        return hook.compute().failures

    assert not failures(blind, blackbox=True)
    assert "without the gradient" in str(failures(STEEPEST, blackbox=True))
    monkeypatch.setattr(replay, "MAX_NODES", 8)
    assert failures(blind) == {"learned": {"more than 8 nodes": 2}}


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_it_repeats_in_any_mode_and_leaves_the_generators_alone(mode):
    model, graphs, _ = setting()

    def fitted():
        return fit_policy(record(model, DataLoader(graphs[:10], 4), TWO, "greedy"), (1, 2), candidates=8, restarts=1)

    before = torch.get_rng_state(), random.getstate()
    with mode():
        policy = fitted()
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert policy == fitted() and all(parameter.grad is None for parameter in model.parameters())


def test_graphs_without_features_or_labels_are_recorded_and_attacked():
    def step(model, data):
        ones = model.conv.bias.new_ones(len(data.batch), 1)
        return global_mean_pool(model.conv(ones, data.edge_index), data.batch)

    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Custom(step, conv=GCNConv(1, 2))
    graphs = [Data(edge_index=graph.edge_index, num_nodes=graph.num_nodes) for graph in setting()[1][:8]]
    policy, batch = fit_policy(record(model, graphs, TWO, "greedy"), 1), Batch.from_data_list(graphs)
    before, after = (attack(model, batch, TWO, attacks).attacked_margin for attacks in ([], [Learned(policy)]))
    assert policy.experts[0].weights["similarity"] == 0 and after.sum() < before.sum()


def test_one_flip_is_enough_to_fit():
    recording = record(setting()[0], setting()[1][0], Threat(flips=1), "greedy")
    policy = fit_policy(recording)
    assert len(policy.experts) == 1 and policy.log_likelihood(recording) > Policy().log_likelihood(recording)


def test_a_policy_prints_and_survives_its_file(tmp_path):
    policy = fit_policy(greedy_recording(), (1, 2))
    policy.save(tmp_path / "policy.json")
    assert Policy.load(tmp_path / "policy.json") == policy
    assert len(str(policy).splitlines()) == 1 + len(policy.experts) and policy.to_frame().gradient.min() > 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PLANTED.model_dump_json()[:40], "damaged"),
        ("{}", "not a policy"),
        (json.dumps({"other": 1, "format_version": 2}), "later pyg_bound .format_version"),
        (PLANTED.model_dump_json().replace("-5.0", "NaN"), "similarity"),
        (PLANTED.model_dump_json().replace("removal", "colour"), "colour"),
        (" " * 200_000, "at most"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    (path := tmp_path / "policy.json").write_text(content)
    with pytest.raises(ValueError, match=f"policy.json.*{cause}"):
        Policy.load(path)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model, graphs: BoundHook(model, TWO, attacks=["learned"]), "needs a policy"),
        (lambda model, graphs: attack(model, graphs[0], TWO, "learned"), "needs a policy"),
        (lambda model, graphs: Learned(PLANTED, samples=-1), "samples"),
        (lambda model, graphs: record(model, graphs, TWO, "pgd"), "flips no edges"),
        (lambda model, graphs: record(model, graphs, TWO, "auto"), "name the attacks"),
        (lambda model, graphs: record(model, graphs, Threat(0.1), "greedy"), "edge flips"),
        (lambda model, graphs: record(model, [], TWO, "greedy"), "no graphs"),
        (lambda model, graphs: record(model, Data(x=torch.ones(2001, 3)), TWO, "greedy"), "2,000 nodes"),
        (lambda model, graphs: record(model, Data(x=torch.ones(300, 3)), TWO, "deeprobust.fga"), "256 nodes"),
        (lambda model, graphs: record_observed(model, graphs, graphs[1:], TWO), "60 clean graphs but 59"),
        (lambda model, graphs: record_observed(model, graphs[0], graphs[1], TWO), "number of nodes"),
        (lambda model, graphs: record_observed(model, graphs[5], graphs[11], TWO), "more than the threat"),
        (lambda model, graphs: fit_policy(Recording()), "no flips"),
        (lambda model, graphs: fit_policy(greedy_recording(), []), "experts"),
        (lambda model, graphs: fit_policy(greedy_recording(), ridge=0), "ridge"),
        (lambda model, graphs: rank_flips(PLANTED, model, setting()[2]), "one graph"),
    ],
)
def test_bad_input_is_refused_by_name(call, cause):
    with pytest.raises((ValueError, InvalidGraphError), match=cause):
        call(*setting()[:2])
