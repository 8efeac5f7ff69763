import copy

import pytest
import torch
from torch import nn
from torch_geometric.data import Batch, Data

from pyg_bound import Threat
from pyg_bound.bench import Suite
from pyg_bound.bench.plan import plan
from pyg_bound.defenses import DEFENSES, Loss, R2ETLoss, defend
from pyg_bound.explain import ranking_thickness, saliency
from pyg_bound.models import GraphClassifier
from pyg_bound.randomness import private_randomness
from tests.support.graphs import build, labelled_by, random_graph, undirected


def graphs(count=6):
    return [random_graph(8, seed) for seed in range(count)]


def smooth_gin():
    with private_randomness(0):
        return GraphClassifier(3, 2, "gin", width=8, activation=nn.Softplus(5)).double()


def term(model, batch, **settings):
    return R2ETLoss(model, **{"gap": 0, "hessian": 0, "rescale": False, **settings})(batch) - Loss(model)(batch)


@pytest.mark.parametrize("pairs", [None, 1])
def test_the_gap_is_that_of_the_reported_saliency(pairs):
    model = build("tag")
    batch = labelled_by(model, [*graphs(3), random_graph(3, 0)])
    ranked = saliency(model, batch, "nodes").node_mask[:24].view(3, 8).sort(descending=True).values
    expected = (ranked[:, :3, None] - ranked[:, None, 3:]).mean() if pairs is None else -ranked.diff()[:, 2].mean()
    torch.testing.assert_close(term(model, batch, k=3, over="nodes", gap=0.5, pairs=pairs), -0.5 * expected)


def test_rescaled_terms_weigh_their_share_of_the_cross_entropy_plus_one():
    model, batch = build("tag"), Batch.from_data_list(graphs())
    plain = Loss(model)(batch)
    found = R2ETLoss(model, gap=0.1, hessian=0.3)(batch, strength=0.5)
    torch.testing.assert_close(found, plain + 0.5 * 0.2 * (plain + 1), rtol=1e-4, atol=0)


@pytest.mark.parametrize("over", ["edges", "nodes"])
def test_the_gradient_of_the_loss_is_its_derivative_through_batch_norm(over):
    model, batch = smooth_gin(), Batch.from_data_list(graphs())
    loss, weight = R2ETLoss(model, over=over, gap=1, hessian=1, rescale=False), model.convs[0].nn[0].weight
    (gradient,) = torch.autograd.grad(loss(batch), weight)
    # BatchNorm undoes the scale of the weights before it, so nothing may pull on that.
    assert abs((gradient * weight).sum()) < 1e-3 * gradient.norm() * weight.norm()
    values = []
    for step in (1e-6, -2e-6):
        weight.data += step * gradient / gradient.norm()
        values.append(loss(batch))
    torch.testing.assert_close((values[0] - values[1]) / 2e-6, gradient.norm(), rtol=1e-4, atol=0)


def test_statistics_advance_once_and_no_hook_stays():
    model, batch = smooth_gin(), Batch.from_data_list(graphs())
    twin = copy.deepcopy(model)
    R2ETLoss(model)(batch), Loss(twin)(batch)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert not any(isinstance(module, nn.ReLU) for module in model.modules())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_loss_works_in_any_mode(mode):
    model = build("tag").float()
    expected = R2ETLoss(model, hessian=1, rescale=False)(Batch.from_data_list(graphs()))
    with mode():
        found = R2ETLoss(model, hessian=1, rescale=False)(Batch.from_data_list(graphs()))
        assert found.requires_grad == torch.is_grad_enabled()
    assert found.item() == pytest.approx(expected.item(), abs=0.02)


@pytest.mark.parametrize(("over", "k"), [("edges", 4), ("nodes", 4), ("nodes", 2)])
def test_graphs_without_a_ranking_and_zero_curvature_give_finite_gradients(over, k):
    model = build("gcn")
    bare = Data(x=torch.eye(3), edge_index=undirected([]), y=torch.tensor([0]))
    R2ETLoss(model, k, over)(Batch.from_data_list([bare, bare])).backward()
    assert all(parameter.grad.abs().max() < 100 for parameter in model.parameters())


def test_training_steadies_the_ranking():
    listed, found = graphs(24), []
    for weight in (0, 0.3):
        model = defend(DEFENSES["r2et"](30, 0.03, k=2, gap=weight, hessian=weight), listed, Threat(), smooth_gin())
        result = ranking_thickness(model, Batch.from_data_list(listed), 2, 0.5, attacks="swap", steps=8, restarts=0)
        found.append(result.precision.nanmean())
    assert found[1] > found[0] + 0.1


@pytest.mark.parametrize("settings", [{"k": 0}, {"pairs": 0}, {"gap": -1.0}, {"hessian": float("inf")}, {"over": "x"}])
def test_bad_settings_are_named(settings):
    for make in (DEFENSES["r2et"], lambda **given: R2ETLoss(build("gcn"), **given)):
        with pytest.raises(ValueError, match=next(iter(settings))):
            make(**settings)


def test_a_model_without_edge_gradients_is_refused_before_the_warm_up_ends():
    with pytest.raises(ValueError, match="over='nodes'"):
        R2ETLoss(build("sage-max"))(Batch.from_data_list(graphs()), strength=0)


def test_a_suite_can_name_it():
    entry = {"defense": "r2et", "settings": {"over": "nodes", "pairs": 2, "gap": 0}}
    (job,), _ = plan(Suite(datasets=["digits"], seeds=[0], boards=[{"eps": 0.02, "defenses": [entry]}]), None)
    assert (job.cell.defense, job.cell.settings["pairs"], job.cell.settings["k"]) == ("r2et", 2, 4)
