"""In adversarial training, in a suite, and on the leaderboard."""

import pytest
import torch
from torch_geometric.data import Batch

from pyg_bound import Threat
from pyg_bound.attacks import Greedy
from pyg_bound.attacks.learned import Expert, Learned, Policy, understudy
from pyg_bound.bench import read_suite, run
from pyg_bound.bench.cells import evaluate_cell, train_cell
from pyg_bound.bench.leaderboard import rerun
from pyg_bound.bench.leaderboard.check import check
from pyg_bound.bench.leaderboard.submit import submit
from pyg_bound.bench.plan import plan
from pyg_bound.bench.plugins import resolve_dataset
from pyg_bound.defenses import AdversarialLoss, Loss
from pyg_bound.models import GraphClassifier
from tests.bench.leaderboard.helpers import edit, path_of
from tests.bench.own import HERE, rings, suite
from tests.support.tu import write_tu

STEEPEST = Policy(experts=[Expert(weights={"gradient": 5})])
SAVED = "learned:policy.json"


@pytest.fixture(autouse=True)
def _saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(understudy, "RECORDED_GRAPHS", 4)
    STEEPEST.save("policy.json")


def job_of(entry, **board):
    return plan(read_suite(suite(entry, boards=[{"flips": 1, **board}])), None)[0][0]


@pytest.mark.parametrize("attack", [Learned(STEEPEST), "learned", "learned:greedy+exhaustive"])
def test_training_meets_fresh_attacks_and_needs_its_teachers_only_at_first(attack, monkeypatch):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, batch = GraphClassifier(3, 2), Batch.from_data_list(rings(12))
        loss = AdversarialLoss(model, Threat(flips=1), [attack], clean_share=0)
        assert loss(batch) > Loss(model)(batch)
        monkeypatch.setattr(Greedy, "perturb", None)
        model.head.weight.data.neg_()
        assert loss(batch) > Loss(model)(batch)


@pytest.mark.parametrize(
    "defense",
    [
        "voting",
        {"model": "gat"},
        {"defense": "adversarial", "settings": {"attacks": ["learned", "fgsm"], "batch_size": 12}},
    ],
)
def test_the_name_alone_serves_a_black_box_attention_and_training(defense):
    dataset, cell = resolve_dataset(f"{HERE}:rings"), job_of(defense, attacks=["learned"], eps=0.01).cell
    found = evaluate_cell(cell, dataset, train_cell(cell, dataset), matrix=False)
    assert not found.failures and found.clean_error <= found.attacked_error <= found.verified_error


def test_a_changed_policy_changes_the_keys_that_depend_on_it():
    def jobs():
        trained = {"defense": "adversarial", "settings": {"attacks": [SAVED]}}
        return job_of("none", attacks=[SAVED]), job_of("none", matrix=[SAVED]), job_of(trained)

    before = jobs()
    assert [job.key for job in jobs()] == [job.key for job in before]
    Policy().save("policy.json")
    after = jobs()
    assert all(old.key != new.key for old, new in zip(before, after, strict=True))
    assert [old.training_key == new.training_key for old, new in zip(before, after, strict=True)] == [True, True, False]
    assert before[0].training_key == job_of("none").training_key


def test_a_cell_fits_on_its_training_graphs_alone(monkeypatch):
    seen, record = [], understudy.record
    monkeypatch.setattr(
        understudy, "record", lambda model, graphs, *rest: seen.append(graphs) or record(model, graphs, *rest)
    )
    dataset, cell = resolve_dataset(f"{HERE}:rings"), job_of("none", attacks=["learned"], matrix=["learned"]).cell
    found = evaluate_cell(cell, dataset, train_cell(cell, dataset), matrix=True)
    assert [list(map(id, graphs)) for graphs in seen] == [list(map(id, dataset.split(0)[0].graphs[:4]))]
    assert not found.failures and found.attack_matrix["learned"].attacked_error == found.attacked_error


@pytest.mark.parametrize(
    ("board", "cause"),
    [
        ({"attacks": ["learned:missing.json"]}, "missing.json is missing"),
        ({"matrix": ["learned:gredy"]}, "Did you mean 'greedy'"),
        ({"attacks": ["learned:pgd"]}, "flips no edges"),
        ({"attacks": ["learned"], "flips": 0, "eps": 0.1}, "can do nothing"),
    ],
)
def test_a_suite_is_refused_before_training(board, cause):
    with pytest.raises(ValueError, match=cause):
        job_of("none", **board)


def test_entries_hold_their_policy_and_the_check_opens_no_path(tmp_path, monkeypatch):
    write_tu(tmp_path / "data", count=20)
    trained = {"label": "mine", "defense": "adversarial", "settings": {"attacks": [SAVED]}}
    boards = [{"flips": 1, "attacks": [SAVED]}]
    plans = suite("majority", "structure-blind", trained, datasets=["TOY"], boards=boards)
    frame = run(plans, "run", workers=1, data_root="data", progress=False)
    assert list(frame.status) == ["ok"] * 3
    submit(tmp_path / "run", root := tmp_path / "board")
    monkeypatch.setattr(Policy, "load", lambda path: pytest.fail(f"{path} was opened"))

    def faults(**options):
        return check(root, [path_of(root, "mine")], rerun=True, data_root=tmp_path / "data", **options).faults

    assert faults(retrain=True) == []
    # The board's policy stands, whatever an entry holds under its name.
    used = []
    monkeypatch.setattr(
        rerun,
        "evaluate_cell",
        lambda cell, *rest, **options: used.append(cell) or evaluate_cell(cell, *rest, **options),
    )
    edit(root, "mine", lambda entry: entry["cell"]["settings"].update({SAVED: Policy().model_dump(mode="json")}))
    faults()
    assert Policy(**used[0].settings[SAVED]) == STEEPEST
    STEEPEST.save("other.json")
    edit(root, "mine", lambda entry: entry["cell"].update(attacks=["learned:other.json"]))
    assert "only a suite can name a policy's file" in faults(allow_code=True)[0]
    edit(root, "mine", lambda entry: entry["cell"]["settings"].update(attacks=["learned:other.json"]))
    assert "only a suite can name a policy's file" in faults(retrain=True)[0]
