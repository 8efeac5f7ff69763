import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Batch, Data

from pyg_bound import BoundHook, Threat
from pyg_bound.attacks import Attack, Beam, attack, candidates
from pyg_bound.attacks.deeprobust import ImagePGD
from tests.support.graphs import case, labelled_by, margin, pgd, random_graph, rewirings, undirected
from tests.support.zoo import Custom


def robust(model, graphs, budget):
    return torch.stack([margin(model, rewirings(graph, budget)).min() for graph in graphs]).detach()


def confident(name, sizes):
    """A model whose margins are too wide to break, so that no attack stops early."""
    model, _, graphs, _ = case(name, 2, sizes)
    model.head.bias.data[0] += 50
    return model, graphs, labelled_by(model, graphs)


@pytest.mark.parametrize("name", ["gcn", "gat", "sage-max", "edge-values"])
@pytest.mark.parametrize("blackbox", [False, True])
def test_exhaustive_finds_the_worst_single_flip(name, blackbox):
    model, graphs, batch = confident(name, (1, 2, 5, 9))
    out = BoundHook(model, Threat(flips=1), attacks=["exhaustive"], effort="fast", blackbox=blackbox)(batch)
    assert torch.allclose(out.attacked_margin, robust(model, graphs, 1), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "threat", "budget"), [("beam", Threat(flips=2), 2), ("rewire", Threat(flips="any"), 10)]
)
@pytest.mark.parametrize("blackbox", [False, True])
def test_searches_get_most_of_the_way_to_brute_force(name, threat, budget, blackbox):
    model, graphs, batch = confident("gcn", (3, 4, 5, 5))
    out = BoundHook(model, threat, attacks=[name], effort="fast", blackbox=blackbox)(batch)
    assert (out.clean_margin - out.attacked_margin).sum() >= 0.8 * (
        out.clean_margin - robust(model, graphs, budget)
    ).sum()


@pytest.mark.parametrize(("name", "share"), [("fgsm", 0.8), ("pgd", 0.97), ("spsa", 0.6)])
def test_feature_attacks_match_a_plain_reference(name, share):
    model, _, batch = confident("gcn", (1, 3, 6, 6))
    out, clean = attack(model, batch, Threat(0.2), name), margin(model, batch)
    assert torch.allclose(margin(model, out), out.attacked_margin)
    assert (clean - out.attacked_margin).sum() >= share * (clean - pgd(model, batch, 0.2)).sum()


def test_the_joint_attack_beats_either_half():
    model, _, batch = confident("gcn", (4, 6, 8))
    reached = {name: attack(model, batch, Threat(0.2, 1), name).attacked_margin for name in ("joint", "pgd", "beam")}
    gain = reached["pgd"].minimum(reached["beam"]) - reached["joint"]
    assert gain.min() > -1e-4
    assert gain.max() > 0.01


def test_a_standalone_attack_returns_a_working_batch():
    model, _, batch = confident("gcn", (4, 30, 8))
    out = attack(model, batch, Threat(flips=40), Beam(width=1))
    assert torch.allclose(margin(model, Batch.from_data_list(out.to_data_list())), out.attacked_margin)
    assert (out.attacked_margin < margin(model, batch)).all()


def test_a_graph_too_large_to_scan_is_attacked_by_sampling(monkeypatch):
    monkeypatch.setattr(candidates, "MAX_SCANNED_NODES", 10)
    model, _, batch = confident("gcn", (4, 40))
    assert (attack(model, batch, Threat(flips=1), "greedy").attacked_margin < margin(model, batch)).all()


def test_a_model_without_gradients_is_still_attacked():
    torch.manual_seed(0)
    model = Custom(
        lambda m, d: m.head(gnn.global_mean_pool(d.x.detach().mul(9).round() / 9, d.batch)), head=nn.Linear(3, 2)
    )
    hook = BoundHook(model.double(), Threat(3.0), blackbox=True)
    hook.update(labelled_by(model, [random_graph(3, seed) for seed in range(4)]))
    report = hook.compute()
    assert report.broken_by == {"spsa": 4}
    assert "no gradient" in str(report)


class Cheat(Attack):
    name, moves_features, flips_edges = "cheat", True, True

    def __init__(self, change):
        self.perturb = lambda task: change(task.clean)

    def perturb(self, task): ...


def fails_on_big(graphs):
    if graphs.sizes.max() > 4:
        raise MemoryError("too big")
    return graphs


@pytest.mark.parametrize(
    ("change", "failures"),
    [
        (lambda g: g.with_x(g.x + 0.11), {"its result lies outside the threat": 2}),
        (lambda g: g.with_x(g.x * torch.nan), {"its result lies outside the threat": 2}),
        (lambda g: g.with_edges(g.edge_index[:, :0]), {"its result lies outside the threat": 2}),
        (lambda g: g.with_edges(g.edge_index[:, 1:]), {"its result lies outside the threat": 1}),
        (lambda g: g.with_y(1 - g.y), None),
        (fails_on_big, {"MemoryError: too big": 1}),
    ],
)
def test_an_attack_that_cheats_or_fails_is_named_and_changes_no_verdict(change, failures):
    model = case("gcn", 0, (1,))[0]
    graphs = [Data(x=random_graph(size, 0).x, edge_index=undirected([(0, 1), (1, 2)])) for size in (3, 5)]
    hook = BoundHook(model, Threat(0.1, 1), attacks=[Cheat(change)], effort="fast")
    hook.update(labelled_by(model, graphs))
    report = hook.compute()
    assert report.failures.get("cheat") == failures
    assert torch.equal(report.attacked_margin, report.clean_margin)


def test_auto_spends_deeprobust_only_on_undecided_graphs(monkeypatch):
    seen, perturb = [], ImagePGD.perturb
    monkeypatch.setattr(ImagePGD, "perturb", lambda self, task: seen.append(len(task.clean)) or perturb(self, task))
    model, _, graphs, _ = case("gin", 1, [5] * 30)
    hook = BoundHook(model, Threat(0.3), effort="fast")
    hook.update(Batch.from_data_list(graphs))
    status = hook.compute().to_frame().status.value_counts()
    assert min(status["verified"], status["broken"]) > 0
    assert seen == [status["undecided"]]
