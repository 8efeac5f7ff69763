"""TU datasets (Morris et al. 2020), as the graphs that PyG's ``TUDataset`` gives, with nothing written beside them."""

import re
import warnings
from pathlib import Path

import numpy as np
import platformdirs
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.datasets import TUDataset
from torch_geometric.utils import coalesce, cumsum, one_hot, remove_self_loops

from pyg_bound.errors import unknown_name

#: Names that a misspelling is compared with. Any other TU name works too.
WELL_KNOWN = ("AIDS", "COLLAB", "DD", "ENZYMES", "IMDB-BINARY", "MUTAG", "Mutagenicity", "NCI1", "NCI109", "PROTEINS")
_REQUIRED = ("A", "graph_indicator", "graph_labels")
_OPTIONAL = ("node_labels", "edge_labels")
#: Numbers in the one-hot features of a whole dataset: 4 GB.
MAX_ONE_HOT = 2**30


def tu_graphs(name: str, root: Path | None) -> list[Data]:
    """The graphs in ``root/name/raw``, or without a root those that PyG downloads to the user's cache."""
    root = root or _download(name)
    if not root.is_dir():
        raise ValueError(f"The data root {root} is not a folder.")
    raw = root / name / "raw"
    if not raw.is_dir():
        local = [path.parent.name for path in root.glob("*/raw")]
        raise ValueError(f"{unknown_name('dataset', name, ['digits', *local])} Looked for {raw}.")
    paths = {part: raw / f"{name}_{part}.txt" for part in _REQUIRED + _OPTIONAL}
    tables = {part: _read_table(path) for part, path in paths.items() if part in _REQUIRED or path.exists()}
    _require_consistent(tables, paths)
    owner = torch.from_numpy(tables["graph_indicator"][:, 0] - 1)
    x, attrs = (_one_hot(tables[part], paths[part]) if part in tables else None for part in _OPTIONAL)
    # Degrees would leak the clean structure, so featureless nodes all look alike.
    x = torch.ones(len(owner), 1, dtype=torch.float32) if x is None else x
    edges, attrs = coalesce(*remove_self_loops(torch.from_numpy(tables["A"].T - 1), attrs), len(owner))
    sizes, edge_owner = owner.bincount(), owner[edges[0]]
    counts = edge_owner.bincount(minlength=len(sizes)).tolist()
    columns = zip(
        x.split(sizes.tolist()),
        (edges - cumsum(sizes)[edge_owner]).split(counts, 1),
        [None] * len(sizes) if attrs is None else attrs.split(counts),
        torch.from_numpy(tables["graph_labels"]).unique(return_inverse=True)[1],
        strict=True,
    )
    return [Data(x, edge_index.contiguous(), edge_attr, y) for x, edge_index, edge_attr, y in columns]


def _one_hot(labels: np.ndarray, path: Path) -> Tensor:
    """Each column, counted from its least value, as PyG encodes it."""
    width = sum(int(column.max()) - int(column.min()) + 1 for column in labels.T)
    if len(labels) * width > MAX_ONE_HOT:
        raise ValueError(
            f"{path} has labels from {labels.min()} to {labels.max()}, whose one-hot rows would hold more than "
            f"{MAX_ONE_HOT:,} numbers. Is one mistyped?"
        )
    return torch.cat([one_hot(torch.from_numpy(column - column.min()), dtype=torch.float32) for column in labels.T], 1)


def _download(name: str) -> Path:
    root = platformdirs.user_cache_path("pyg_bound") / "tu"
    misspelt = unknown_name("dataset", name, ["digits", *WELL_KNOWN])
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise misspelt
    try:
        if not (root / name / "raw" / f"{name}_A.txt").exists():
            TUDataset(str(root), name)
    except Exception as error:  # fsspec raises whatever its transport does.
        cause = f"Downloading {name!r} failed ({type(error).__name__}); --data-root reads a local copy."
        raise ValueError(cause if name in WELL_KNOWN else f"{misspelt} {cause}") from error
    return root


def _read_table(path: Path) -> np.ndarray:
    try:
        lines = filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines()))
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    try:
        with warnings.catch_warnings(action="error"):
            return np.loadtxt(lines, dtype=np.int64, delimiter=",", ndmin=2, comments=None)
    except (ValueError, UserWarning) as error:
        raise ValueError(f"{path} is not rows of whole numbers with commas between: {error}") from error


def _require_consistent(tables: dict[str, np.ndarray], paths: dict[str, Path]) -> None:
    """Files that disagree would be read as other graphs, or fail far from the cause."""
    edges, owner = tables["A"] - 1, tables["graph_indicator"][:, 0]
    if owner[0] != 1 or not np.isin(np.diff(owner), (0, 1)).all():
        raise ValueError(f"{paths['graph_indicator']} must number the graphs 1, 2, … in order.")
    for part in ("graph_indicator", "graph_labels"):
        if tables[part].shape[1] != 1:
            raise ValueError(f"{paths[part]} must have one number in each row.")
    counts = {"graph_labels": owner[-1], "node_labels": len(owner), "edge_labels": len(edges)}
    for part, count in counts.items():
        if part in tables and len(tables[part]) != count:
            other = paths["A" if part == "edge_labels" else "graph_indicator"].name
            raise ValueError(
                f"{paths[part]} has {len(tables[part])} rows, but {other} implies {count}. Is one cut short?"
            )
    if edges.shape[1] != 2 or edges.min() < 0 or edges.max() >= len(owner) or np.diff(owner[edges]).any():
        raise ValueError(
            f"{paths['A']} has a row that is not two nodes of one graph of {paths['graph_indicator'].name}."
        )
    if not np.array_equal(np.unique(edges @ [len(owner), 1]), np.unique(edges @ [1, len(owner)])):
        raise ValueError(f"{paths['A']} does not list every edge in both directions. Is it cut short?")
