"""The torchmetrics adapter: alone, in Lightning, and over two processes on loopback."""

import os
import pickle
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DistributedSampler
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader

from pyg_bound import BoundHook, Threat
from pyg_bound.lowering import Subject
from pyg_bound.metric import distinct_draws
from tests.support.graphs import build, labelled_by, random_graph

ROOT = Path(__file__).parents[1]


def hook_for(model):
    return BoundHook(model, Threat(0.1), held_out=True, attacks=["fgsm"], effort="fast")


def dataset():
    """Eleven graphs, of which two are true duplicates."""
    graphs = labelled_by(build("gcn"), [random_graph(3 + seed % 4, seed) for seed in range(9)]).to_data_list()
    graphs[5].y = (graphs[5].y + 1) % 3
    return [*graphs[:4], graphs[0], *graphs[4:], graphs[2]]


def report_on(model, graphs):
    hook = hook_for(model)
    hook.update(Batch.from_data_list(graphs))
    return hook.compute()


def test_values_match_the_hook_whose_sample_stays_its_own():
    model, graphs = build("gcn"), dataset()
    hook, expected = hook_for(model), report_on(model, graphs)
    hook.update(graphs[0])
    metric = hook.as_metric()
    with torch.inference_mode():
        sizes = [int(metric(batch)["num_graphs"]) for batch in DataLoader(graphs, batch_size=4)]
        values = metric.compute()
    assert sizes == [4, 4, 3] and metric.update_count == 3 and hook.compute().num_graphs == 1
    assert {name: float(value) for name, value in values.items()} == {name: getattr(expected, name) for name in values}
    assert not pickle.loads(pickle.dumps(metric)).update_called and not metric.clone().update_called
    metric.reset()
    assert metric.report.bound == expected.bound
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="before update"):
        metric.compute()


def test_bad_use_is_named():
    model, graphs = build("gcn").requires_grad_(False), dataset()
    with pytest.raises(ValueError, match="Did you mean 'bound'"):
        hook_for(model).as_metric("bonud")
    with pytest.raises(ValueError, match="num_graphs"):
        hook_for(model).as_metric(num_graphs=0)
    metric = hook_for(model).as_metric(num_graphs=1)
    metric.update(Batch.from_data_list(graphs))
    with pytest.raises(RuntimeError, match="too many"):
        metric.compute()
    model.head.bias.add_(1)
    with pytest.raises(RuntimeError, match="weights or settings changed"):
        metric.compute()


def dealt(keys, ranks, **options):
    return [[keys[i] for i in DistributedSampler(keys, ranks, rank, **options)] for rank in range(ranks)]


def kept(shares, num_graphs=None):
    flat = [key for share in shares for key in share]
    return sorted(flat[position] for position in distinct_draws(shares, num_graphs))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_padding_never_inflates_the_sample(ranks, shuffle):
    for size in range(1, 40):
        distinct, repeating = list(range(size)), [key * key % 7 for key in range(size)]
        assert kept(dealt(distinct, ranks, shuffle=shuffle)) == distinct
        shares = dealt(repeating, ranks, shuffle=shuffle)
        assert kept(shares, size) == sorted(repeating)
        assert all(kept(shares).count(key) <= repeating.count(key) for key in range(7))


def test_other_ways_of_sharing_a_dataset():
    keys = list(range(200))
    assert kept([keys, keys[::-1]]) == kept([keys, keys], 200) == keys
    assert kept([[1, 2, 3], [4, 1]]) == [1, 1, 2, 3, 4]
    assert kept([[1, 2], [3, 1]], 4) == [1, 1, 2, 3]
    assert kept([[1, 2], [3, 4]], 100) == [1, 2, 3, 4]
    assert kept([[1, 2], [1, 2]], 100) == [1, 2]
    for num_graphs in (None, 200):
        with pytest.raises(RuntimeError, match="same seed"):
            kept([dealt(keys, 2, seed=rank)[rank] for rank in range(2)], num_graphs)


