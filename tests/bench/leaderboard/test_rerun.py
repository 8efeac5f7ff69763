"""Each forgery here is consistent in itself, so only running it again can show it."""

import hashlib
import json
import shutil

import pytest
import safetensors.torch

from pyg_bound.bench.cells import evaluate_cell
from pyg_bound.bench.leaderboard.entry import read_entry
from pyg_bound.bench.leaderboard.folder import Folder
from pyg_bound.bench.leaderboard.rerun import better_claims
from pyg_bound.bench.runs import Store, read_run
from pyg_bound.datasets import load_dataset
from tests.bench.leaderboard.helpers import command, edit, holdout, path_of

LABELS = ("majority", "structure-blind", "gcn")


def caught(root, *options, label="gcn"):
    assert (plain := command(root, "check", path_of(root, label))).exit_code == 0, plain.output
    outcome = command(root, "check", path_of(root, label), *(options or ["--rerun"]))
    assert outcome.exit_code == 1, outcome.output
    return outcome.output


def measure_again(root, label, **changes):
    """Makes the entry what an honest evaluation of its changed cell and stored weights gives."""
    edit(root, label, lambda entry: entry["cell"].update(changes))
    entry, dataset = read_entry(path := path_of(root, label)), load_dataset("TOY")
    for seed, result in enumerate(entry.results):
        found = evaluate_cell(entry.cell_of(result), dataset, Folder(root).weights(result.weights), seed == 0)
        entry.results[seed] = result.model_copy(update=dict(found))
    path.write_bytes(entry.to_bytes())


def statuses(root):
    assert command(root, "build").exit_code == 0
    return (root / "tables" / "boards.csv").read_text().count(",retrained,")


def test_honest_entries_are_marked_only_by_retraining_and_lose_the_mark_when_edited(real):
    assert command(real, "check", "--rerun").exit_code == 0
    assert statuses(real) == 0
    assert command(real, "check", "--retrain").exit_code == 0
    assert statuses(real) == 3
    edit(real, "gcn", lambda entry: entry["cell"]["settings"].update(epochs=1))
    assert statuses(real) == 2
    assert "other weights" in caught(real, "--retrain")
    assert statuses(real) == 2


def test_an_edited_number_fails(real):
    def one_more_proved(entry):
        result = entry["results"][0]
        wrong, size = result["not_verified"] - 1, result["num_graphs"]
        result.update(not_verified=wrong, verified_error=wrong / size)
        result["attacked_error"] = min(result["attacked_error"], wrong / size)
        result["bounds"]["holdout"] = holdout(wrong, size)

    edit(real, "gcn", one_more_proved)
    assert "verified_error is" in caught(real)


def test_only_a_better_claim_is_a_fault(real):
    found = read_entry(path_of(real, "gcn")).results[0]
    found.bounds["spectral"].terms["nats"] = 500.0

    def faults(**claims):
        return " ".join(better_claims(found.model_copy(update=claims), found))

    def spectral(nats):
        bound = found.bounds["spectral"]
        return {"spectral": bound.model_copy(update={"terms": {**bound.terms, "nats": nats}})}

    assert not faults(verified_error=2, bounds=spectral(1e9))
    assert "term nats" in faults(bounds=spectral(0))
    assert "attacked_error" in faults(attacked_error=found.attacked_error + 0.1)
    assert "finds none" in faults(bounds={"self-certified": found.bounds["holdout"]})


def test_swapped_weights_fail(real):
    other = read_entry(path_of(real, "gcn")).results[1].weights
    edit(real, "gcn", lambda entry: entry["results"][0].update(weights=other))
    assert "the rerun finds" in caught(real)
    measure_again(real, "gcn")
    assert "other weights" in caught(real, "--retrain")


@pytest.mark.parametrize(("change", "cause"), [({"split_seed": 1}, "rerun finds"), ({"fingerprint": "0" * 64}, "data")])
def test_another_split_fails_even_if_the_whole_board_claims_it(real, change, cause):
    for label in LABELS:
        edit(real, label, lambda entry: entry["cell"].update(change))
    assert cause in caught(real)


def test_weak_attacks_fail_and_stronger_ones_pass(real):
    measure_again(real, "gcn", attacks="auto")
    assert command(real, "check", path_of(real, "gcn"), "--rerun").exit_code == 0
    measure_again(real, "gcn", attacks=[])
    assert "the board's attacks" in caught(real)
    measure_again(real, "majority", attacks=[])
    assert "the basic attacks" in caught(real)


