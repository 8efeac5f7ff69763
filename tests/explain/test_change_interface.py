"""What a user passes, what comes back, and what is left alone."""

import copy
import random

import matplotlib.pyplot as plt
import pytest
import torch
import torch_geometric.nn as gnn
from torch_geometric.data import Batch, Data

from benchmarks.explain_change import OURS, study
from pyg_bound import BoundHook, InvalidGraphError, Threat
from pyg_bound.attacks import Greedy
from pyg_bound.explain import explain_change
from pyg_bound.explain.change import estimates, selection
from tests.support.graphs import build, labelled_by, random_graph, undirected
from tests.support.zoo import Custom

X = random_graph(5, 0).x.float()
BEFORE = Data(x=X, edge_index=undirected([(0, 1), (1, 2), (2, 3)]))
AFTER = Data(x=X, edge_index=undirected([(3, 2), (0, 1), (4, 0), (1, 3)]))


def test_the_changed_edges_are_listed_once_and_in_order():
    result = explain_change(build("gcn"), BEFORE, AFTER, size=2)
    assert result.edges.T.tolist() == [[0, 4], [1, 2], [1, 3]] and result.contributions.shape == (3, 3)
    frame = result.to_frame()
    assert frame.change.tolist() == ["added", "removed", "added"] and frame.selected.sum() == 2
    assert frame.class_2.tolist() == result.contributions[:, 2].tolist()
    assert "removed 1–2" in repr(result) and "2 of 3 changed edges" in repr(result)


def test_the_transforms_result_is_taken_alone_or_as_after():
    model, listed = build("gcn"), [random_graph(5, seed) for seed in (1, 2, 4)]
    for graph in listed:
        graph.edge_attr = torch.ones(graph.num_edges, 2)
    batch = labelled_by(model, listed)
    out = BoundHook(model, Threat(eps=0.1, flips=2), effort="fast")(batch)
    results = explain_change(model, out)
    for graph, attacked, result in zip(listed, out.to_data_list(), results, strict=True):
        assert 0 < len(result.contributions) <= 2 and result.feature_share.abs().max() > 0
        worst = model(attacked.adv_x, attacked.adv_edge_index, None)[0].detach()
        torch.testing.assert_close(result.logits_after, worst)
        torch.testing.assert_close(explain_change(model, graph, attacked).contributions, result.contributions)
    # Once its own edges differ, the attack that a graph still carries is stale.
    attacked.edge_index = attacked.edge_index[:, :0]
    assert explain_change(model, graph, attacked).removed.all()


@pytest.mark.parametrize("name", ["gin", "gat", "sage-max"])
def test_the_model_the_data_and_the_generators_are_left_alone_in_any_mode(name):
    model = build(name).float().train()
    state, generators = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    expected = explain_change(model, BEFORE, AFTER, size=1)
    with torch.inference_mode(), torch.autocast("cpu"):
        before = Data(x=X.clone(), edge_index=BEFORE.edge_index.clone(), y=torch.tensor([1]))
        result = explain_change(model, before, AFTER)
        assert torch.equal(result.select(1).index, expected.selection.index)
    assert torch.equal(result.contributions, expected.contributions) and "y" in before
    assert model.training and all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]


@pytest.mark.parametrize("name", ["gcn", "gat", "sage-max"])
def test_graphs_without_changes_or_without_edges(name):
    bare = Data(x=X, edge_index=undirected([]))
    same, empty, grown = explain_change(
        build(name), *map(Batch.from_data_list, ([BEFORE, bare, bare], [BEFORE, bare, AFTER]))
    )
    assert same.contributions.shape == empty.contributions.shape == (0, 3) and same.selected_edges.shape == (2, 0)
    assert "0 of 0" in repr(empty) and empty.to_frame().empty and grown.added.all()