class Classifier(lightning.LightningModule):
    def __init__(self, whole):
        super().__init__()
        self.net, self.seen = build("gcn").train(), []
        hook = hook_for(self if whole else self.net)
        self.robust, self.bound = hook.as_metric(), hook.as_metric("bound")

    def forward(self, x, edge_index, batch):
        return self.net(x, edge_index, batch)

    def training_step(self, batch):
        return F.cross_entropy(self(batch.x, batch.edge_index, batch.batch), batch.y)

    def validation_step(self, batch):
        self.robust.update(batch)
        self.bound.update(batch)
        self.log("certificate", self.bound, batch_size=batch.num_graphs)

    def on_validation_epoch_end(self):
        self.log_dict(self.robust.compute())
        self.seen.append(self.robust.report)
        self.robust.reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("whole", [False, True])
def test_lightning_validation_loop(whole, tmp_path, monkeypatch):
    lowerings, lower = [], Subject.of
    monkeypatch.setattr(Subject, "of", lambda *args: lowerings.append(1) or lower(*args))
    module, loader = pickle.loads(pickle.dumps(Classifier(whole))), DataLoader(dataset(), batch_size=2)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", default_root_dir=tmp_path, **quiet)
    trainer.fit(module, loader, loader)
    assert [report.num_graphs for report in module.seen] == [4, 11, 11]
    assert len(lowerings) < 2 + 6 + 6, "the model was lowered for every validation batch"
    expected, logged = report_on(module.net, dataset()), trainer.callback_metrics
    torch.testing.assert_close(module.seen[-1].certified_margin, expected.certified_margin)
    assert float(logged["certificate"]) == pytest.approx(float(logged["bound"])) == pytest.approx(expected.bound)
    assert list(module.state_dict()) == [f"net.{name}" for name in module.net.state_dict()]
    loaded = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, whole=whole)
    assert torch.equal(loaded.net.head.weight, module.net.head.weight)
    again = pickle.loads(pickle.dumps(module))
    assert again.robust.hook.model is (again if whole else again.net)


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=2, rank=rank)
    model, graphs, results = build("gcn").requires_grad_(False), dataset(), {}

    def run(name, sampler, then=lambda: None):
        metric = hook_for(model).as_metric()
        with torch.inference_mode():
            for batch in DataLoader(graphs, batch_size=4, sampler=sampler):
                metric.update(batch)
            then()
            try:
                metric.compute()
                results[name] = metric.report
            except RuntimeError as error:
                results[name] = str(error)

    run("ordered", DistributedSampler(graphs, shuffle=False))
    run("shuffled", DistributedSampler(graphs, seed=3))
    run("whole", range(11))
    run("idle", range(11 * rank))
    run("changed", DistributedSampler(graphs), lambda: model.head.bias.add_(rank))
    run("different", DistributedSampler(graphs))
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


def test_two_processes_agree_with_one(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    code = "import sys; from tests.test_metric import run_rank; run_rank(int(sys.argv[1]), sys.argv[2])"
    ranks = [subprocess.Popen([sys.executable, "-c", code, rank, tmp_path], cwd=ROOT, env=env) for rank in "01"]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    expected = report_on(build("gcn"), dataset())
    assert 0 < expected.verified_error < 1
    for rank in range(2):
        results = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        for name in ("ordered", "shuffled", "whole", "idle"):
            report = results[name]
            assert (report.num_graphs, report.bound) == (11, expected.bound)
            assert report.bounds["spectral"].raw == pytest.approx(expected.bounds["spectral"].raw)
            torch.testing.assert_close(report.certified_margin.sort()[0], expected.certified_margin.sort()[0])
        torch.testing.assert_close(results["ordered"].clean_margin, expected.clean_margin)
        assert "changed" in results["changed"] and "different weights" in results["different"]


def test_extras_load_only_when_used_and_a_missing_one_is_named(monkeypatch):
    # PyG itself imports pandas.
    extras = {"matplotlib", "torchmetrics"}
    code = f"import sys; from pyg_bound import BoundHook; print({extras} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "set()"
    monkeypatch.setitem(sys.modules, "torchmetrics", None)
    monkeypatch.delitem(sys.modules, "pyg_bound.metric")
    with pytest.raises(ImportError, match="`metrics` extra"):
        hook_for(build("gcn")).as_metric()
