"""Weights on disk. Nothing here runs code from a file."""

import copy
import hashlib
import json
import os
import re
import tempfile
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from pyg_bound.bounds.self_certified import Draw
from pyg_bound.tally import self_certificate
from pyg_bound.threat import Threat

FORMAT_VERSION = 1
#: How many times its size a checkpoint may unpack to. torch.save does not compress at all.
MAX_EXPANSION = 10
_DAMAGED = "is damaged: its content does not match its checksum. Copy or save it again"
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")


def save_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a safetensors file with a checksum, and with the model's self-certificate if it has one."""
    target = Path(path).resolve()
    try:
        # A write that fails must not cost the weights that were there.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
            (partial := Path(scratch, target.name)).write_bytes(serialised(model, checksum=True))
            partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def serialised(model: nn.Module, checksum: bool) -> bytes:
    """A file that is named by its hash needs no checksum."""
    metadata = {"pyg_bound_format": str(FORMAT_VERSION)}
    if (draw := self_certificate(model)) is not None:
        metadata["self_certificate"] = json.dumps(asdict(draw))
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
    if checksum:
        metadata["sha256"] = _checksum(tensors, metadata)
    return _with_sorted_header(save(tensors, metadata))


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    digest = hashlib.sha256(metadata.get("self_certificate", "").encode())
    for name in sorted(tensors):
        digest.update(
            f"{name}{tensors[name].dtype}".encode() + tensors[name].reshape(-1).view(torch.uint8).numpy().tobytes()
        )
    return digest.hexdigest()


def _with_sorted_header(content: bytes) -> bytes:
    """safetensors writes its metadata in a random order, and equal weights must have one hash."""
    size = int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8 : 8 + size]), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return content[:8] + header.encode().ljust(size) + content[8 + size :]


def load_weights(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Fills ``model`` from a safetensors file, or from a state dict that ``torch.save`` wrote, and returns it.

    After an error the model is as it was.
    """
    tensors, metadata = _read(path)
    draw = None
    try:
        if "self_certificate" in metadata:
            fields = json.loads(metadata["self_certificate"])
            draw = Draw(**{**fields, "threat": Threat(**fields["threat"])})
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"{path} has a damaged self-certificate: {error!r}") from error
    own = model.state_dict()
    tensors = _renamed(tensors, list(own))
    before = {name: value.clone() for name, value in own.items() if not nn.parameter.is_lazy(value)}
    try:
        if len(before) < len(own):
            # A lazy layer cannot be made lazy again.
            copy.deepcopy(model).load_state_dict(tensors)
        model.load_state_dict(tensors)
    except RuntimeError as error:
        model.load_state_dict(before, strict=False)
        raise ValueError(f"{path} does not fit the model: {error}") from error
    if any(value.dtype == torch.float64 != own.get(name, value).dtype for name, value in tensors.items()):
        # Rounding the weights would certify another model than the stored one.
        model.double().load_state_dict(tensors)
    if draw is not None:
        model.self_certificate = draw  # type: ignore[assignment]
    return model


def _renamed(tensors: dict[str, Tensor], wanted: list[str]) -> dict[str, Tensor]:
    """Compiling a model or a layer, or making it data-parallel, puts the wrapper's name into its keys."""
    stored, own = (
        {re.sub(r"(?<![^.])(module|_orig_mod)\.", "", name): name for name in names} for names in (tensors, wanted)
    )
    if stored.keys() != own.keys() or not len(tensors) == len(stored) == len(wanted):
        return tensors
    return {own[bare]: tensors[name] for bare, name in stored.items()}


def _archive_fault(path: str | os.PathLike[str]) -> str | None:
    """torch.load tests neither the sizes nor the checksums in its zip file."""
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_EXPANSION * os.path.getsize(path):
            return f"is damaged, or unpacks to more than {MAX_EXPANSION} times its size. Use what torch.save wrote"
        # torch.save can be told to leave the checksums at 0.
        if any(part.CRC for part in archive.infolist()) and archive.testzip() is not None:
            return _DAMAGED
    return None


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    with open(path, "rb") as file:
        start = file.read(9)
    metadata: dict[str, str] = {}
    tensors: Any = None
    fault = None
    try:
        if start[8:] == b"{":
            with safe_open(path, "pt") as stored:
                tensors, metadata = load_file(path), stored.metadata() or {}
        elif not (start.startswith(b"PK\3\4") and (fault := _archive_fault(path))):
            tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise ValueError(
            f"{path} is neither a safetensors file nor a plain state dict ({type(error).__name__}). If it is cut short "
            "or damaged, copy it again; if it holds a whole model or other objects, save model.state_dict() alone"
        ) from error
    if fault:
        raise ValueError(f"{path} {fault}")
    if metadata.get("pyg_bound_format", "1") != str(FORMAT_VERSION):
        raise ValueError(f"{path} has format {metadata['pyg_bound_format']}, which needs a later pyg_bound")
    if {"pyg_bound_format", "sha256"} <= metadata.keys() and metadata["sha256"] != _checksum(tensors, metadata):
        raise ValueError(f"{path} {_DAMAGED}")
    if isinstance(tensors, dict):
        tensors = next((tensors[key] for key in _CHECKPOINT_KEYS if isinstance(tensors.get(key), dict)), tensors)
    if not isinstance(tensors, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in tensors.items()):
        raise ValueError(f"{path} does not hold a state dict, alone or under one of the keys {_CHECKPOINT_KEYS}")
    return tensors, metadata
