import json
import subprocess
import sys
from pathlib import Path

import pytest

from pyg_bound.bench import read_suite, run
from pyg_bound.bench.plan import plan
from pyg_bound.bench.suite import BUILT_IN
from pyg_bound.bench.toml import MAX_BYTES
from pyg_bound.defenses import DEFENSES
from tests.bench.own import HERE, suite

EXAMPLES = sorted((Path(__file__).parents[2] / "benchmarks" / "suites").glob("*.toml"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (suite("none", seed=[1]), "Did you mean 'seeds'"),
        (suite("none", boards=[{"flip": 1}]), r"boards\[0\]: Unknown key 'flip'. Did you mean 'flips'"),
        (suite({"modle": "gcn"}), r"defenses\[0\].*Did you mean 'model'"),
        (suite("none", effort="fats"), "Did you mean 'fast'"),
        (suite("none", effort={"cone_row": 1}), "Did you mean 'cone_rows'"),
        (suite("none", attacks="pgd"), "list of names"),
        (suite("none", boards=[{"eps": -1}]), "eps must be"),
        (suite("none", boards=[{"flips": True}]), "flips"),
        (suite("none", boards=[{"eps": 1}, {"eps": 1.0}]), "appears 2 times"),
        (suite("none", "none"), "distinct labels"),
        (suite("none", seeds=[1, 1]), "appears 2 times"),
        (suite("none", seeds=list(range(60_000))), "the limit is"),
        (suite(*["none"] * 400, boards=[{"flips": flips} for flips in range(400)]), "160,000 cells"),
        (suite("none", attacks=["pgd"] * 101), "the limit is 100"),
        (suite("none", matrix=["pgd"] * 101), "at most 100"),
        (suite("none", settings={"attacks": "a" * 10_000}), "10,000 characters"),
        (suite("none", boards=[{"eps": "0.02"}]), "not the text '0.02'"),
        (suite(), "has no defenses"),
        (suite("certifed"), "Did you mean 'certified'"),
        (suite({"model": "gcnn"}), "Did you mean 'gcn'"),
        (suite("none", attacks=["pdg"]), "Unknown attack"),
        (suite("none", matrix=["deeprobust.fga"]), "can do nothing"),
        (suite("none", settings={"epoch": 1}), "Did you mean 'epochs'"),
        (suite("none", settings={"epochs": "2"}), "valid integer"),
        (suite("none", settings={"batch_size": 0}), "must be positive"),
        (suite({"defense": "certified", "settings": {"flips": "best"}}), "flips must be"),
        (suite({"defense": "majority", "model": "gcn"}), "takes no model"),
        (suite("no_such_module:Defense"), "cannot be imported"),
        (suite(f"{HERE}:narrow"), "not a subclass"),
        (suite("none", datasets=["builtins:list"]), "must return Data"),
        (suite("none", datasets=["../digits"]), "neither"),
        (suite("certifed", datasets=["digit"]), "(?s)'certified'.*Did you mean 'digits'"),
    ],
)
def test_a_bad_suite_is_refused_before_any_work(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run(content, tmp_path / "out", data_root=tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_windows_file_reads_like_a_clean_one(tmp_path):
    (path := tmp_path / "suite.toml").write_text(BUILT_IN["quick"].read_text(), "utf-8-sig", newline="\r\n")
    assert read_suite(path) == read_suite("quick")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"#" * (MAX_BYTES + 1), "too large"),
        (b"seeds = [", "not valid TOML"),
        ("a = 1".encode("utf-16"), "UTF-8"),
        ("\npart = “test”".encode(), r"line 2.*part = \\u201ctest"),
        (b"split_seed = " + b"9" * 5000, "not valid TOML"),
        (b"a = " + b"[" * 100_000, "too deeply"),
        (b"a" + b""" . "b\\"".'c'.d-1.e""" * 4 + b" = 1", "more than 16 parts"),
    ],
    ids=["large", "cut", "utf-16", "curly", "digits", "nested", "dotted"],
)
def test_an_unreadable_file_is_named(content, message, tmp_path):
    (path := tmp_path / "suite.toml").write_bytes(content)
    with pytest.raises(ValueError, match=f"suite.toml.*{message}"):
        read_suite(path)


@pytest.mark.parametrize(
    "content",
    [suite(*[{"a": 1}] * 999), suite("none", seeds=[""] * 999), suite("none", matrix=[0] * 99), {"a" * 9999: 1}],
)
def test_the_list_of_faults_stays_short(content):
    with pytest.raises(ValueError) as refusal:
        read_suite(content)
    assert len(str(refusal.value)) < 1500


def test_a_misspelt_suite_names_the_built_in_one():
    with pytest.raises(ValueError, match="Did you mean 'quick'"):
        read_suite("quik")


@pytest.mark.parametrize("source", [*BUILT_IN, *EXAMPLES], ids=lambda source: Path(source).stem)
def test_shipped_suites_pass_every_check(source):
    jobs, _ = plan(read_suite(source).model_copy(update={"datasets": [f"{HERE}:rings"]}), None)
    assert len({job.key for job in jobs}) == len(jobs) > 0
    if source == "standard":
        built_in = {name for name, kind in DEFENSES.items() if kind.__module__.startswith("pyg_bound.")}
        # r2et defends explanations, which the boards do not score.
        assert {job.cell.defense for job in jobs} == built_in - {"r2et"}


def test_the_innermost_option_wins_and_settings_merge():
    entry = {"defense": "adversarial", "effort": "thorough", "settings": {"attacks": ["fgsm"], "learning_rate": 1}}
    board = {"eps": 0.1, "attacks": ["pgd"], "effort": "default", "defenses": [entry]}
    outer, inner = (job.cell for job in plan(read_suite(suite("none", boards=[board])), None)[0])
    assert (outer.effort, inner.effort, inner.attacks) == ("default", "thorough", ["pgd"])
    assert (inner.settings["epochs"], inner.settings["attacks"]) == (2, ["fgsm"])
    assert "batch_size" in inner.settings


def test_the_command_and_the_records_load_no_heavy_library():
    code = "import json, sys, pyg_bound.cli.bench, pyg_bound.bench; print(json.dumps(list(sys.modules)))"
    assert not {"torch", "pandas", "distributed"} & {*json.loads(subprocess.check_output([sys.executable, "-c", code]))}
