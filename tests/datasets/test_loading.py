import pytest
import torch
from torch_geometric.datasets import TUDataset

from pyg_bound.datasets import load_dataset
from tests.support.tu import write_tu


def test_digits_are_graphs_of_touching_pixels():
    dataset = load_dataset()
    graph = dataset.graphs[0]
    place = torch.stack([graph.x[:, :8].argmax(1), graph.x[:, 8:16].argmax(1)], 1)
    assert (len(dataset), dataset.num_features, dataset.num_classes) == (1797, 17, 10)
    assert graph.x[:, 16].min() > 0.25
    assert graph.edge_index.size(1) == (torch.cdist(place.float(), place.float(), torch.inf) == 1).sum()


def test_the_split_is_a_fixed_partition(tmp_path):
    write_tu(tmp_path)
    dataset = load_dataset("TOY", tmp_path)
    train, test = ([id(graph) for graph in part.graphs] for part in dataset.split())
    assert (len(train), len(test), len({*train, *test})) == (32, 8, 40)
    assert test == list(map(id, dataset.split(0)[1].graphs)) != list(map(id, dataset.split(1)[1].graphs))


@pytest.mark.parametrize(("labels", "features"), [(True, 3), (False, 1)])
def test_a_local_folder_is_only_read(tmp_path, monkeypatch, labels, features):
    write_tu(tmp_path, labels=labels)
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setenv("PYG_BOUND_DATA", str(tmp_path))
    dataset = load_dataset("TOY")
    assert (len(dataset), dataset.num_features, dataset.num_classes) == (40, features, 2)
    assert sorted(tmp_path.rglob("*")) == before


def test_without_a_folder_pyg_downloads_to_the_cache(tmp_path, monkeypatch):
    def download(self):
        write_tu(tmp_path / "remote", "MUTAG").rename(self.raw_dir)

    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr(TUDataset, "download", download)
    assert len(load_dataset("MUTAG")) == 40
    assert (tmp_path / "pyg_bound" / "tu" / "MUTAG" / "raw").is_dir()


def test_a_misspelt_name_gets_its_nearest_match(tmp_path, monkeypatch):
    def download(self):
        raise FileNotFoundError

    write_tu(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr(TUDataset, "download", download)
    for name, root, meant in (
        ("toy", tmp_path, "TOY"),
        ("digit", tmp_path, "digits"),
        ("Mutagenicty", None, "Mutagenicity"),
    ):
        with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
            load_dataset(name, root)


@pytest.mark.parametrize("part", ["A", "graph_indicator", "graph_labels", "node_labels"])
@pytest.mark.parametrize(
    "damage", [lambda text: text[: text.rindex("\n", 0, -1)], lambda text: "name\n" + text, lambda _: ""]
)
def test_a_damaged_file_is_named(tmp_path, part, damage):
    path = write_tu(tmp_path) / f"TOY_{part}.txt"
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=path.name):
        load_dataset("TOY", tmp_path)


@pytest.mark.parametrize("resave", [str.rstrip, lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n"])
def test_files_as_editors_save_them_read_the_same(tmp_path, resave):
    raw = write_tu(tmp_path)
    expected = load_dataset("TOY", tmp_path).graphs
    for path in raw.iterdir():
        path.write_bytes(resave(path.read_text()).encode())
    for graph, other in zip(load_dataset("TOY", tmp_path).graphs, expected, strict=True):
        assert all(torch.equal(graph[key], other[key]) for key in ("x", "edge_index", "y"))
