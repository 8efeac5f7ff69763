"""Unusual models, modes and accidents each give the right result or a clear error."""

import copy
import random
import sys
from contextlib import contextmanager
from itertools import count

import pytest
import torch
import torch.distributed as dist
import torch_geometric.nn as gnn
from torch_geometric.data import Batch, InMemoryDataset
from torch_geometric.loader import DataLoader

from pyg_bound import BoundHook, Threat
from pyg_bound.attacks import attack
from pyg_bound.defenses import Defense, defend
from pyg_bound.intake import read_graphs
from tests.support.graphs import build, labelled_by, margin, pgd, random_graph, rewirings
from tests.support.zoo import Net, W
from tests.test_hook import MARGINS, report_of, sample

THREATS = pytest.mark.parametrize("threat", [Threat(0.2), Threat(flips=2), Threat(0.05, 1)], ids=str)


def margins_of(result):
    return torch.stack([getattr(result, name) for name in MARGINS])


def least_margins(model, graphs, threat):
    return torch.stack([pgd(model, rewirings(graph, threat.flips), threat.eps, 8, 1).min() for graph in graphs])


@THREATS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_narrow_model_is_certified_as_the_exact_network_with_its_weights(dtype, threat):
    model, graphs = sample()
    model, batch = model.to(dtype), Batch.from_data_list(graphs)
    batch.x = batch.x.to(dtype)
    found = BoundHook(model, threat)(batch)
    exact, wide = copy.deepcopy(model).double(), batch.clone().apply(torch.Tensor.double, "x")
    expected = BoundHook(exact, threat)(wide)
    assert torch.equal(found.certified_margin > 0, expected.certified_margin > 0) and found.certified_margin.max() > 0
    assert found.adv_x.dtype == dtype and (found.adv_x.double() - wide.x).norm(dim=1).max() <= threat.eps + 1e-12
    wide.x, wide.edge_index = found.adv_x.double(), found.adv_edge_index
    assert torch.allclose(margin(exact, wide), found.attacked_margin)
    notes = report_of(BoundHook(model, threat, attacks=[], effort="fast"), batch.to_data_list()).notes
    assert any(str(dtype).removeprefix("torch.") in note for note in notes) == (dtype != torch.float32)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def reduced_matmul():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@THREATS
@pytest.mark.parametrize(
    "mode",
    [
        lambda: torch.autocast("cpu"),
        lambda: default_dtype(torch.bfloat16),
        reduced_matmul,
        lambda: torch.device("meta"),
    ],
    ids=["autocast", "default dtype", "matmul precision", "default device"],
)
def test_modes_around_the_hook_change_nothing(mode, threat):
    model, graphs = sample()
    model, graphs = model.float(), [graph.apply(torch.Tensor.float, "x") for graph in graphs]
    expected, batch = report_of(BoundHook(model, threat), graphs), Batch.from_data_list(graphs)
    with mode():
        hook = BoundHook(model, threat)
        hook.update(batch)
        found, attacked = hook.compute(), attack(model, batch, threat).attacked_margin
    assert found.to_dict() == expected.to_dict()
    assert torch.equal(attacked, attack(model, batch, threat).attacked_margin)


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        compiled_in_place,
        torch.nn.parallel.DistributedDataParallel,
        lambda model: torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager"),
    ],
    ids=["compiled", "compiled in place", "ddp", "compiled ddp"],
)
def test_a_wrapped_model_gets_its_own_results(wrap, process_group):
    model, graphs = sample()
    batch, threat = Batch.from_data_list(graphs), Threat(0.1, 1)
    expected, wrapped = BoundHook(model, threat)(batch), wrap(copy.deepcopy(model))
    assert torch.equal(margins_of(BoundHook(wrapped, threat)(batch)), margins_of(expected))
    assert torch.equal(attack(wrapped, batch, threat).attacked_margin, attack(model, batch, threat).attacked_margin)


@THREATS
@pytest.mark.parametrize(
    "scales", [(0, 1, 1), (1e100, 1e100, 1), (1e-60, 1e30, 1e30), (1e-200, 1e-200, 1e300)], ids=str
)
def test_extreme_weights_stay_sound(scales, threat):
    model, graphs = sample()
    for weight, scale in zip((model.convs[0].lin, model.convs[1].lin, model.head), scales, strict=True):
        weight.weight.data *= scale
    graphs = labelled_by(model, graphs[:6]).to_data_list()
    report, least = report_of(BoundHook(model, threat, attacks=[]), graphs), least_margins(model, graphs, threat)
    assert (report.certified_margin <= least + 1e-9 * least.abs()).all()
    assert report.verified_error <= report.bound <= 1 and str(report)


