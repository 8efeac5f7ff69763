import io
import sys
from dataclasses import replace

import pytest
import torch

from pyg_bound import BoundHook, Threat
from pyg_bound.bench import read_suite
from pyg_bound.bench.cells import build_model, evaluate_cell, split, train_cell
from pyg_bound.bench.data import Packed, fingerprint
from pyg_bound.bench.plan import plan
from pyg_bound.bench.plugins import resolve_dataset, resolve_defense, resolve_model
from pyg_bound.bench.records import Measurements
from tests.bench.own import HERE, suite

RINGS = resolve_dataset(f"{HERE}:rings")


def job_of(entry, **changes):
    return plan(read_suite(suite(entry, **changes)), None)[0][0]


def test_a_cell_reports_what_the_hook_finds():
    cell = job_of({"model": "mpgnn"}, boards=[{"eps": 0.1, "matrix": ["deeprobust.pgd"]}], attacks=["pgd"]).cell
    found = evaluate_cell(cell, RINGS, train_cell(cell, RINGS), matrix=True)
    training, test = RINGS.split(0)
    hook = BoundHook(
        build_model(cell, training, train=True), Threat(0.1), held_out=True, attacks=["pgd"], effort="fast"
    )
    for graph in test.graphs:
        hook.update(graph)
    report = hook.compute()
    for name in ("num_graphs", "clean_error", "attacked_error", "verified_error"):
        assert getattr(found, name) == getattr(report, name)
    assert found.bounds["holdout"].value == report.bound
    sizes = {name: bound.terms["num_graphs"] for name, bound in found.bounds.items()}
    assert sizes == {"holdout": 6, "spectral": 24, "paper": 24, "isotropic": 24}
    assert found.attack_matrix["deeprobust.pgd"].attacked_error <= found.verified_error
    assert Measurements.model_validate_json(found.model_dump_json()) == found


def test_training_repeats_to_the_byte_and_keeps_its_certificate():
    cell, threads = job_of({"defense": "self-certified", "settings": {"draws": 2}}).cell, torch.get_num_threads()
    torch.set_num_threads(2)
    (weights,) = {train_cell(cell, RINGS) for _ in range(6)}
    assert torch.get_num_threads() == 2
    torch.set_num_threads(threads)
    assert weights != train_cell(cell.model_copy(update={"seed": 1}), RINGS)
    assert {"log_ratio", "choices"} <= evaluate_cell(cell, RINGS, weights, False).bounds["self-certified"].terms.keys()


def test_a_torch_pickle_is_refused_as_weights():
    cell, file = job_of("none").cell, io.BytesIO()
    torch.save(build_model(cell, RINGS, train=False).state_dict(), file)
    with pytest.raises(ValueError, match="not a safetensors file"):
        evaluate_cell(cell, RINGS, file.getvalue(), False)


def test_validation_never_reads_the_test_graphs():
    used = {id(graph) for part in split(job_of("none", part="validation").cell, RINGS) for graph in part.graphs}
    assert used == set(map(id, RINGS.split(0)[0].graphs))


def test_the_fingerprint_survives_packing_and_notices_a_change():
    assert fingerprint(Packed.of(RINGS).unpack()) == fingerprint(RINGS)
    changed = RINGS.graphs[0].clone()
    changed.x[0, 0] += 1e-6
    others = [[changed, *RINGS.graphs[1:]], RINGS.graphs[::-1], RINGS.graphs[1:], RINGS.graphs]
    assert len({fingerprint(replace(RINGS, graphs=graphs)) for graphs in others}) == 4


@pytest.fixture
def package(tmp_path, monkeypatch):
    """An installed package with an entry point of each kind."""
    (tmp_path / "their_plugin.py").write_text(f"from {HERE} import *\ndef wide(f, c): return narrow(f, c)\n")
    (info := tmp_path / "their_plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: their-plugin\nVersion: 1\n")
    kinds = {"defenses": "Scripted", "models": "wide", "datasets": "rings"}
    points = [f"[pyg_bound.{kind}]\ntheirs = their_plugin:{name}\n" for kind, name in kinds.items()]
    (info / "entry_points.txt").write_text("".join(points))
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("their_plugin", None)


def test_entry_points_resolve_and_an_edit_changes_the_keys(package):
    before = job_of({"defense": "theirs", "model": "theirs"}, datasets=["theirs"])
    assert before.cell.fingerprint == fingerprint(RINGS)
    with (package / "their_plugin.py").open("a") as file:
        file.write("WIDTH = 8\n")
    after = job_of({"defense": "theirs", "model": "theirs"}, datasets=["theirs"])
    assert before.training_key != after.training_key and before.key != after.key


@pytest.mark.usefixtures("package")
@pytest.mark.parametrize("name", ["theirs", "their_plugin:rings"])
def test_registered_only_imports_nothing(name):
    for resolve, argument in ((resolve_defense, {}), (resolve_model, RINGS), (resolve_dataset, None)):
        with pytest.raises(ValueError, match="not registered"):
            resolve(name, argument, registered_only=True)
    assert "their_plugin" not in sys.modules


def test_a_new_version_changes_the_keys(monkeypatch):
    before = job_of("none")
    monkeypatch.setattr("pyg_bound.__version__", "99")
    assert job_of("none").key != before.key
