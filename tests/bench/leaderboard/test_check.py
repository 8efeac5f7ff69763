import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from pyg_bound.bench.leaderboard.entry import read_entry, schema
from tests.bench.leaderboard.helpers import baselines, command, edit, made_up, path_of, weights_of, write

SCHEMA = Path(__file__).parents[3] / "leaderboards" / "schema" / "entry-v1.schema.json"


def failure(root, *arguments):
    outcome = command(root, "check", *arguments)
    assert outcome.exit_code == 1, outcome.output
    return outcome.output


def test_the_published_schema_is_current_and_accepts_real_entries(real):
    assert SCHEMA.read_text() == schema(), "run `pyg-bound leaderboard build`"
    jsonschema.validate(json.loads(path_of(real, "gcn").read_text()), json.loads(schema()))


def test_the_command_loads_without_torch_or_pandas():
    code = "import sys, pyg_bound.cli.leaderboard; print({'torch', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("results.0.attacked_error", 0.05, "clean_error ≤ attacked_error"),
        ("results.0.attacked_error", 0.1234, "no whole number"),
        ("results.0.verified_error", 0.155, "not_verified is 32"),
        ("results.0.bounds.holdout.value", 0.17, "holdout bound's value"),
        ("results.0.bounds.holdout.terms.delta", 0.5, "term delta"),
        ("results.0.bounds", {}, "holdout bound is missing"),
        ("results.0.bounds.spectral", {"value": 0, "raw": 0, "log10_raw": 0, "proved": True}, "cannot be recomputed"),
        ("results.0.clean_error", "0.1", "results.0.clean_error"),
        ("results.0.clean_error", float("nan"), "strict JSON"),
        ("results.0.num_graphs", 10**30, "more than"),
        ("results.0.weights", "../x", "results.0.weights"),
        ("results.0.weights", "a" * 64, "missing"),
        ("results.0.versions", {"torch": "x" * 200_000}, "the limit is"),
        ("results.1.seed", 0, "distinct"),
        ("results.1.seed", 7, "its seeds is [0, 7]"),
        ("cell.split_seed", 1, "its split_seed is 1"),
        ("cell.fingerprint", "f" * 64, "its fingerprint"),
        ("cell.part", "validation", "validation graphs"),
        ("cell.label", "Structure-Blind", "two entries"),
        ("cell.label", "ｍajority", "two entries"),
        ("cell.label", "a\nb", "invisible"),
        ("cell.threat.eps", 0.01, "needs the baseline 'majority'"),
        ("retrained", True, "retrained: Extra inputs"),
        ("format_version", 2, "later pyg_bound"),
    ],
)
def test_an_edit_fails_with_its_cause(invented, place, value, cause):
    def change(node):
        *parents, last = [int(key) if key.isdigit() else key for key in place.split(".")]
        for key in parents:
            node = node[key]
        node[last] = value

    edit(invented, "sharp", change)
    assert cause in failure(invented)
    assert cause in failure(invented, path_of(invented, "sharp"))
    assert command(invented, "build").exit_code == 2


@pytest.mark.parametrize("text", ['{"cell": 1, "cell": 2}', "[" * 100_000, "", '{"a": 1e999}'], ids=range(4))
def test_json_is_strict(invented, text):
    path_of(invented, "sharp").write_text(text)
    assert "not strict JSON" in failure(invented)


def test_a_file_saved_on_windows_is_the_same_entry(invented):
    digest = read_entry(path := path_of(invented, "sharp")).digest
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert command(invented, "check").output == "OK: 10 entries validated.\n"
    assert read_entry(path).digest == digest


@pytest.mark.parametrize(
    ("content", "renamed", "cause"),
    [(weights_of("other")[1], False, "swapped"), (b"PK\3\4", True, "not a safetensors"), (bytes(2**21), True, "limit")],
    ids=["swapped", "zip", "large"],
)
def test_weights_are_what_the_entry_names(invented, content, renamed, cause):
    sha256 = hashlib.sha256(content).hexdigest() if renamed else weights_of("sharp")[0]
    (invented / "weights" / f"{sha256}.safetensors").write_bytes(content)
    edit(invented, "sharp", lambda entry: entry["results"][0].update(weights=sha256))
    assert cause in failure(invented)


