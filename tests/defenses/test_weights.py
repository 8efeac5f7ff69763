import copy
import errno
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch_geometric.nn import BatchNorm, Linear

from pyg_bound.defenses import load_weights, save_weights


def net(seed=0, classes=2):
    """PyG's BatchNorm has a child named ``module``, as a data-parallel wrapper does."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 8), BatchNorm(8), nn.Linear(8, classes))


def same(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(one.dtype == other.dtype and torch.equal(one, other) for one, other in pairs)


def torch_save(model, path):
    torch.save(model.state_dict(), path)


def compiled(model):
    return torch.compile(model, backend="eager")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mine.weights"


@pytest.mark.parametrize("save", [save_weights, torch_save])
def test_one_flipped_bit_fails_the_checksum(path, save):
    save(model := net(), path)
    content = bytearray(path.read_bytes())
    content[content.index(model[0].weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"mine\.weights is damaged.*checksum.*again"):
        load_weights(net(), path)


@pytest.mark.parametrize("save", [save_weights, torch_save])
@pytest.mark.parametrize("end", [0, 5, 100, -1])
def test_a_cut_file_is_named(path, save, end):
    save(net(), path)
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(ValueError, match=r"mine\.weights.*cut short.*again"):
        load_weights(net(), path)


def test_files_without_a_checksum_still_load(path):
    state = net().state_dict()
    safetensors.torch.save_file(state, path, {"pyg_bound_format": "1"})
    assert same(load_weights(net(1), path), net())
    torch.save(state, path, _use_new_zipfile_serialization=False)
    assert same(load_weights(net(1), path), net())
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert same(load_weights(net(1), path), net())


@pytest.mark.parametrize("save", [save_weights, torch_save])
@pytest.mark.parametrize(
    "wrap",
    [
        compiled,
        lambda model: nn.ModuleDict({"module": model}),
        lambda model: compiled(nn.ModuleDict({"module": model})),
        lambda model: nn.Sequential(compiled(model[0]), *model[1:]),
    ],
    ids=["compiled", "parallel", "both", "layer"],
)
def test_wrappers_are_ignored_on_either_side(path, save, wrap):
    save(wrap(net()), path)
    assert same(load_weights(net(1), path), net())
    save(net(), path)
    assert same(load_weights(wrap(net(1)), path), net())


def test_keys_that_differ_only_in_a_wrappers_name_stay_apart(path):
    def nested():
        model = nn.Linear(2, 2)
        model.module = nn.Linear(2, 2)
        return model

    save_weights(model := nested(), path)
    assert same(load_weights(nested(), path), model)
    with pytest.raises(ValueError, match="does not fit"):
        load_weights(nn.Linear(2, 2), path)


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "model"])
def test_a_training_checkpoint_loads(path, key):
    torch.save({key: net().state_dict(), "epoch": 3}, path)
    assert same(load_weights(net(1), path), net())


@pytest.mark.parametrize("content", [{1: torch.ones(1)}, [torch.ones(1)], {"epoch": 3}])
def test_other_content_is_named(path, content):
    torch.save(content, path)
    with pytest.raises(ValueError, match=r"mine\.weights does not hold a state dict"):
        load_weights(net(), path)


def test_a_failed_load_leaves_the_model_as_it_was(path):
    save_weights(net(classes=3).double(), path)
    with pytest.raises(ValueError, match=r"mine\.weights does not fit"):
        load_weights(model := net(1), path)
    assert same(model, net(1))


@pytest.mark.parametrize("lazy", [lambda: Linear(-1, 8), lambda: nn.LazyLinear(8)], ids=["pyg", "torch"])
def test_a_lazy_layer_is_filled_only_by_a_load_that_succeeds(path, lazy):
    model = nn.Sequential(lazy(), *net(1)[1:])
    save_weights(net(classes=3), path)
    with pytest.raises(ValueError, match="does not fit"):
        load_weights(model, path)
    assert nn.parameter.is_lazy(model[0].weight)
    save_weights(net(), path)
    assert same(load_weights(model, path), net())


def test_the_model_is_widened_only_to_avoid_rounding(path):
    save_weights(wide := net().double(), path)
    assert same(load_weights(net(1), path), wide)
    (mixed := net()).register_buffer("scale", torch.ones(1, dtype=torch.float64))
    save_weights(mixed, path)
    assert same(load_weights(copy.deepcopy(mixed), path), mixed)


def test_a_small_file_cannot_unpack_to_a_huge_one(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(10**6))
    with pytest.raises(ValueError, match=r"mine\.weights.*10 times its size"):
        load_weights(net(), path)


def test_a_full_disk_keeps_the_earlier_file(path, monkeypatch):
    def full(self, content):
        self.write_text("")
        raise OSError(errno.ENOSPC, "No space left")

    save_weights(net(), path)
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(OSError, match=r"No space left.*mine\.weights"):
        save_weights(net(1), path)
    assert list(path.parent.iterdir()) == [path]
    assert same(load_weights(net(2), path), net())