def _weighted():
    step = lambda m, d: gnn.global_add_pool(m.conv(d.x, d.edge_index, d.edge_weight), d.batch)  # noqa: E731
    return Custom(step, conv=gnn.GCNConv(3, 2))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"after": None}, ValueError, "pass the changed graph"),
        ({"after": AFTER.edge_index}, TypeError, "not Tensor"),
        ({"after": Data(x=X[:, :2], edge_index=AFTER.edge_index)}, InvalidGraphError, r"\[3\] before"),
        ({"after": Batch.from_data_list([AFTER] * 2)}, InvalidGraphError, "after holds 2"),
        ({"after": Data(x=X[:3], edge_index=AFTER.edge_index)}, InvalidGraphError, "out of range"),
        ({"size": 0}, ValueError, "at least 1"),
        ({"size": 1.5}, TypeError, "integer"),
        ({"goal": "aplied"}, ValueError, "Did you mean 'applied'"),
        ({"swaps": True}, ValueError, "Known: contributions, model, none"),
        ({"method": "path"}, ValueError, "Did you mean 'paths'"),
        ({"method": "paths", "model": build("gat")}, ValueError, "use 'gradients' or 'orders'"),
        ({"node": 0}, ValueError, "a row for each node"),
        ({"node": 5}, InvalidGraphError, "lacks node 5"),
        ({"model": gnn.GCN(3, 4, 1)}, ValueError, "pass node="),
        ({"model": build("gcn", scale=torch.nan)}, ValueError, "NaN"),
        (
            {"model": _weighted(), "before": Data(**BEFORE.to_dict(), edge_weight=torch.arange(6.0))},
            InvalidGraphError,
            "edge_weight",
        ),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        explain_change(**{"model": build("gcn"), "before": BEFORE, "after": AFTER, **changes})


def test_too_much_work_is_refused(monkeypatch):
    monkeypatch.setattr(estimates, "MAX_ORDERED", 2)
    monkeypatch.setattr(selection, "_MAX_EXCHANGES", 1)
    with pytest.raises(ValueError, match="3 changed edges are too many"):
        explain_change(build("sage-max"), BEFORE, AFTER)
    with pytest.raises(ValueError, match="swaps='none'"):
        explain_change(build("gcn"), BEFORE, AFTER, size=1)


def test_the_drawing_keeps_labels_as_text_and_crops_a_large_graph():
    ring = torch.stack([torch.arange(200), torch.arange(200).roll(1)])
    x, labels = random_graph(200, 0).x, [rf"$\bad{node}$" for node in range(200)]
    after = Data(x=x, edge_index=torch.cat([ring, torch.tensor([[7], [100]])], 1))
    result = explain_change(gnn.GCN(3, 4, 2), Data(x=x, edge_index=ring), after, node=100)
    figure = result.plot(labels)
    figure.canvas.draw()
    graph, bars = figure.axes
    assert len(graph.texts) == 60 and {labels[7], labels[100]} <= {text.get_text() for text in graph.texts}
    assert [bar.get_width() for bar in bars.patches] == result.effects.tolist()
    with pytest.raises(ValueError, match="2 entries for 200 nodes"):
        result.plot(["a", "b"])
    assert not explain_change(build("gcn"), BEFORE, BEFORE).plot(pos=X[:, :2]).axes[1].patches
    plt.close("all")


def test_no_method_of_the_study_beats_exhaustive_search():
    ring = undirected((node, (node + 1) % 8) for node in range(8))
    found, _ = study(build("gin"), [Data(x=random_graph(8, seed).x, edge_index=ring) for seed in range(3)], 2)
    totals = {name: kls.sum(2) for name, kls in found.items() if "goal" not in name}
    assert all((total >= totals["exhaustive"] - 1e-12).all() for total in totals.values())
    assert (totals[OURS][:, 2] <= totals[OURS][:, 1] + 1e-12).all()


def test_an_attack_may_stand_on_either_side():
    model, graph = build("gcn"), random_graph(7, 4)
    one, three = (
        BoundHook(model, Threat(flips=n), attacks=[Greedy(stop_early=False)], effort="fast")(
            labelled_by(model, [graph])[0]
        )
        for n in (1, 3)
    )
    forward, backward = explain_change(model, graph, three), explain_change(model, three, graph)
    assert forward.edges.size(1) == 3 and torch.allclose(backward.contributions, -forward.contributions)
    assert torch.allclose(explain_change(model, one, three).logits_before, explain_change(model, one).logits_after)
