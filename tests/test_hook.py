import copy
import json
import math
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Batch, Data, InMemoryDataset
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import Compose, ToUndirected

from pyg_bound import BoundHook, InvalidGraphError, Threat, UnsupportedModelError
from tests.support.graphs import build, labelled_by, logits, margin, random_graph, undirected
from tests.support.random_models import RandomNet
from tests.support.zoo import Custom

THREATS = [Threat(0.4), Threat(flips=1), Threat(flips=2), Threat(0.1, 1), Threat(flips="30%"), Threat(0.05, "any")]
MARGINS = ("clean_margin", "attacked_margin", "certified_margin")


def sample(name="gcn", count=12):
    model = build(name, seed=4)
    graphs = [random_graph(1 + seed % 8, seed, discrete=seed % 2) for seed in range(count)]
    if name == "gcn":
        # Centred logits give some margins small enough to break.
        model.head.bias.data -= logits(model, Batch.from_data_list(graphs)).detach().mean(0)
    graphs = labelled_by(model, graphs).to_data_list()
    graphs[3].y = (graphs[3].y + 1) % 2
    return model, graphs


def report_of(hook, graphs, size=100):
    hook.reset()
    for start in range(0, len(graphs), size):
        hook.update(Batch.from_data_list(graphs[start : start + size]))
    return hook.compute()


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_results_do_not_depend_on_batching_or_order(threat):
    model, graphs = sample()
    hook = BoundHook(model, threat, held_out=True)
    whole = report_of(hook, graphs)
    assert whole.clean_error < whole.attacked_error <= whole.verified_error <= whole.bound
    assert whole.failures == {}
    for size in (1, 5):
        other = report_of(hook, graphs[::-1], size)
        for name in MARGINS:
            assert torch.allclose(getattr(other, name).flip(0), getattr(whole, name), atol=1e-6), name


@pytest.mark.parametrize(("seed", "effort"), [(12, "default"), (13, "default"), (16, "default"), (20, "fast")])
def test_rounding_and_batch_mates_do_not_steer_a_proof(seed, effort):
    model = build(lambda f, k: RandomNet(random.Random(seed - 7), f, k), seed=seed)
    graphs = [random_graph(size, size + seed, discrete=at % 2) for at, size in enumerate([1, 2, 3, 5, 8])]
    hook = BoundHook(model, Threat(0.1), attacks=[], effort=effort)
    together = hook(labelled_by(model, graphs)).certified_margin
    assert torch.allclose(torch.cat([hook(graph).certified_margin for graph in graphs]), together, atol=1e-9)


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_the_transform_returns_graphs_within_the_threat_that_have_the_stated_margin(threat):
    model, graphs = sample()
    model, graphs = model.float(), [graph.apply(torch.Tensor.float, "x") for graph in graphs]
    batch, hook = Batch.from_data_list(graphs), BoundHook(model, threat)
    out = hook(batch)
    assert set(batch.keys()) == {"x", "edge_index", "y", "batch", "ptr"}
    assert "adv_x" not in batch._slice_dict
    with pytest.raises(RuntimeError, match="before update"):
        hook.compute()
    for graph, result in zip(graphs, out.to_data_list(), strict=True):
        assert result.adv_x.dtype == torch.float32
        assert (result.adv_x.double() - graph.x).norm(dim=1).max() <= threat.eps * (1 + 1e-12)
        before, after = (set(map(tuple, edges.T.tolist())) for edges in (graph.edge_index, result.adv_edge_index))
        assert len(before ^ after) <= 2 * threat.budget(graph.num_nodes, sum(i < j for i, j in before))
        worst = Batch.from_data_list([Data(x=result.adv_x.double(), edge_index=result.adv_edge_index, y=graph.y)])
        assert margin(copy.deepcopy(model).double(), worst).item() == pytest.approx(
            result.attacked_margin.item(), abs=1e-9
        )
        assert result.certified_margin <= result.attacked_margin <= result.clean_margin


def test_the_transform_certifies_the_prediction_of_an_unlabelled_graph():
    model, graphs = sample()
    out = Compose([ToUndirected(), BoundHook(model, Threat())])(Data(x=graphs[3].x, edge_index=graphs[3].edge_index))
    assert out.y is None
    assert out.certified_margin.item() == pytest.approx(out.clean_margin.item(), abs=1e-9)
    assert out.clean_margin > 0


