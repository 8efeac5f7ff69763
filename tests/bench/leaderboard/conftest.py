import shutil

import pytest

from pyg_bound.bench import run
from tests.bench.leaderboard.helpers import HOSTILE, baselines, command, made_up, write
from tests.support.tu import write_tu


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A real run on a tiny dataset, with a reduced list of attacks, and the leaderboard made from it."""
    home = tmp_path_factory.mktemp("toy")
    write_tu(home / "data", count=60)
    suite = {
        "datasets": ["TOY"],
        "seeds": [0, 1],
        "settings": {"epochs": 2, "batch_size": 8, "learning_rate": 0.05},
        "defenses": ["majority", "structure-blind", {"model": "gcn"}],
        "boards": [{"eps": 0.7, "attacks": ["pgd"], "effort": "fast", "matrix": ["deeprobust.fgsm"]}],
    }
    run(suite, home / "run", workers=1, data_root=home / "data", progress=False)
    assert command(home / "board", "submit", home / "run").exit_code == 0
    return home


@pytest.fixture
def real(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("PYG_BOUND_DATA", str(toy / "data"))
    return shutil.copytree(toy / "board", tmp_path / "board")


@pytest.fixture
def invented(tmp_path):
    entries = [
        *baselines(),
        made_up("sharp", (20, 30, 32), (20, 34, 36), matrix={"weak": 5, "strong": 9}),
        made_up(HOSTILE, (10, 20, 150), (10, 20, 160), matrix={"weak": 3, "<b>x</b>": 40}),
        *baselines(threat={"flips": 1}),
        *baselines(dataset=HOSTILE),
        *baselines(dataset=HOSTILE, threat={"flips": "5%"}),
    ]
    return write(tmp_path / "board", entries)
