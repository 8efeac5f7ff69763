import errno
import json
import os
import re
from pathlib import Path

import pytest
import typer
from pandas.testing import assert_frame_equal
from typer.testing import CliRunner

from pyg_bound.bench import read_run, run
from pyg_bound.cli.bench import bench
from tests.bench.own import HERE, numbers, scripted, suite, trainers


def serial(content, out):
    return run(content, out, workers=1, progress=False)


def test_a_model_is_trained_once_and_a_rerun_computes_nothing(tmp_path):
    boards = [{"eps": 0.02, "matrix": ["deeprobust.fgsm"]}, {"flips": 1}]
    content = suite(scripted(tmp_path), seeds=[3, 1], boards=boards)
    frame = serial(content, tmp_path / "out")
    assert list(frame.status) == ["ok"] * 4
    assert len(trainers(tmp_path)) == frame.weights.nunique() == 2
    assert list(frame["attack:deeprobust.fgsm"].notna()) == [True, False, False, False]
    assert_frame_equal(serial(content, tmp_path / "out"), frame)
    assert list(serial({**content, "boards": [{"eps": 0.5}]}, tmp_path / "out").eps) == [0.5, 0.5]
    assert len(trainers(tmp_path)) == 2


def test_a_defense_that_uses_the_threat_is_trained_for_each(tmp_path):
    content = suite({"defense": "certified", "settings": {"warm_up": [0.0, 0.0]}}, boards=[{"eps": 0.01}, {"eps": 0.5}])
    assert serial(content, tmp_path).weights.nunique() == 2


@pytest.mark.parametrize("folder", ["cells", "weights"])
def test_damaged_files_are_made_again(folder, tmp_path, caplog):
    content = suite({"model": f"{HERE}:narrow"})
    frame = serial(content, tmp_path)
    for path in (tmp_path / folder).iterdir():
        path.write_bytes(path.read_bytes()[:20])
    assert_frame_equal(numbers(serial(content, tmp_path)), numbers(frame))
    assert all(path.stat().st_size > 20 and caplog.text.count(path.name) == 1 for path in (tmp_path / folder).iterdir())


def test_a_changed_digit_is_noticed_and_a_changed_layout_is_not(tmp_path):
    content = suite("majority", boards=[{"eps": 0.02}])
    frame, (path,) = serial(content, tmp_path), (tmp_path / "cells").iterdir()
    results, fields = read_run(tmp_path), json.loads(path.read_text())
    without_checksum = {key: value for key, value in fields.items() if key != "checksum"}
    for intact in (fields, without_checksum):
        path.write_text(json.dumps(intact, indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
        assert read_run(tmp_path) == results
    fields["bounds"]["holdout"]["value"] /= 2
    path.write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=f"{path.name}.*checksum.*`pyg-bound bench` command again"):
        read_run(tmp_path)
    assert_frame_equal(numbers(serial(content, tmp_path)), numbers(frame))


def test_only_our_own_run_json_is_overwritten(tmp_path):
    (path := tmp_path / "run.json").write_text(theirs := '{"experiment": 7}')
    with pytest.raises(ValueError, match=r"run\.json may be another program's"):
        serial(suite("majority"), tmp_path)
    assert path.read_text() == theirs
    path.unlink()
    frame = serial(suite("majority"), tmp_path)
    path.write_text("[" * 100_000)
    with pytest.raises(ValueError, match=r"run\.json is damaged"):
        read_run(tmp_path)
    assert_frame_equal(serial(suite("majority"), tmp_path), frame)


def test_a_full_disk_loses_only_the_cell_in_flight(tmp_path, monkeypatch):
    content, out, fsync = suite(scripted(tmp_path)), tmp_path / "out", os.fsync

    def until_one_cell_is_stored(descriptor):
        if list(out.glob("cells/*.json")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*cells"):
        patch.setattr(os, "fsync", until_one_cell_is_stored)
        serial(content, out)
    (kept,) = read_run(out)
    assert not list(out.rglob("*.partial"))
    assert list(serial(content, out).status) == ["ok", "ok"]
    assert kept in read_run(out) and len(trainers(tmp_path)) == 1


def test_the_command_records_a_failure_and_tries_it_again(tmp_path):
    (app := typer.Typer()).command()(bench)
    (path := tmp_path / "suite.toml").write_text(
        f"datasets = ['{HERE}:rings']\nboards = [{{ eps = 0.1 }}]\nsettings.epochs = 1\n"
        f"defenses = [{{ defense = '{HERE}:Scripted', settings.folder = '{tmp_path}' }}, 'majority']"
    )
    arguments = [str(path), "--out", str(tmp_path / "out"), "--workers", "1"]
    (tmp_path / "raise").touch()
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 1 and "RuntimeError: told to fail" in result.stderr and "majority" in result.stdout
    assert [each.status for each in read_run(tmp_path / "out")] == ["failed", "ok"]
    (tmp_path / "raise").unlink()
    assert CliRunner().invoke(app, arguments).exit_code == 0
    for wrong, message in ((["--out", str(path)], "is a file"), (["--scheduler", "127.0.0.1:1"], "not both")):
        result = CliRunner().invoke(app, arguments + wrong)
        assert result.exit_code == 2 and message in result.stderr


def test_read_run_names_a_folder_that_is_no_run(tmp_path):
    with pytest.raises(ValueError, match=r"no run\.json"):
        read_run(tmp_path)


def test_the_page_runs_as_it_stands(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "benchmark.md").read_text()
    monkeypatch.chdir(tmp_path)
    (snippet,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(snippet, names := {})
    assert set(names["frame"].status) == {"ok"}
