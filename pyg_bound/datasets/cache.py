"""The user's cache of TU datasets, which PyG downloads."""

import hashlib
import re
import shutil
import tempfile
from pathlib import Path

import platformdirs
from torch_geometric.datasets import TUDataset

from pyg_bound.errors import unknown_name

#: Names that a misspelling is compared with. Any other TU name works too.
WELL_KNOWN = ("AIDS", "COLLAB", "DD", "ENZYMES", "IMDB-BINARY", "MUTAG", "Mutagenicity", "NCI1", "NCI109", "PROTEINS")
_CHECKSUMS = "SHA256SUMS"


def downloaded(name: str) -> Path:
    """The dataset's ``raw`` folder. It appears whole or not at all: without its labels it would still read."""
    misspelt = unknown_name("dataset", name, ["digits", *WELL_KNOWN])
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise misspelt
    root = platformdirs.user_cache_path("pyg_bound") / "tu"
    raw = root / name / "raw"
    if (raw / f"{name}_A.txt").exists():
        return raw
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root, prefix=".") as scratch:
        try:
            fresh = Path(TUDataset(scratch, name).raw_dir)
        except Exception as error:  # fsspec raises whatever its transport does.
            cause = f"Downloading {name!r} failed ({type(error).__name__}); --data-root reads a local copy."
            raise ValueError(cause if name in WELL_KNOWN else f"{misspelt} {cause}") from error
        (fresh / _CHECKSUMS).write_text("".join(f"{_sha256(path)}  {path.name}\n" for path in fresh.glob("*.txt")))
        # Another process may have finished meanwhile.
        if not (raw / f"{name}_A.txt").exists():
            shutil.rmtree(raw, ignore_errors=True)
            raw.parent.mkdir(exist_ok=True)
            fresh.rename(raw)
    return raw


def verified(raw: Path, paths: list[Path]) -> bool:
    """Whether the download has checksums, which an older one lacks. Raises if one of ``paths`` has changed."""
    if not (record := raw / _CHECKSUMS).exists():
        return False
    sums = {line[66:]: line[:64] for line in record.read_text(errors="replace").splitlines()}
    for path in paths:
        if sums.get(path.name) != (_sha256(path) if path.exists() else None):
            raise ValueError(f"{path} is missing, or does not match its checksum in {record.name}.")
    return True


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
