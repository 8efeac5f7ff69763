"""TU datasets (Morris et al. 2020) through PyG, with nothing written beside the user's files."""

import re
import tempfile
from pathlib import Path

import platformdirs
import torch
from torch_geometric.data import Data
from torch_geometric.datasets import TUDataset

from pyg_bound.errors import unknown_name

#: Names that a misspelling is compared with. Any other TU name works too.
WELL_KNOWN = ("AIDS", "COLLAB", "DD", "ENZYMES", "IMDB-BINARY", "IMDB-MULTI", "MUTAG", "Mutagenicity", "NCI1")
WELL_KNOWN += ("NCI109", "PROTEINS", "PTC_MR", "REDDIT-BINARY")  # type: ignore[assignment]


class _LocalTU(TUDataset):
    """Reads ``raw`` in place and keeps what it processes in ``scratch``."""

    def __init__(self, raw: Path, name: str, scratch: str) -> None:
        self._raw = str(raw)
        super().__init__(scratch, name)

    @property
    def raw_dir(self) -> str:
        return self._raw

    @property
    def log(self) -> bool:
        return False

    @log.setter
    def log(self, value: bool) -> None:
        pass


def tu_graphs(name: str, root: Path | None) -> list[Data]:
    """The graphs in ``root/name/raw``, or without a root those that PyG downloads to the user's cache."""
    if root is None:
        return _with_features(_download(name))
    if not root.is_dir():
        raise ValueError(f"The data root {root} is not a folder.")
    raw = root / name / "raw"
    if not raw.is_dir():
        local = [path.parent.name for path in root.glob("*/raw")]
        raise ValueError(f"{unknown_name('dataset', name, ['digits', *local])} Looked for {raw}.")
    for part in ("A", "graph_indicator", "graph_labels"):
        if not (path := raw / f"{name}_{part}.txt").is_file():
            raise ValueError(f"{path} is missing.")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return _with_features(_LocalTU(raw, name, scratch))
        except (ValueError, RuntimeError, IndexError, AssertionError) as error:
            raise ValueError(f"The TU files in {raw} cannot be read: {error}") from error


def _download(name: str) -> TUDataset:
    misspelt = unknown_name("dataset", name, ["digits", *WELL_KNOWN])
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise misspelt
    try:
        return TUDataset(str(platformdirs.user_cache_path("pyg_bound") / "tu"), name)
    except Exception as error:  # fsspec raises whatever its transport does.
        hint = "" if name in WELL_KNOWN else f"{misspelt} "
        raise ValueError(
            f"{hint}Downloading {name!r} failed ({type(error).__name__}); --data-root reads a local copy."
        ) from error


def _with_features(dataset: TUDataset) -> list[Data]:
    graphs = list(dataset)
    for graph in graphs:
        if graph.x is None:
            # Degrees would leak the clean structure, so featureless nodes all look alike.
            graph.x = torch.ones(graph.num_nodes, 1)
    return graphs
