"""Certified radii against attacks and closed forms, and the curve built on the same proofs."""

import matplotlib
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import global_mean_pool

from pyg_bound import BoundHook, InvalidGraphError, Threat, UnsupportedModelError, radius
from tests.support.graphs import build, labelled_by, margin, pgd, random_graph, rewirings
from tests.support.zoo import Custom

matplotlib.use("Agg")


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


def sample(model, count, seed=0, nodes=5):
    return labelled_by(model, [random_graph(1 + (seed + i) % nodes, seed + i) for i in range(count)])


def linear():
    """A model, graphs, and their exact radii."""
    model = Custom(lambda m, d: m.head(global_mean_pool(d.x, d.batch)), head=build("gcn", classes=3).convs[0].lin)
    batch = sample(model, 20)
    out, weight = model(batch).detach(), model.head.weight.detach()
    reach = (out.gather(1, batch.y[:, None]) - out) / (weight[batch.y, None] - weight).norm(dim=2)
    return model, batch, reach.nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize(("rtol", "flips"), [(0.01, 0), (1e-6, 0), (0.01, "any")])
def test_linear_model_has_its_known_radius(rtol, flips):
    model, batch, exact = linear()
    found = BoundHook(model, Threat(flips=flips)).certified_radius(batch, rtol=rtol)
    assert found.dtype == torch.float64
    assert (found < exact).all() and (found * (1 + rtol) >= exact * (1 - 1e-9)).all()


@seeded(8)
@given(st.sampled_from(["gcn", "gin", "sage-max", "gat", "mpgnn", "binary"]), st.integers(0, 1000))
def test_pgd_fails_at_the_radius_and_the_hook_proves_it(name, seed):
    model = build(name, seed=seed)
    batch = sample(model, 2, seed)
    radii = BoundHook(model, Threat()).certified_radius(batch, rtol=0.05)
    for graph, eps in zip(batch.to_data_list(), radii.tolist(), strict=True):
        assert eps > 0
        assert pgd(model, Batch.from_data_list([graph]), eps, steps=15) > 0
        assert BoundHook(model, Threat(eps), attacks=[])(graph).certified_margin > 0


@seeded(4)
@given(st.sampled_from(["gcn", "sage"]), st.integers(0, 1000))
def test_under_flips_no_rewiring_falls_at_the_radius(name, seed):
    model = build(name, seed=seed)
    batch = sample(model, 3, seed, nodes=4)
    radii = BoundHook(model, Threat(flips=1)).certified_radius(batch, rtol=0.2)
    for graph, eps in zip(batch.to_data_list(), radii.tolist(), strict=True):
        assert (eps > 0) == bool((margin(model, rewirings(graph, 1)) > 0).all())
        assert not eps or (pgd(model, rewirings(graph, 1), eps, steps=15) > 0).all()


def test_only_values_that_were_proved_are_returned(monkeypatch):
    model, batch, _ = linear()
    proved = set()

    def erratic(program, graphs, eps, threshold, effort):
        passes = (eps < 0.5) & ((1e4 * eps.log() + graphs.sizes).sin() > -0.5)
        proved.update(zip(graphs.sizes[passes].tolist(), eps[passes].tolist(), strict=True))
        return 1e-6 * (passes.double() - 0.5)

    monkeypatch.setattr(radius, "feature_bound", erratic)
    found = BoundHook(model, Threat()).certified_radius(batch)
    pairs = {(size, eps) for size, eps in zip(batch.ptr.diff().tolist(), found.tolist(), strict=True) if eps}
    assert pairs and pairs <= proved


def test_effort_helps_and_batch_mates_modes_and_labels_do_not_matter():
    model = build("gcn-deep")
    batch, hook = sample(model, 4), BoundHook(model, Threat(0.3))
    state, together = torch.get_rng_state(), hook.certified_radius(batch)
    with torch.inference_mode():
        alone = [hook.certified_radius(Data(x=g.x.clone(), edge_index=g.edge_index)) for g in batch.to_data_list()]
    assert torch.equal(together, torch.cat(alone)) and torch.equal(state, torch.get_rng_state())
    fast = BoundHook(model, Threat(), effort="fast").certified_radius(batch)
    assert (fast <= together).all() and (fast < together).any()