def test_pyg_notices_a_stale_pre_transform(tmp_path):
    model, graphs = sample()

    class Stored(InMemoryDataset):
        processed_file_names = ("data.pt",)

        def process(self):
            self.save([self.pre_transform(graph) for graph in graphs[:4]], self.processed_paths[0])

    hook = BoundHook(model, Threat(0.1), attacks=[])
    dataset = Stored(tmp_path, pre_transform=hook, log=False)
    dataset.load(dataset.processed_paths[0])
    assert torch.equal(dataset[2].certified_margin, hook(graphs[2]).certified_margin)
    assert repr(pickle.loads(pickle.dumps(hook))) == repr(hook) != repr(BoundHook(model, Threat(0.2), attacks=[]))
    model.head.bias.data += 1
    with pytest.warns(UserWarning, match="pre_transform"):
        Stored(tmp_path, pre_transform=hook, log=False)


def test_it_follows_training_between_resets_and_refuses_it_in_between():
    model, graphs = sample()
    hook = BoundHook(model, Threat(0.1))
    first = report_of(hook, graphs)
    original = model.head.weight.data.clone()
    model.head.weight.data.neg_()
    for action in (hook.compute, lambda: hook.update(graphs[0])):
        with pytest.raises(RuntimeError, match="changed in the middle"):
            action()
    second = report_of(hook, graphs)
    assert second.clean_error != first.clean_error
    assert torch.allclose(second.clean_margin, margin(model, Batch.from_data_list(graphs)))
    model.head.weight.data = original
    assert report_of(hook, graphs).to_dict() == first.to_dict()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("threat", [Threat(0.4), Threat(0.05, 2)], ids=str)
def test_it_works_in_any_mode_and_leaves_everything_as_it_was(mode, threat):
    model, graphs = sample("stock-gcn", 8)
    expected = report_of(BoundHook(model, threat), graphs).to_dict()
    model.train()
    weights, states = (
        copy.deepcopy(model.state_dict()),
        (torch.get_rng_state(), random.getstate(), np.random.get_state()[1]),
    )
    with mode():
        assert report_of(BoundHook(model, threat), graphs).to_dict() == expected
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())
    assert all(torch.equal(weights[name], value) for name, value in model.state_dict().items())
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    assert (states[2] == np.random.get_state()[1]).all()


def spoil(key, change):
    def apply(graph):
        graph[key] = change(graph[key].clone())

    return apply


