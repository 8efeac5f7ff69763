"""A named list of labelled graphs, and its random split."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch_geometric.data import Data

from pyg_bound.datasets.digits import digit_graphs
from pyg_bound.datasets.tu import tu_graphs


@dataclass(frozen=True)
class Dataset:
    name: str
    graphs: list[Data]
    num_features: int
    num_classes: int

    def __len__(self) -> int:
        return len(self.graphs)

    def split(self, seed: int = 0, share: float = 0.2) -> tuple["Dataset", "Dataset"]:
        """The rest, and a random ``share`` held out. It is not stratified: the bounds need independent draws."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed)).tolist()
        cut = int(len(self) * (1 - share))
        if not 0 < cut < len(self):
            raise ValueError(f"{self.name} has too few graphs ({len(self)}) to hold out a share of {share}")
        kept, held_out = ([self.graphs[index] for index in part] for part in (order[:cut], order[cut:]))
        return replace(self, graphs=kept), replace(self, graphs=held_out)


def load_dataset(name: str = "digits", root: str | os.PathLike[str] | None = None) -> Dataset:
    """``digits``, or a TU dataset.

    Args:
        root: A folder of ``NAME/raw/``, which is only read. The default is ``$PYG_BOUND_DATA``, and
            without that the dataset is downloaded.
    """
    root = root or os.environ.get("PYG_BOUND_DATA")
    graphs = digit_graphs() if name == "digits" else tu_graphs(name, Path(root) if root else None)
    return Dataset(name, graphs, graphs[0].num_features, 1 + int(torch.cat([graph.y for graph in graphs]).max()))
