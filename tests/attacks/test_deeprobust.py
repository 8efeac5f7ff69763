"""One contract, run over each of DeepRobust's attacks."""

import copy
import random
import sys
import warnings
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

from pyg_bound import BoundHook, Threat
from pyg_bound.attacks import ATTACKS, Task, attack
from pyg_bound.attacks.deeprobust import PRBCD, Metattack, MinMax, TopologyPGD
from pyg_bound.attacks.deeprobust.victim import NO_EDGE_GRADIENT, Victim
from pyg_bound.attacks.schedule import automatic
from pyg_bound.attacks.seeding import content_seeds
from pyg_bound.intake import read_graphs
from pyg_bound.lowering import Replica, Subject
from tests.support.graphs import build, labelled_by, margin, random_graph, rewirings, undirected

#: The file and function of DeepRobust's that does each attack's work.
SOURCES = {
    "pgd": ("pgd.py", "pgd_attack"),
    "fgsm": ("fgsm.py", "fgm"),
    "topology_pgd": ("topology_attack.py", "PGDAttack.attack"),
    "minmax": ("topology_attack.py", "MinMax.attack"),
    "fga": ("fga.py", "FGA.attack"),
    "ig": ("ig_attack.py", "IGAttack.attack"),
    "prbcd": ("prbcd.py", "PRBCD.attack"),
    "dice": ("dice.py", "DICE.attack"),
    "random": ("random_attack.py", "Random.attack"),
    "metattack": ("mettack.py", "Metattack.attack"),
    "nettack": ("nettack.py", "Nettack.attack"),
}
FEATURES = ["pgd", "fgsm"]
GRADIENT = ["topology_pgd", "minmax", "fga", "ig", "prbcd"]
FORWARD_ONLY = ["dice", "random", "metattack", "nettack"]
SHORT = {
    "topology_pgd": TopologyPGD(epochs=10),
    "minmax": MinMax(epochs=10),
    "prbcd": PRBCD(epochs=10),
    "metattack": Metattack(steps=3),
}
EPS = 0.1


def make(name):
    return SHORT.get(name) or ATTACKS[f"deeprobust.{name}"]()


def graph(nodes, pairs, seed=0):
    """Its features reach well outside [0, 1]."""
    return Data(x=2 * random_graph(nodes, seed).x, edge_index=undirected(pairs))


def ring(nodes, seed=0, extra=()):
    return graph(nodes, [*((node, (node + 1) % nodes) for node in range(nodes)), *extra], seed)


def ordinary():
    return [ring(5, 1, [(0, 0), (3, 3)]), ring(7, 2, [(1, 4)]), ring(6, 3)]


def task_for(model, graphs, budget=2, blackbox=False):
    threat = Threat(eps=EPS, flips=1)
    with torch.no_grad():
        replica = Replica(model)
        clean = read_graphs(labelled_by(model, graphs), threat, replica.device)
        subject = Subject.of(replica, clean, threat, blackbox)
    return Task(subject, clean, clean, EPS, budget, content_seeds(clean, 0))


def edge_sets(graphs):
    return [sorted(map(tuple, graphs.select(index[None]).edge_index.T.tolist())) for index in graphs.indices]


@torch.no_grad()
def run(chosen, task):
    """The attack's result, which must lie within the threat."""
    found = chosen.perturb(task)
    assert torch.equal(found.ptr, task.clean.ptr)
    if chosen.moves_features:
        assert (found.x - task.clean.x).norm(dim=1).max() <= task.eps * (1 + 1e-9)
        assert edge_sets(found) == edge_sets(task.worst)
        return found
    assert found.x is task.worst.x
    for before, after in zip(edge_sets(task.clean), edge_sets(found), strict=True):
        changed = set(before) ^ set(after)
        assert after == sorted({(target, source) for source, target in after})
        assert len(changed) <= 2 * task.budget
        assert all(source != target for source, target in changed)
    return found


@cache
def attacked(name):
    task = task_for(build("gcn"), ordinary())
    return task, run(make(name), task)


