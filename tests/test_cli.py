import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from pyg_bound.cli import app
from pyg_bound.models import GraphClassifier
from tests.support.tu import write_tu


@pytest.fixture
def certify(tmp_path, monkeypatch):
    write_tu(tmp_path)
    (tmp_path / "mine.py").write_text("from pyg_bound.models import GraphClassifier as Net\nmake = lambda: Net(3, 2)\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return lambda line: CliRunner().invoke(app, ["certify", "--dataset", "TOY", "--data-root", ".", *line.split()])


def test_with_no_arguments_it_certifies_digits():
    result = CliRunner().invoke(app, ["certify"])
    rows = {line[:24].strip(): line[24:].split() for line in result.stdout.splitlines() if line.startswith("  ")}
    assert result.exit_code == 0
    assert float(rows["holdout bound"][0]) < 0.14
    assert "On the 1437 training graphs" in result.stdout
    assert "training (certified)" in result.stderr


@pytest.mark.parametrize("options", ["--defense none --model gin", "--flips 1 --eps 0 --defense voting", "--flips 5%"])
def test_saved_weights_give_the_same_report(certify, options):
    trained = certify(f"{options} --epochs 3 --json --save weights.safetensors")
    assert json.loads(trained.stdout)["num_graphs"] == 8
    assert certify(f"{options} --json --weights weights.safetensors --held-out").stdout == trained.stdout


@pytest.mark.parametrize("model", ["mine:make", "mine:Net"])
def test_weights_from_elsewhere_claim_holdout_only_when_told(certify, model):
    torch.save(GraphClassifier(3, 2).state_dict(), "state.pt")
    reports = [
        json.loads(certify(f"--model {model} --weights state.pt --json {flag}").stdout) for flag in ("", "--held-out")
    ]
    assert [("holdout" in report["bounds"], report["certificate"]) for report in reports] == [
        (False, "spectral"),
        (True, "holdout"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--eps -1", "eps must be"),
        ("--flips some", "flips must be"),
        ("--delta 2", "delta must"),
        ("--dataset toy", "Did you mean 'TOY'"),
        ("--defense certifed", "Did you mean 'certified'"),
        ("--model gnc", "Unknown model"),
        ("--model mine:missing", "cannot be imported"),
        ("--save mine.py", "must be a new file"),
        ("--weights missing.pt", "missing.pt"),
        ("--weights mine.py", "mine.py is neither"),
        ("--weights whole.pt", "whole.pt is neither"),
        ("--weights other.pt --model gin", "other.pt does not fit"),
        ("--weights nan.pt --model mine:make", "nan.pt has NaN"),
    ],
)
def test_bad_input_gets_one_clear_error(certify, line, message):
    torch.save(GraphClassifier(3, 2), "whole.pt")
    torch.save(GraphClassifier(3, 2).state_dict(), "other.pt")
    torch.save({key: value * torch.nan for key, value in GraphClassifier(3, 2).state_dict().items()}, "nan.pt")
    result = certify(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


HELP = """
import runpy, sys, typer
from pyg_bound.cli import app

def show(command, *words):
    sys.argv[1:] = [*words, "--help"]
    try:
        runpy.run_module("pyg_bound", run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
    for name, child in getattr(command, "commands", {}).items():
        show(child, *words, name)

show(typer.main.get_command(app))
print("loaded:", {"torch", "pandas", "numpy"} & set(sys.modules))
"""


def test_no_help_page_imports_torch():
    output = subprocess.check_output([sys.executable, "-c", HELP], text=True)
    assert output.endswith("loaded: set()\n")
    assert all(f"{name} [OPTIONS]" in output for name in ("certify", "bench", "submit", "check", "build"))
