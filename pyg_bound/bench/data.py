"""A dataset as a few flat tensors: to fingerprint it, and to send it to workers."""

import hashlib
from dataclasses import dataclass

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch_geometric.data import Data

from pyg_bound.datasets import Dataset

_SHAPES = ".shapes"


def _flattened(dataset: Dataset) -> dict[str, Tensor]:
    tensors = {}
    for key, first in dataset.graphs[0].items():
        if isinstance(first, Tensor) or key == "y":
            try:
                values = [torch.as_tensor(graph[key]) for graph in dataset.graphs]
                tensors[key + _SHAPES] = torch.tensor([value.shape for value in values], dtype=torch.long)
            except (KeyError, ValueError) as error:
                raise ValueError(f"The graphs of {dataset.name} do not all have a {key} of the same rank.") from error
            tensors[key] = torch.cat([value.flatten() for value in values]).detach().cpu()
    return tensors


def _digest(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()


def fingerprint(dataset: Dataset) -> str:
    """The SHA-256 of every graph's tensors, in order."""
    return _digest(_flattened(dataset))


@dataclass(frozen=True)
class Packed:
    """Pickling the graphs themselves is slow, and copies the whole dataset for each graph that is a view of it."""

    name: str
    fingerprint: str
    num_features: int
    num_classes: int
    content: bytes

    @staticmethod
    def of(dataset: Dataset) -> "Packed":
        tensors = _flattened(dataset)
        return Packed(dataset.name, _digest(tensors), dataset.num_features, dataset.num_classes, save(tensors))

    def unpack(self) -> Dataset:
        tensors, columns = load(self.content), {}
        for key in (key for key in tensors if key + _SHAPES in tensors):
            shapes = tensors[key + _SHAPES]
            pieces = tensors[key].split(shapes.prod(1).tolist())
            columns[key] = [piece.view(shape) for piece, shape in zip(pieces, shapes.tolist(), strict=True)]
        graphs = [Data(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
        return Dataset(self.name, graphs, self.num_features, self.num_classes)
