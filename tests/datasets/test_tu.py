import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.datasets import TUDataset

from pyg_bound.datasets import load_dataset, tu
from tests.support.tu import write_tu


def keep_lines(path, end):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:end]))


def test_the_graphs_are_those_of_tudataset(tmp_path):
    raw, generator = write_tu(tmp_path), random.Random(0)
    edges = [*(raw / "TOY_A.txt").read_text().splitlines(), "1, 1", "1, 2", "2, 1"]
    generator.shuffle(edges)
    nodes = (raw / "TOY_node_labels.txt").read_text().split()
    (raw / "TOY_A.txt").write_text("".join(f"{edge}\n" for edge in edges))
    (raw / "TOY_edge_labels.txt").write_text("".join(f"{generator.choice([1, 2, 5])}\n" for _ in edges))
    (raw / "TOY_node_labels.txt").write_text("".join(f"{label}, {generator.choice([-2, 3])}\n" for label in nodes))
    (raw / "TOY_node_attributes.txt").write_text("0.5\n" * len(nodes))
    for ours, theirs in zip(load_dataset("TOY", tmp_path).graphs, TUDataset(str(tmp_path), "TOY"), strict=True):
        assert set(ours.keys()) == set(theirs.keys()) == {"x", "edge_index", "edge_attr", "y"}
        torch.testing.assert_close(ours.to_dict(), theirs.to_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("end", [-2, -40, 2])
def test_edges_cut_between_two_pairs_are_noticed(tmp_path, end):
    keep_lines(path := write_tu(tmp_path) / "TOY_A.txt", end)
    with pytest.raises(ValueError, match=r"TOY_A\.txt looks cut short") as refusal:
        load_dataset("TOY", tmp_path)
    rows = path.read_text()
    path.write_text(rows + str(refusal.value).split("'")[1])
    assert sum(graph.num_edges for graph in load_dataset("TOY", tmp_path).graphs) == rows.count("\n")


def test_a_last_node_may_be_alone_where_others_are(tmp_path):
    path = write_tu(tmp_path) / "TOY_A.txt"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[2:-2]))
    assert load_dataset("TOY", tmp_path).graphs[-1].has_isolated_nodes()


@pytest.mark.parametrize("row", ["1; 2", "1.0, 2.0", "1, 2,", "1", "9" * 30 + ", 1", "# note"])
def test_a_bad_row_is_shown_with_its_line(tmp_path, row):
    path = write_tu(tmp_path) / "TOY_A.txt"
    path.write_text(f"1, 2\n\n{row}\n{path.read_text()}")
    with pytest.raises(ValueError, match=f"TOY_A.txt, line 3, is '{row}'"):
        load_dataset("TOY", tmp_path)


@pytest.mark.parametrize(("content", "cause"), [(b"\n", "is empty"), ("1, 2".encode("utf-16"), "save it as UTF-8")])
def test_an_unreadable_file_says_why(tmp_path, content, cause):
    (write_tu(tmp_path) / "TOY_A.txt").write_bytes(content)
    with pytest.raises(ValueError, match=f"TOY_A.txt.*{cause}"):
        load_dataset("TOY", tmp_path)


def test_one_mistyped_label_cannot_take_gigabytes(tmp_path, monkeypatch):
    def exhausted(shape, dtype=float, zeros=np.zeros):
        if np.prod(shape) > 100_000:
            raise MemoryError
        return zeros(shape, dtype)

    path = write_tu(tmp_path) / "TOY_node_labels.txt"
    rest = path.read_text().split()[1:]
    widest = len(rest) + 1 + tu.MAX_SPARE_COLUMNS
    for label in (widest, 2**63 - 1, -(2**63)):
        path.write_text("\n".join([str(label), *rest]))
        with pytest.raises(ValueError, match=r"node_labels\.txt.*the limit"):
            load_dataset("TOY", tmp_path)
    path.write_text("\n".join([str(widest - 1), *rest]))
    assert load_dataset("TOY", tmp_path).num_features == widest
    monkeypatch.setattr(np, "zeros", exhausted)
    with pytest.raises(ValueError, match=r"node_labels\.txt.*do not fit in memory"):
        load_dataset("TOY", tmp_path)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The folder to which TOY is downloaded."""
    remote = write_tu(tmp_path / "remote")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr(TUDataset, "download", lambda self: shutil.copytree(remote, self.raw_dir, dirs_exist_ok=True))
    return tmp_path / "pyg_bound" / "tu" / "TOY" / "raw"


@pytest.mark.parametrize(
    ("part", "damage"),
    [
        ("node_labels", Path.unlink),
        ("graph_labels", lambda path: path.write_text(path.read_text().replace("-1", "1", 1))),
        ("A", lambda path: keep_lines(path, -2)),
    ],
)
def test_a_damaged_download_is_named_with_its_remedy(cached, part, damage):
    load_dataset("TOY")
    damage(cached / f"TOY_{part}.txt")
    with pytest.raises(ValueError, match=f"TOY_{part}.txt.*checksum.*delete {cached.parent}"):
        load_dataset("TOY")
    shutil.rmtree(cached.parent)
    assert load_dataset("TOY").num_features == 3


def test_an_interrupted_download_is_repeated(cached, monkeypatch):
    def interrupted(self):
        download(self)
        Path(self.raw_dir, "TOY_node_labels.txt").unlink()
        raise KeyboardInterrupt

    download = TUDataset.download
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TUDataset, "download", interrupted)
        load_dataset("TOY")
    assert load_dataset("TOY").num_features == 3


def test_a_cache_without_checksums_still_opens(cached):
    write_tu(cached.parents[1], count=10)
    assert len(load_dataset("TOY")) == 10