def test_duplicates_and_leftovers_fail(invented):
    path = path_of(invented, "sharp")
    (copy := path.with_name("copy.json")).write_text(path.read_text().replace('"label":"sharp"', '"label":"again"'))
    assert "duplicate" in failure(invented, copy)
    copy.unlink()
    path.unlink()
    assert "no entry names these weights" in failure(invented)


def test_a_named_file_is_checked_without_the_faults_of_others(invented):
    path = path_of(write(invented, [made_up("fine", (1, 2, 3), (1, 2, 3))]), "fine")
    path_of(invented, "sharp").write_text("{")
    assert command(invented, "check", path).output == "OK: 1 entry validated.\n"
    assert "missing" in failure(invented, invented / "absent.json")


def test_an_empty_folder_is_an_error(tmp_path):
    outcome = command(tmp_path, "check")
    assert outcome.exit_code == 2 and "holds no entries" in outcome.output


def test_weights_that_would_be_taken_for_a_pickle_fail(invented):
    content = (8).to_bytes(8, "little") + b" {}     "
    (invented / "weights" / f"{(sha256 := hashlib.sha256(content).hexdigest())}.safetensors").write_bytes(content)
    edit(invented, "sharp", lambda entry: entry["results"][0].update(weights=sha256))
    assert "not a safetensors" in failure(invented)


@pytest.mark.parametrize("name", ["site", "retrained", "entries/.hidden"])
def test_links_are_refused(invented, tmp_path, name):
    (outside := tmp_path / "outside").mkdir()
    (invented / name).symlink_to(outside)
    for action in ("check", "build"):
        assert "symbolic link" in command(invented, action).output
    assert not list(outside.iterdir())


def test_a_board_cannot_pass_for_another(invented):
    assert "one title" in failure(write(invented, baselines(threat={"eps": 0.019999999})))


def test_a_pull_request_cannot_drop_a_rival_or_change_a_boards_protocol(tmp_path):
    base = write(tmp_path / "base", [*baselines(), made_up("rival", *[(1, 2, 3)] * 2)])
    output = failure(write(tmp_path / "new", baselines(seeds=1)), "--against", base)
    assert "was removed" in output and "trusted leaderboard in seeds" in output


def test_what_cannot_be_ranked_fails_the_check(invented):
    def overflow(entry):
        terms = {"num_graphs": 800, "verified_error": 0.1, "margin_error": 0.5, "delta": 0.05}
        for result, log in zip(entry["results"], (1.7e308, -1.7e308), strict=True):
            result["bounds"]["paper"] = {"value": 1, "raw": None, "log10_raw": log, "proved": False, "terms": terms}

    edit(invented, "sharp", overflow)
    assert "too extreme" in failure(invented)


def test_each_copy_of_an_entry_is_one_fault(invented):
    for index in range(30):
        shutil.copy(path_of(invented, "sharp"), invented / "entries" / f"{index}.json")
    assert failure(invented).count("two entries") == 30


@pytest.mark.parametrize("folder", ["entries", "weights"])
def test_a_cut_file_is_named_and_its_remedy_works(toy, real, folder):
    path = min((real / folder).iterdir())
    path.write_bytes((content := path.read_bytes())[:50])
    assert any(path.name in line and "submit its run again" in line for line in failure(real).splitlines())
    path.unlink()
    assert command(real, "submit", toy / "run").exit_code == 0
    assert path.read_bytes() == content


@pytest.mark.parametrize("pattern", ["run.json", "cells/*", "weights/*"])
def test_a_damaged_run_is_not_submitted(toy, tmp_path, pattern):
    path = min(shutil.copytree(toy / "run", tmp_path / "run").glob(pattern))
    path.write_bytes(path.read_bytes()[:50])
    outcome = command(tmp_path / "board", "submit", tmp_path / "run")
    assert outcome.exit_code == 2 and path.name in outcome.output and "bench` command again" in outcome.output
    assert not (tmp_path / "board").exists()
