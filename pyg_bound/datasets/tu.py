"""TU datasets (Morris et al. 2020) through PyG, with nothing written beside the user's files."""

import re
import tempfile
import warnings
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import numpy as np
import platformdirs
import torch
from torch_geometric.data import Data
from torch_geometric.datasets import TUDataset

from pyg_bound.errors import unknown_name

#: Names that a misspelling is compared with. Any other TU name works too.
WELL_KNOWN = ("AIDS", "COLLAB", "DD", "ENZYMES", "IMDB-BINARY", "MUTAG", "Mutagenicity", "NCI1", "NCI109", "PROTEINS")
_REQUIRED = ("A", "graph_indicator", "graph_labels")
_OPTIONAL = ("node_labels", "edge_labels")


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
    lines = {part: _read_lines(path) for part, path in paths.items() if part in _REQUIRED or path.exists()}
    _require_consistent({part: _table(lines[part], paths[part]) for part in lines}, paths)
    # PyG drops a last line that has no line end, so it reads a clean copy.
    with tempfile.TemporaryDirectory() as scratch, redirect_stderr(StringIO()):
        (copy := Path(scratch, name, "raw")).mkdir(parents=True)
        for part in lines:
            (copy / paths[part].name).write_text("\n".join(lines[part]) + "\n")
        graphs = list(TUDataset(scratch, name))
    for graph in graphs:
        if graph.x is None or not graph.x.size(1):
            # Degrees would leak the clean structure, so featureless nodes all look alike.
            graph.x = torch.ones(graph.num_nodes, 1)
    return graphs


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


def _read_lines(path: Path) -> list[str]:
    try:
        return [line for line in map(str.strip, path.read_text("utf-8-sig").splitlines()) if line]
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error


def _table(lines: list[str], path: Path) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="error"):
            return np.loadtxt(lines, dtype=np.int64, delimiter=",", ndmin=2, comments=None)
    except (ValueError, UserWarning) as error:
        raise ValueError(f"{path} is not rows of whole numbers with commas between: {error}") from error


def _require_consistent(tables: dict[str, np.ndarray], paths: dict[str, Path]) -> None:
    """PyG would read files that disagree as other graphs, or fail far from the cause."""
    edges, owner = tables["A"] - 1, tables["graph_indicator"][:, 0]
    if owner[0] != 1 or not np.isin(np.diff(owner), (0, 1)).all():
        raise ValueError(f"{paths['graph_indicator']} must number the graphs 1, 2, … in order.")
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