def test_all_are_registered():
    assert {name for name in ATTACKS if name.startswith("deeprobust.")} == {f"deeprobust.{name}" for name in SOURCES}


@pytest.mark.parametrize("name", SOURCES)
def test_lowers_a_margin(name):
    task, found = attacked(name)
    lower = task.margins(found) < task.margins(task.clean)
    assert not task.failures
    assert lower.all() if name in [*FEATURES, "fga"] else lower.any()


@pytest.mark.parametrize("name", SOURCES)
def test_is_independent_of_batch_size_and_order(name):
    task, together = attacked(name)
    for index in (torch.tensor([2, 0]), torch.tensor([1])):
        found, expected = run(make(name), task.select(index)), together.select(index)
        assert edge_sets(found) == edge_sets(expected)
        torch.testing.assert_close(found.x, expected.x, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", SOURCES)
def test_runs_their_code_and_leaves_no_trace(name, capfd):
    model = build("gcn")
    task = task_for(model, ordinary()[:1])
    tensors = [*model.parameters(), *task.subject.replica.module.parameters(), *task.subject.program.weights.values()]
    tensors += [task.clean.x, task.clean.edge_index, task.clean.y]

    def state():
        generators = random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()
        return generators, [(tensor.tolist(), tensor.requires_grad, tensor.grad) for tensor in tensors]

    before, called, profiler = state(), set(), sys.getprofile()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sys.setprofile(lambda frame, event, _: called.add(frame.f_code))
        try:
            run(make(name), task)
        finally:
            sys.setprofile(profiler)
    theirs = [code for code in called if "deeprobust" in code.co_filename and "pyg_bound" not in code.co_filename]
    assert SOURCES[name] in {(Path(code.co_filename).name, code.co_qualname) for code in theirs}
    assert state() == before
    assert not caught and not task.failures
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("budget", [1, 2**62])
@pytest.mark.parametrize("name", SOURCES)
def test_survives_odd_graphs(name, budget):
    graphs = [graph(1, []), graph(2, [(0, 1)]), graph(3, []), graph(4, combinations(range(4), 2))]
    graphs += [graph(2, []), graph(1, [(0, 0)]), graph(6, [(1, 2), (1, 3), (1, 4)]), graph(4, [(0, 1), (2, 3)])]
    graphs.append(Data(x=torch.zeros(4, 3, dtype=torch.float64), edge_index=ring(4).edge_index))
    task = task_for(build("gcn-no-loops"), graphs, budget)
    found = run(make(name), task)
    stated = {"dice": {"no unlike nodes are left to join"}, "nettack": {"fewer than 3 nodes have an edge"}}
    assert {reason for _, reason in task.failures} == stated.get(name, set())
    assert all(edge_sets(found)[index] == edge_sets(task.clean)[index] for index, _ in task.failures)


@pytest.mark.parametrize("name", ["pgd", "fgsm", "fga", "random"])
def test_builds_on_the_other_kind_of_attack(name):
    task = task_for(build("gcn"), ordinary())
    worst = task.clean.with_x(task.clean.x + EPS / 2).toggled(torch.tensor([0, 0]), torch.tensor([1, 2]))
    chosen = make(name)
    found = run(chosen, task.starting_from(worst))
    assert not torch.equal(found.x, worst.x) if chosen.moves_features else edge_sets(found) != edge_sets(worst)


@pytest.mark.parametrize("name", FEATURES)
def test_each_node_has_its_own_ball_however_confident_the_model(name):
    task = task_for(build("gcn-reversed"), ordinary())
    program = task.subject.program
    loud = program.with_weights({key: 1e4 * value for key, value in program.weights.items() if "head" in key})
    task = replace(task, subject=replace(task.subject, program=loud))
    assert task.margins(task.clean).min() > 100
    assert (run(make(name), task).x - task.clean.x).norm(dim=1).min() > 0.9 * EPS


@pytest.mark.parametrize("name", FEATURES)
def test_a_zero_gradient_moves_nothing(name):
    task = task_for(build("gcn", scale=0.0), ordinary())
    assert torch.equal(run(make(name), task).x, task.clean.x)


@pytest.mark.parametrize("name", FEATURES)
def test_a_model_without_gradient_is_reported(name):
    model = build("gcn")
    model.finish = torch.Tensor.detach
    task = task_for(model, ordinary(), blackbox=True)
    assert run(make(name), task) is task.worst
    assert task.failures == [(index, "the model has no gradient with respect to its features") for index in range(3)]


@pytest.mark.parametrize("name", [*GRADIENT, *FORWARD_ONLY])
def test_black_boxes(name):
    task = task_for(build("gcn"), ordinary(), blackbox=True)
    found = run(make(name), task)
    assert task.failures == [(index, NO_EDGE_GRADIENT) for index in range(3) if name in GRADIENT]
    assert edge_sets(found) == edge_sets(task.clean if name in GRADIENT else attacked(name)[1])


@pytest.mark.parametrize("name", [*GRADIENT, *FORWARD_ONLY])
def test_only_the_sparse_attacks_take_a_large_graph(name):
    task = task_for(build("gcn"), [ring(300)])
    found = run(PRBCD(epochs=4, block=500) if name == "prbcd" else make(name), task)
    if name in ("prbcd", "dice", "random"):
        assert not task.failures and edge_sets(found) != edge_sets(task.clean)
    else:
        assert task.failures == [(0, f"more than {128 if name == 'ig' else 256} nodes")]


@pytest.mark.parametrize("layer", ["gcn", "gin", "sage", "sage-max", "gat", "cheb", "edge-values", "binary"])
def test_the_victim_is_the_model(layer):
    model, graphs = build(layer), ordinary()[:1]
    task = task_for(model, graphs)
    victim, expected = Victim(task.subject, task.clean), task.subject.replica.logits(task.clean).log_softmax(1)
    for adj in (victim.dense(), victim.dense().requires_grad_()):
        torch.testing.assert_close(victim(None, adj), expected.expand(5, -1))
    found = run(make("fga"), replace(task, budget=1))
    assert margin(model, rewirings(graphs[0], 1)).min() - 1e-9 <= task.margins(found) < task.margins(task.clean)


def test_the_bisection_ends_on_steep_gradients():
    task = task_for(build("gcn", scale=6.0), ordinary())
    # On a misclassified graph the cross-entropy is at its steepest.
    clean = task.clean.with_y((task.clean.y + 1) % 3)
    task = replace(task, clean=clean, worst=clean, budget=1)
    assert edge_sets(run(make("topology_pgd"), task)) != edge_sets(clean)
    assert not task.failures


def test_auto_keeps_them_for_undecided_graphs():
    def theirs(attacks):
        return {each.name for each in attacks if each.name.startswith("deeprobust.")}

    schedule = automatic(task_for(build("gcn"), ordinary()), any_adjacency=False)
    assert not theirs(schedule.opening + schedule.unproved)
    assert theirs(schedule.undecided) == {"deeprobust.fgsm", "deeprobust.pgd", "deeprobust.fga"}
    black_box = automatic(task_for(build("gcn"), ordinary(), blackbox=True), any_adjacency=False)
    assert "deeprobust.fga" not in theirs(black_box.undecided)


def test_by_name_under_inference_mode():
    model = build("gcn").float()
    batch = labelled_by(model, [Data(x=each.x.float(), edge_index=each.edge_index) for each in ordinary()])
    names, threat = ["deeprobust.pgd", "deeprobust.fga"], Threat(eps=EPS, flips=1)
    with torch.inference_mode():
        hook = BoundHook(model, threat, attacks=names, effort="fast")
        out, alone = hook(copy.copy(batch)), attack(model, batch, threat, names)
    assert isinstance(alone, Batch)
    assert (out.attacked_margin < out.clean_margin).all()
    torch.testing.assert_close(alone.attacked_margin, out.attacked_margin)