@pytest.mark.parametrize("threat", [Threat(0.001), Threat(flips=1), Threat(0.001, 1), Threat(flips="any")], ids=str)
@pytest.mark.parametrize(("depth", "classes"), [(20, 2), (1, 100)])
def test_twenty_layers_and_a_hundred_classes(depth, classes, threat):
    model = build(lambda f, k: Net([gnn.GCNConv(W if at else f, W) for at in range(depth)], k), classes=classes)
    graphs = labelled_by(model, [random_graph(size, size) for size in (1, 3, 4, 4)]).to_data_list()
    report = report_of(BoundHook(model, threat), graphs)
    least = least_margins(model, graphs, Threat(threat.eps, 6) if threat.flips == "any" else threat)
    assert (report.certified_margin <= least + 1e-9).all() and report.certified_margin.max() > 0
    assert report.failures == {} and report.to_dict()


class Listed(InMemoryDataset):
    def __init__(self, graphs, transform):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(graphs)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_as_a_dataset_transform_in_worker_processes(start):
    model, graphs = sample()
    hook = BoundHook(model, Threat(0.1, 1))
    expected, dataset = hook(Batch.from_data_list(graphs)), Listed(graphs, hook)
    batches = list(DataLoader(dataset, 5, num_workers=2 if start == "fork" else 1, multiprocessing_context=start))
    assert torch.allclose(torch.cat(list(map(margins_of, batches)), 1), margins_of(expected), atol=1e-6)
    assert dataset.num_classes == 1 + max(int(graph.y) for graph in graphs)


def interrupted(job, at):
    """Raises as Ctrl-C would, on entering the ``at``-th function of the package. False if the job ended first."""
    calls = count()

    def trace(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("pyg_bound")
        # A generator that resumes is cleaning up, and Python cannot keep an interrupt out of that.
        if is_ours and frame.f_lasti <= 4 and next(calls) == at:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        job()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("as_metric", [False, True])
@pytest.mark.parametrize("read_before", [False, True])
def test_ctrl_c_leaves_the_sample_and_everything_else_as_it_was(read_before, as_metric):
    model, graphs = sample("by-hand", 6)
    first, second = Batch.from_data_list(graphs[:3]), Batch.from_data_list(graphs[3:])
    expected = report_of(BoundHook(model, Threat(0.3), held_out=True), graphs, 3).to_dict()
    state, forward, at = (random.getstate(), torch.get_rng_state()), gnn.MessagePassing.propagate, 0
    while True:
        hook = BoundHook(model, Threat(0.3), held_out=True)
        meter = hook.as_metric() if as_metric else hook
        pending = [first, second]
        if read_before:
            meter.update(pending.pop(0))
        if not interrupted(lambda: meter.update(pending[0]), at):  # noqa: B023
            break
        assert torch.is_grad_enabled() and not torch._C._len_torch_function_stack()
        assert random.getstate() == state[0] and torch.equal(torch.get_rng_state(), state[1])
        assert gnn.MessagePassing.propagate is forward
        for batch in pending:
            meter.update(batch)
        report = meter.compute()
        assert (meter.report if as_metric else report).to_dict() == expected
        at = 3 * at + 7
    assert at > 200


def test_two_sequential_models_trained_with_one_seed_keep_their_own_forward():
    def sequential(*steps):
        first, last = (gnn.GCNConv(3, W), "x, edge_index -> x"), (gnn.global_mean_pool, "x, batch -> x")
        return lambda: gnn.Sequential("x, edge_index, batch", [first, *steps, last, torch.nn.Linear(W, 2)]).double()

    graphs = [random_graph(4, seed) for seed in range(4)]
    batch = Batch.from_data_list(graphs)
    short = defend(Defense(epochs=1), graphs, Threat(), sequential())
    before = margin(short, batch)
    long = defend(Defense(epochs=1), graphs, Threat(), sequential(torch.nn.Tanh(), torch.nn.Tanh()))
    assert torch.equal(margin(short, batch), before) and margin(long, batch).isfinite().all()
    x = long[3](long[0](batch.x, batch.edge_index).tanh().tanh(), batch.batch)
    assert torch.allclose(long[4](x), long(batch.x, batch.edge_index, batch.batch))


def test_training_that_ends_in_nan_weights_is_refused():
    weight, graphs = torch.zeros(1, requires_grad=True), read_graphs(random_graph(3, 0), Threat())
    with pytest.raises(FloatingPointError, match="NaN or infinite weights"):
        Defense(epochs=1).descend([weight], lambda *_: weight.sqrt().sum(), graphs, progress=False)
