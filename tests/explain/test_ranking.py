import copy
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.explain import Explainer, Explanation, GNNExplainer
from torch_geometric.nn import GCNConv, global_mean_pool

from pyg_bound import InvalidGraphError, UnsupportedModelError
from pyg_bound.attacks import FGSM
from pyg_bound.explain import precision_at_k, ranking_thickness, saliency
from tests.support.graphs import build, logits, random_graph, undirected
from tests.support.zoo import Custom

QUICK = {"steps": 3, "restarts": 0, "points": 1}


def ring(size, seed):
    graph = random_graph(size, seed)
    graph.edge_index = undirected([*((i, (i + 1) % size) for i in range(size)), (0, size // 2), (1, 1)])
    return graph


def rings(count=6):
    return Batch.from_data_list([ring(7 + seed % 3, seed) for seed in range(count)])


def test_the_attacked_edges_do_to_the_model_itself_what_is_reported():
    model, batch = build("tag"), rings()
    result = ranking_thickness(model, batch, 3, 0.8, steps=6, restarts=0)
    attacked, (source, target) = result.attacked, batch.edge_index
    weight, x = attacked.edge_scale.clone().requires_grad_(), batch.x
    for conv in model.convs:
        x = model.act(conv(x, batch.edge_index, weight))
    best = model.head(global_mean_pool(x, batch.batch)).topk(2)
    assert best.indices[:, 0].equal(logits(model, batch).argmax(1)) and best.indices[:, 0].equal(attacked.target)
    (gradient,) = torch.autograd.grad((best.values[:, 0] - best.values[:, 1]).sum(), weight)
    dense = x.new_zeros(len(x), len(x)).index_put((source, target), gradient).fill_diagonal_(0)
    torch.testing.assert_close(attacked.edge_mask, (dense + dense.T).abs()[source, target])
    moved = x.new_zeros(6).index_add(0, batch.batch[source], (attacked.edge_scale - 1) ** 2 / 2).sqrt()
    assert (moved <= 0.8 + 1e-12).all() and (attacked.edge_scale[source == target] == 1).all()
    assert precision_at_k(result.explanation, attacked, 3).equal(result.precision)
    assert result.precision.mean() < result.by_attack["random"].precision.mean()
    assert result.explanation.validate() and attacked.validate()
    assert result.to_frame().precision.tolist() == result.precision.tolist() and "no certificate" in str(result)


def test_relu_features_are_attacked_though_their_hessian_is_zero():
    model, batch = build("gin"), rings(12)
    attacks = ["swap", "random", "pgd", FGSM()]
    result = ranking_thickness(model, batch, 3, 0.5, over="nodes", attacks=attacks, steps=10, restarts=0, points=1)
    aimed, *others = (each.precision.mean() for each in result.by_attack.values())
    assert list(result.by_attack) == ["swap", "random", "pgd", "fgsm"] and aimed < min(others) - 0.1
    assert all(delta.norm() <= 0.5 + 1e-12 for delta in (result.attacked.x - batch.x).split(batch.ptr.diff().tolist()))
    assert precision_at_k(result.explanation, saliency(model, result.attacked), 3).equal(result.precision)


def test_results_depend_neither_on_the_batch_nor_on_its_parts(monkeypatch):
    model, batch = build("gin-eps"), rings(3)
    whole, alone = (ranking_thickness(model, data, **QUICK) for data in (batch, batch[2]))
    monkeypatch.setattr("pyg_bound.program.parts._PART", 1)
    split = ranking_thickness(model, batch, **QUICK)
    torch.testing.assert_close(torch.stack(whole.worst)[:, 2:], torch.stack(alone.worst))
    torch.testing.assert_close((whole.worst, whole.attacked.edge_scale), (split.worst, split.attacked.edge_scale))


def test_only_the_thickness_grows_with_the_logits():
    model, batch = build("tag"), rings(3)
    louder = copy.deepcopy(model)
    for parameter in louder.head.parameters():
        parameter.data *= 8
    quiet, loud = (ranking_thickness(each, batch, **QUICK) for each in (model, louder))
    torch.testing.assert_close(loud.worst, quiet.worst._replace(thickness=8 * quiet.thickness))


def test_ties_count_against_and_small_graphs_are_left_out():
    cycle = Data(x=torch.ones(8, 3), edge_index=undirected((i, (i + 1) % 8) for i in range(8)))
    lone = Data(x=torch.ones(1, 3), edge_index=undirected([]))
    blind = Custom(lambda m, d: m.head(global_mean_pool(d.x, d.batch)), head=torch.nn.Linear(3, 2))
    for model in (build("gin"), blind):
        result = ranking_thickness(model, Batch.from_data_list([lone, cycle]), **QUICK)
        assert result.clean.precision[1] == result.precision[1] == result.clean.order[1] == 0
        assert torch.stack(result.worst)[:, 0].isnan().all() and "Left out: 1" in str(result)
    assert ranking_thickness(blind, lone, **QUICK).precision.isnan().all()


def test_without_a_perturbation_the_thickness_is_the_gap():
    result = ranking_thickness(build("gcn"), rings(2), eps=0, **QUICK)
    torch.testing.assert_close(result.worst, result.clean)
    assert (result.precision == 1).all()


def test_an_explanation_names_the_items_and_the_top_set():
    model, graph = build("gcn").float(), ring(8, 0).apply(torch.Tensor.float, "x")
    config = {"mode": "multiclass_classification", "task_level": "graph", "return_type": "raw"}
    explainer = Explainer(model, GNNExplainer(epochs=2), "model", config, node_mask_type="attributes")
    with torch.random.fork_rng():
        theirs = explainer(graph.x, graph.edge_index, batch=torch.zeros(8, dtype=torch.long))
    ours = saliency(model, theirs)
    assert ranking_thickness(model, theirs, 3, **QUICK).clean.precision == precision_at_k(theirs, ours, 3)
    ours.node_mask = 1 / ours.node_mask
    assert ranking_thickness(model, ours, 3, **QUICK).clean.precision == 0


def test_masks_follow_the_users_order_of_edges():
    model, batch = build("gcn"), rings(2)
    shuffled = Data(x=batch.x, edge_index=batch.edge_index.flip(1), batch=batch.batch)
    first, second = saliency(model, batch), saliency(model, shuffled)
    torch.testing.assert_close(first.edge_mask.flip(0), second.edge_mask)
    assert (precision_at_k(first, second, 2) == 1).all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_model_the_data_and_the_generators_are_left_alone(mode):
    model, found = build("stock-gcn").float().train(), []
    before, states = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    numpy_state = np.random.get_state()[1].copy()
    for context in (nullcontext, mode):
        with context():
            batch = rings(2)
            found.append(ranking_thickness(model, batch, attacks="swap", **QUICK).worst)
    assert all(map(torch.equal, *found)) and set(batch.keys()) == set(rings(2).keys()) and batch.x.equal(rings(2).x)
    assert model.training and all(parameter.grad is None for parameter in model.parameters())
    assert all(value.equal(before[key]) for key, value in model.state_dict().items())
    assert states[0].equal(torch.get_rng_state()) and states[1] == random.getstate()
    assert (numpy_state == np.random.get_state()[1]).all()


def test_a_black_box_is_ranked_by_its_nodes_alone():
    model = Custom(lambda m, d: global_mean_pool(m.conv(d.x, d.edge_index).sin(), d.batch), conv=GCNConv(3, 2))
    with pytest.warns(UserWarning, match="black box"):
        result = ranking_thickness(model, rings(2), over="nodes", **QUICK)
    assert (result.thickness < result.clean.thickness).all()
    with pytest.raises(UnsupportedModelError, match="over='nodes'"):
        saliency(model, rings(2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k": 0}, "k must be"),
        ({"k": 2.5}, "k must be"),
        ({"eps": float("nan")}, "eps must be"),
        ({"restarts": -1}, "restarts must be"),
        ({"over": "edge"}, "Did you mean 'edges'"),
        ({"attacks": "eratack"}, "Did you mean 'erattack'"),
        ({"attacks": []}, "attacks is empty"),
        ({"attacks": "pgd"}, "cannot move what is ranked"),
        ({"attacks": "greedy", "over": "nodes"}, "cannot move what is ranked"),
        ({"attacks": ["fgsm", FGSM(steps=2)], "over": "nodes"}, "two different attacks"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        ranking_thickness(build("gcn"), ring(5, 0), **settings)


def test_what_cannot_be_ranked_is_refused():
    graph, model = ring(6, 0), build("gcn")
    with pytest.raises(ValueError, match="no derivative in an edge's weight"):
        saliency(build("sage-max"), graph)
    with pytest.raises(ValueError, match="needs a finite edge_mask"):
        ranking_thickness(model, Explanation(x=graph.x, edge_index=graph.edge_index))
    with pytest.raises(ValueError, match="edge_scale"):
        saliency(model, ranking_thickness(model, graph, attacks="random").attacked)
    with pytest.raises(ValueError, match="not of the same edges"):
        precision_at_k(saliency(model, graph), saliency(model, ring(7, 0)), 2)
    counting = Custom(lambda m, d: global_mean_pool(m.table(d.x), d.batch), table=torch.nn.Embedding(2, 2))
    with pytest.raises(InvalidGraphError, match="floating-point node features"):
        saliency(counting, Data(x=torch.tensor([0, 1, 1]), edge_index=undirected([(0, 1)])), "nodes")
