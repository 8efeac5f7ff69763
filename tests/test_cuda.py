"""On a GPU every feature runs where the model is, and gives the CPU's verdicts."""

import copy
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch_geometric.data import Batch

from pyg_bound import BoundHook, Threat
from pyg_bound.attacks import attack
from pyg_bound.attacks.base import ATTACKS
from pyg_bound.attacks.learned import Learned, fit_policy, rank_flips, record
from pyg_bound.defenses import DEFENSES, defend, load_weights, save_weights
from pyg_bound.explain import explain_change, ranking_thickness, saliency
from pyg_bound.uncertainty import LinUProp
from tests.support.zoo import ZOO
from tests.test_hook import THREATS, report_of, sample

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@contextmanager
def reduced_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda"):
            yield
    finally:
        torch.set_float32_matmul_precision("highest")


def both(name="gcn", count=12):
    model, graphs = sample(name, count)
    model, graphs = model.float(), [graph.apply(torch.Tensor.float, "x") for graph in graphs]
    return model, graphs, copy.deepcopy(model).cuda(), [graph.clone().cuda() for graph in graphs]


@pytest.mark.parametrize("name", ZOO)
def test_proofs_equal_the_cpus_under_tf32_and_autocast(name):
    model, graphs, on_gpu, moved = both(name, 6)
    for threat in (Threat(0.2), Threat(flips=2), Threat(0.05, 1), Threat(0.05, "any")):
        expected = report_of(BoundHook(model, threat, attacks=[]), graphs)
        with reduced_precision():
            found = report_of(BoundHook(on_gpu, threat, attacks=[]), moved)
        assert torch.equal(found.certified_margin > 0, expected.certified_margin > 0)
        assert torch.allclose(found.clean_margin, expected.clean_margin, rtol=1e-10, atol=1e-10)
        assert found.bound == pytest.approx(expected.bound)


@pytest.mark.parametrize("blackbox", [False, True])
@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_the_transform_returns_results_where_the_graphs_are(threat, blackbox):
    model, graphs, on_gpu, moved = both(count=6)
    state = torch.cuda.get_rng_state()
    expected, hook = (BoundHook(each, threat, blackbox=blackbox) for each in (model, on_gpu))
    expected = expected(Batch.from_data_list(graphs))
    for batch in map(Batch.from_data_list, (graphs, moved)):
        found = hook(batch)
        assert found.adv_x.device == found.certified_margin.device == batch.x.device == found[1].adv_edge_index.device
        for name in ("attacked_margin", "certified_margin"):
            assert torch.equal(found[name].cpu() > 0, expected[name] > 0)
    assert report_of(hook, moved).failures == {} and torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.parametrize("name", [name for name in ATTACKS if name != "learned"])
def test_every_attack_runs(name):
    model, graphs, on_gpu, moved = both(count=6)
    found, expected = (
        report_of(BoundHook(each, Threat(0.1, 1), attacks=[name], effort="fast"), its)
        for each, its in ((on_gpu, moved), (model, graphs))
    )
    assert found.failures == expected.failures and found.attacked_error == expected.attacked_error


@pytest.mark.parametrize("threat", [Threat(0.05), Threat(0.05, 1)], ids=str)
@pytest.mark.parametrize("name", DEFENSES)
def test_every_defense_trains_and_is_certified(name, threat, tmp_path):
    _, graphs, _, moved = both()
    recipe = replace(DEFENSES[name](), epochs=2)
    model = defend(recipe, moved, threat)
    assert all(tensor.is_cuda for tensor in model.state_dict().values())
    save_weights(model, tmp_path / "weights")
    twin = load_weights(defend(recipe, graphs, threat, train=False), tmp_path / "weights")
    found, expected = (report_of(BoundHook(each, threat, attacks=[]), graphs[:5]) for each in (model, twin))
    assert torch.equal(found.certified_margin > 0, expected.certified_margin > 0)


def test_radius_curve_sensitivity_and_metric():
    def results(model, graphs):
        hook, batch = BoundHook(model, Threat(0.2), held_out=True), Batch.from_data_list(graphs)
        metric = hook.as_metric("bound").to(batch.x.device)
        metric.update(batch)
        tables = hook.curve(batch).to_frame(), hook.sensitivity(graphs[4]).to_frame().select_dtypes("number")
        return (
            hook.certified_radius(batch),
            metric.compute(),
            *(torch.tensor(table.to_numpy(float)) for table in tables),
        )

    model, graphs, on_gpu, moved = both()
    for found, expected in zip(results(on_gpu, moved), results(model, graphs), strict=True):
        assert torch.allclose(found.cpu(), expected, rtol=0.03, equal_nan=True)


def close_on_both(results, name="gcn", **tolerance):
    model, graphs, on_gpu, moved = both(name)
    for found, expected in zip(results(on_gpu, moved), results(model, graphs), strict=True):
        assert found.is_cuda and torch.allclose(found.cpu(), expected, equal_nan=True, **tolerance)


@pytest.mark.parametrize("name", ["gcn", "gat", "sage-max"])
def test_explaining_a_change(name):
    def results(model, graphs):
        after = graphs[7].clone()
        after.edge_index = graphs[6].edge_index
        found = explain_change(model, graphs[7], after, size=2)
        assert str(found) and len(found.to_frame()) and found.plot()
        return found.contributions, found.edges

    close_on_both(results, name, atol=1e-8)


@pytest.mark.parametrize("over", ["edges", "nodes"])
def test_the_stability_of_a_ranking(over):
    def results(model, graphs):
        batch = Batch.from_data_list(graphs)
        assert str(ranking_thickness(model, batch, k=2, eps=0.1, over=over))
        return [saliency(model, batch, over)[f"{over[:-1]}_mask"]]

    close_on_both(results, "gcn-reversed", atol=1e-6)


def test_a_learned_attack():
    def results(model, graphs):
        policy = fit_policy(record(model, graphs, Threat(flips=2), ["greedy"]), experts=(1,))
        assert len(rank_flips(policy, model, graphs[7]))
        attacks = [Learned(policy), Learned(policy, samples=2)]
        return [attack(model, Batch.from_data_list(graphs), Threat(flips=2), attacks).attacked_margin > 0]

    close_on_both(results)


def test_uncertainty():
    def results(_, graphs):
        batch = Batch.from_data_list(graphs)
        found = LinUProp(epsilon=0.01).analyse(batch.x.argmax(1), batch.edge_index, batch.x[:, 0] > 0)
        assert len(found.query(3, "confidence")) == 3 and found.spectral_radius() < 1
        return found.widths, found.influence(), found.logits, found.graph_scores(batch.batch)

    close_on_both(results, atol=1e-4)
