"""The private loader changes nothing outside its own modules."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

from pyg_bound.attacks.deeprobust import load, loader

SCRIPT = """
import builtins, sys
from pyg_bound import BoundHook
from pyg_bound.attacks.deeprobust import images, loader

assert loader._root.cache_info().misses == 0
before, originals = set(sys.modules), dict(vars(builtins))
assert images._pgd().PGD and images._fgsm().FGSM
for name in ("global_attack.prbcd", "global_attack.mettack", "targeted_attack.nettack", "defense.gcn_preprocess"):
    loader.load("graph." + name)
added = {name.partition(".")[0] for name in set(sys.modules) - before}
assert not added & {"numba", "torchvision", "matplotlib", "sklearn", "torch_sparse", "torch_scatter"}, added
assert not [name for name in sys.modules if name.startswith(("deeprobust", "pyg_bound._deeprobust"))]
assert vars(builtins) == originals
"""


def test_loading_is_lazy_private_and_blind_to_a_broken_torchvision(tmp_path):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    paths = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_an_adapted_copy_leaves_the_shared_one_alone():
    changed = loader.adapted("graph.utils", accuracy=None)
    assert changed.accuracy is None
    assert callable(load("graph.utils").accuracy)


def test_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(loader, "VERSION", "0.0.1")
    with pytest.raises(ImportError, match=r"needs deeprobust==0\.0\.1, not 0\.2\.11"):
        loader._root.__wrapped__()


def test_the_preprocessing_defenses_load(capfd):
    module = load("graph.defense.gcn_preprocess")
    path = np.array([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]])
    jaccard = module.GCNJaccard(2, 1, 2)
    jaccard.threshold = 0.5
    kept = jaccard.drop_dissimilar_edges(np.eye(2)[[0, 0, 1]], sp.csr_matrix(path))
    assert kept.toarray().tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 0]]
    np.testing.assert_allclose(module.GCNSVD.truncatedSVD(None, path, k=2), path, atol=1e-12)
    assert capfd.readouterr() == ("", "")