@pytest.mark.parametrize("flips", [0, 1])
def test_zero_where_nothing_is_proved_and_the_cap(flips):
    model = build("gcn")
    batch, hook = sample(model, 3, nodes=1), BoundHook(model, Threat(flips=flips))
    assert hook.certified_radius(batch, max_eps=1e-5).tolist() == [1e-5] * 3
    assert not BoundHook(model, hook.threat, blackbox=True).certified_radius(batch).any()
    batch.y = (batch.y + 1) % 3
    assert not hook.certified_radius(batch).any()


@pytest.mark.parametrize(("dtype", "error"), [(torch.long, InvalidGraphError), (torch.float, UnsupportedModelError)])
def test_integer_features_have_no_radius(dtype, error):
    model = Custom(lambda m, d: global_mean_pool(m.table(d.x.long()), d.batch), table=nn.Embedding(4, 2))
    graph = Data(x=torch.tensor([0, 3], dtype=dtype), edge_index=torch.tensor([[0, 1], [1, 0]]), y=torch.tensor([0]))
    hook = BoundHook(model, Threat())
    hook.update(graph)
    for method in (hook.certified_radius, hook.curve):
        with pytest.raises(error, match="integer" if dtype == torch.long else "cannot be certified"):
            method(graph)
    assert hook.compute().num_graphs == 1


def test_curve_of_a_linear_model_is_the_distribution_of_its_radii():
    model, batch, exact = linear()
    hook = BoundHook(model, Threat())
    hook.update(batch[0])
    state = torch.get_rng_state()
    with torch.inference_mode():
        curve = hook.curve(DataLoader(batch.to_data_list(), batch_size=7))
    assert curve == hook.curve(iter([batch])) and hook.compute().num_graphs == 1
    assert torch.equal(state, torch.get_rng_state())
    frame = curve.to_frame()
    assert frame["verified_error"].tolist() == [int((exact <= eps).sum()) / 20 for eps in curve.eps]
    assert (frame["attacked_error"] <= frame["verified_error"]).all()
    assert curve.eps[0] == 0 and curve.attacked_error[0] == 0 and curve.attacked_error[-1] >= 0.9
    assert [tuple(line.get_ydata()) for line in curve.plot().lines] == [curve.verified_error, curve.attacked_error]


def test_curve_carries_proofs_down_and_attacks_up(monkeypatch):
    model, batch, exact = linear()
    grid, assess = [0.0, 0.1, 0.2, 0.3], radius.assess

    def lapse(subject, graphs, budgets, settings, dtype):
        found = assess(subject, graphs, budgets, settings, dtype)
        if settings.threat.eps == 0.2:
            found.attacked, found.certified = found.clean, -found.clean
        return found

    monkeypatch.setattr(radius, "assess", lapse)
    curve = BoundHook(model, Threat()).curve(batch, torch.tensor(grid[::-1], dtype=torch.float64))
    assert curve.attacked_error[2] == curve.attacked_error[1] > 0
    assert curve.verified_error[2] == curve.verified_error[3] == int((exact <= 0.3).sum()) / 20 < 1


@pytest.mark.parametrize("blackbox", [False, True])
def test_curve_starts_at_the_report_under_flips(blackbox):
    model = build("sage")
    batch, hook = sample(model, 5), BoundHook(model, Threat(flips=1), attacks=["greedy"], blackbox=blackbox)
    hook.update(batch)
    report, curve = hook.compute(), hook.curve(batch, [0, 0.01])
    assert (curve.attacked_error[0], curve.verified_error[0]) == (report.attacked_error, report.verified_error)
    assert (curve.verified_error[1] == 1) == blackbox


def test_bad_input_is_named():
    model, batch, _ = linear()
    hook = BoundHook(model, Threat())
    for options in ({"rtol": 0}, {"max_eps": float("inf")}):
        with pytest.raises(ValueError, match=next(iter(options))):
            hook.certified_radius(batch, **options)
    for eps in ([], 0.1, [-1], [float("nan")]):
        with pytest.raises(ValueError, match="eps must"):
            hook.curve(batch, eps)
    with pytest.raises(ValueError, match="no graphs"):
        hook.curve([])
    with pytest.raises(InvalidGraphError, match="no label"):
        hook.curve(Data(x=batch[0].x, edge_index=batch[0].edge_index))
