"""TU datasets (Morris et al. 2020), as the graphs that PyG's ``TUDataset`` gives, with nothing written beside them."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, cumsum, remove_self_loops

from pyg_bound.datasets.cache import downloaded, verified
from pyg_bound.errors import unknown_name

_REQUIRED = ("A", "graph_indicator", "graph_labels")
_OPTIONAL = ("node_labels", "edge_labels")
#: Numbers in the one-hot features of a whole dataset: 4 GB.
MAX_ONE_HOT = 2**30
#: One-hot columns beyond one for each row. Without this, one mistyped label in a tiny file takes gigabytes.
MAX_SPARE_COLUMNS = 1_000


def tu_graphs(name: str, root: Path | None) -> list[Data]:
    """The graphs in ``root/name/raw``, or without a root those that PyG downloads to the user's cache."""
    if root is None:
        paths = _paths(raw := downloaded(name), name)
        try:
            return _graphs(paths, known_whole=verified(raw, list(paths.values())))
        except ValueError as error:
            raise ValueError(f"{error} To download the dataset again, delete {raw.parent}.") from error
    if not root.is_dir():
        raise ValueError(f"The data root {root} is not a folder.")
    raw = root / name / "raw"
    if not raw.is_dir():
        local = [path.parent.name for path in root.glob("*/raw")]
        raise ValueError(f"{unknown_name('dataset', name, ['digits', *local])} Looked for {raw}.")
    return _graphs(_paths(raw, name), known_whole=False)


def _paths(raw: Path, name: str) -> dict[str, Path]:
    return {part: raw / f"{name}_{part}.txt" for part in _REQUIRED + _OPTIONAL}


def _graphs(paths: dict[str, Path], known_whole: bool) -> list[Data]:
    tables = {part: _read_table(path) for part, path in paths.items() if part in _REQUIRED or path.exists()}
    _require_consistent(tables, paths)
    if not known_whole and "edge_labels" not in tables:
        _require_last_edges(tables["A"], len(tables["graph_indicator"]), paths["A"])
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
    widths = np.ptp(labels.astype(float), axis=0) + 1
    widest = min(len(labels) + MAX_SPARE_COLUMNS, MAX_ONE_HOT // len(labels))
    need = f"{path} has labels from {labels.min()} to {labels.max()}, which need {widths.sum():,.0f} one-hot columns"
    if widths.sum() > widest:
        raise ValueError(
            f"{need}; the limit for {len(labels):,} rows is {widest:,}. Mend a mistyped label, or renumber them from 0."
        )
    try:
        encoded = np.zeros((len(labels), int(widths.sum())), np.float32)
    except MemoryError as error:
        raise ValueError(f"{need}, and {len(labels):,} such rows do not fit in memory.") from error
    np.put_along_axis(encoded, labels - labels.min(0) + (widths.cumsum() - widths).astype(int), 1, axis=1)
    return torch.from_numpy(encoded)


def _read_table(path: Path) -> np.ndarray:
    last = 0, ""

    def lines() -> Iterator[str]:
        """numpy's own row numbers skip blank lines, and start from 0 or 1."""
        nonlocal last
        with path.open(encoding="utf-8-sig") as file:
            for last in enumerate(map(str.strip, file), 1):
                yield last[1]

    try:
        with warnings.catch_warnings(action="error"):
            return np.loadtxt(lines(), dtype=np.int64, delimiter=",", ndmin=2, comments=None)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is damaged, or is not UTF-8 text. Copy it again, or save it as UTF-8.") from error
    except UserWarning as error:
        raise ValueError(f"{path} is empty. Copy it again.") from error
    except (ValueError, DeprecationWarning) as error:
        raise ValueError(
            f"{path}, line {last[0]}, is {last[1][:60]!a}. Every line must hold equally many whole numbers in plain "
            "digits, with commas between, and nothing else. Mend it, or copy the file again."
        ) from error


def _require_last_edges(edges: np.ndarray, num_nodes: int, path: Path) -> None:
    """No other file counts the edges, so a cut between two of them shows only as a long run of nodes with none."""
    *runs, tail = np.diff(np.unique(edges[:, 0]), prepend=0, append=num_nodes + 1) - 1
    if tail > max(runs):
        raise ValueError(
            f"{path} looks cut short: it gives the last {tail:,} of {num_nodes:,} nodes no edges. Copy it again, or if "
            f"they have none, end it with the line '{num_nodes}, {num_nodes}', which adds no edge."
        )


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
            f"{paths['A']} has a row that is not two nodes of one graph of {paths['graph_indicator'].name}. "
            "Nodes count from 1. Is one of the two files cut short?"
        )
    if not np.array_equal(np.unique(edges @ [len(owner), 1]), np.unique(edges @ [1, len(owner)])):
        raise ValueError(f"{paths['A']} does not list every edge in both directions. Is it cut short?")