def test_a_pull_request_reruns_what_changed_and_cannot_forge_the_mark(real, toy):
    against = ("--against", toy / "board", "--rerun")
    assert command(real, "check", *against).output == "OK: 0 changed entries rerun.\n"
    edit(real, "gcn", lambda entry: entry["cell"]["settings"].update(epochs=1))
    assert "OK: 1 changed entry" in command(real, "check", *against).output
    Folder(real).mark_retrained(read_entry(path_of(real, "gcn")))
    assert "other weights" in caught(real, *against)


@pytest.mark.parametrize("field", ["model", "defense", "dataset"])
def test_named_code_runs_only_when_allowed(real, tmp_path, monkeypatch, field):
    sign, module = tmp_path / "imported", f"submitted_{field}"
    (tmp_path / f"{module}.py").write_text(f"open({str(sign)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    for label in LABELS if field == "dataset" else ["gcn"]:
        edit(real, label, lambda entry: entry["cell"].update({field: f"{module}:thing"}))
    assert "--allow-code" in caught(real, "--retrain")
    assert command(real, "build").exit_code == 0
    assert not sign.exists()
    caught(real, "--rerun", "--allow-code")
    assert sign.exists()


def snapshot(root):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in root.rglob("*") if path.is_file()}


def test_submit_overwrites_only_when_told(real, toy):
    original = snapshot(real)
    assert command(real, "submit", toy / "run").output.count("unchanged") == 3
    edit(real, "gcn", lambda entry: entry["cell"]["settings"].update(epochs=1))
    path_of(real, "majority").unlink()
    before, refused = snapshot(real), command(real, "submit", toy / "run")
    assert refused.exit_code == 2 and "--replace" in refused.output
    assert snapshot(real) == before
    assert "Did you mean 'majority'" in command(real, "submit", toy / "run", "--only", "majorty").output
    assert command(real, "submit", toy / "run", "--only", "majority").output.startswith("added")
    assert command(real, "submit", toy / "run", "--replace").output.count("replaced") == 1
    assert snapshot(real) == original


@pytest.mark.parametrize(("failed", "cause"), [(True, "out of memory"), (False, "its seeds is [0]")])
def test_submit_refuses_an_unfinished_run(toy, tmp_path, failed, cause):
    run = shutil.copytree(toy / "run", tmp_path / "run")
    path = run / "cells" / f"{json.loads((run / 'run.json').read_text())['cells'][-1]}.json"
    Store(run).save_result(
        path.stem, read_run(run)[-1].model_copy(update={"status": "failed", "error": "out of memory"})
    )
    if not failed:
        path.unlink()
    outcome = command(tmp_path / "board", "submit", run)
    assert outcome.exit_code == 2 and cause in outcome.output
    assert not (tmp_path / "board").exists()


def test_a_mark_planted_before_its_entry_is_not_trusted(real, toy, tmp_path):
    base = shutil.copytree(toy / "board", tmp_path / "base")
    edit(real, "gcn", lambda entry: entry["cell"]["settings"].update(epochs=1))
    for root in (base, real):
        Folder(root).mark_retrained(read_entry(path_of(real, "gcn")))
    assert "other weights" in caught(real, "--against", base, "--rerun")


def test_a_weakened_majority_fails(real):
    folder, entry = Folder(real), read_entry(path_of(real, "majority"))
    logits = safetensors.torch.load(folder.weights(entry.results[0].weights))["logits"]
    content = safetensors.torch.save({"logits": logits.roll(1)})
    folder.weights_path(sha256 := hashlib.sha256(content).hexdigest()).write_bytes(content)
    edit(real, "majority", lambda entry: entry["results"][0].update(weights=sha256))
    measure_again(real, "majority")
    assert "other weights" in caught(real, label="majority")


@pytest.mark.parametrize(
    "change",
    [
        {"defense": "certified", "model": None, "settings": {"width": 1025}},
        {"settings": {"epochs": 1001}},
        {"effort": {"cone_rows": 0, "slope_steps": 61, "candidates": 0}},
        {"attacks": ["pgd"] * 33},
    ],
)
def test_an_entry_cannot_ask_for_unlimited_work(real, change):
    edit(real, "gcn", lambda entry: entry["cell"].update(change))
    assert "must be at most" in caught(real)


def test_an_attacks_failures_cannot_be_hidden(real):
    claimed, found = (read_entry(path_of(real, "gcn")).results[0] for _ in range(2))
    found.failures["pgd"] = {"no gradient": 3}
    found.attack_matrix["deeprobust.fgsm"].failures["no gradient"] = 3
    assert " ".join(better_claims(claimed, found)).count("number of failures") == 2