def empty(graph):
    graph.x, graph.edge_index = graph.x[:0], graph.edge_index[:, :0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (spoil("x", lambda x: x * torch.nan), "NaN"),
        (spoil("x", lambda x: x + torch.inf), "infinite"),
        (spoil("y", lambda y: y + 3), "out of range"),
        (spoil("y", lambda y: y - 5), "out of range"),
        (spoil("y", lambda y: y * torch.nan), "missing"),
        (spoil("edge_index", lambda e: torch.tensor([[0], [5]])), "edge_index entry out of range"),
        (spoil("edge_index", lambda e: torch.tensor([[-1], [0]])), "edge_index entry out of range"),
        (spoil("edge_index", lambda e: torch.tensor([[99, 0], [98, 1]])), "edge_index entry out of range"),
        (spoil("edge_index", lambda e: torch.tensor([[0], [1]])), "directed edges.*ToUndirected"),
        (spoil("edge_index", lambda e: undirected([(0, 1), (0, 1)])), "repeated edges.*RemoveDuplicatedEdges"),
        (empty, "no nodes"),
    ],
)
def test_a_bad_graph_is_named_and_the_sample_survives(damage, message):
    model, graphs = sample(count=8)
    hook = BoundHook(model, Threat(0.1, 1), attacks=[], effort="fast")
    before = report_of(hook, graphs).to_dict()
    damage(graphs[4])
    with pytest.raises(InvalidGraphError, match=f"graph 4 .*{message}"):
        hook.update(Batch.from_data_list(graphs))
    assert hook.compute().to_dict() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 3, dtype=torch.long)}, "integer features"),
        ({"x": None, "num_nodes": 2}, "no node features"),
        ({"x": torch.ones(2, 5)}, "5 feature"),
        ({"y": None}, "no label"),
        ({"y": torch.tensor([0, 1])}, "node-level"),
    ],
)
def test_a_graph_that_does_not_fit_is_refused(change, message):
    graph = Data(**{"x": torch.ones(2, 3), "edge_index": undirected([(0, 1)]), "y": torch.tensor([0]), **change})
    with pytest.raises(InvalidGraphError, match=message):
        BoundHook(build("gcn"), Threat(0.1)).update(graph)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"delta": 0}, "delta"),
        ({"delta": 1}, "delta"),
        ({"candidates": 0}, "candidates"),
        ({"gamma": -1}, "gamma"),
        ({"effort": "thorugh"}, "Did you mean 'thorough'"),
        ({"attacks": ["pdg"]}, "Unknown attack"),
        ({"attacks": ["greedy"]}, "can do nothing"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        BoundHook(build("gcn"), Threat(0.1), **settings)


@pytest.mark.parametrize("threat", [{"eps": -1}, {"eps": float("nan")}, {"flips": -1}, {"flips": 1.5}, {"flips": "5"}])
def test_a_bad_threat_is_refused(threat):
    with pytest.raises(ValueError, match=next(iter(threat))):
        Threat(**threat)


def test_a_share_of_the_edges_is_rounded_up_exactly():
    assert [Threat(flips="7%").budget(200, edges) for edges in (0, 1, 100, 101)] == [0, 1, 7, 8]


@pytest.mark.parametrize("value", [0.0, float("nan"), 1e300])
@pytest.mark.parametrize("threat", [Threat(), Threat(0.1), Threat(0.1, 2), Threat(flips="any")], ids=str)
def test_ties_nan_and_overflow_are_never_certified(value, threat):
    model, graphs = sample(count=6)
    for parameter in model.parameters():
        parameter.data.fill_(value)
    report = report_of(BoundHook(model, threat, held_out=True), graphs)
    assert report.verified_error == report.bound == 1
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["bounds"]["spectral"]["value"] == 1


@pytest.mark.parametrize("blackbox", [False, True])
def test_a_model_cannot_be_certified_without_an_attribute_that_it_reads(blackbox):
    def step(m, d):
        root = getattr(d, "root_index", None)
        return m.head(gnn.global_mean_pool(d.x, d.batch) if root is None else d.x[root])

    graph = Data(x=torch.eye(3), edge_index=undirected([(0, 1)]), root_index=torch.tensor([1]), name="kept", y=0)
    with pytest.raises((InvalidGraphError, UnsupportedModelError)):
        BoundHook(Custom(step, head=nn.Linear(3, 2)), Threat(), blackbox=blackbox).update(graph)
    assert BoundHook(build("gcn"), Threat(), blackbox=blackbox)(graph).name == "kept"


def test_the_report_in_all_its_forms():
    model, graphs = sample()
    hook = BoundHook(model, Threat(0.4), held_out=True, example=graphs[0])
    assert [(block.name, block.role, block.shape) for block in hook.blocks[:2]] == [
        ("convs.0.lin.weight", "W", (6, 3)),
        ("convs.0.bias", "bias", (6,)),
    ]
    for batch in DataLoader(graphs, 5):
        hook.update(batch)
    report = hook.compute()
    frame, text = report.to_frame(), " ".join(str(report).split())
    assert (frame.status != "verified").mean() == report.verified_error
    assert frame.status.isin(["wrong", "broken"]).mean() == report.attacked_error
    assert frame[frame.status == "broken"].attack.value_counts().to_dict() == report.broken_by != {}
    assert report.majority_error == pytest.approx(1 - frame.label.value_counts(normalize=True).max())
    assert report.to_dict()["bound"] == report.bounds["holdout"].value
    for phrase in ("proved <- the certificate", "not a proof, vacuous", "guessing the majority class", "tighter bound"):
        assert phrase in text
    assert report.plot().patches[-1].get_width() == math.ceil(1000 * report.bound) / 1000


def test_a_higher_gamma_does_not_cost_verdicts_at_zero():
    model, graphs = sample()
    errors = [report_of(BoundHook(model, Threat(flips=2), gamma=g), graphs).verified_error for g in (None, 0.5)]
    assert errors[0] == errors[1] < 1


def test_imports_stay_light():
    check = "assert not any(name in sys.modules for name in {})"
    code = f"import sys, pyg_bound.cli; {check.format(['torch'])}; from pyg_bound import BoundHook; "
    code += check.format(["deeprobust", "matplotlib", "dask", "torchmetrics"])
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
