"""Weights on disk. Nothing here runs code from a file."""

import hashlib
import json
import os
import re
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


def save_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a safetensors file with a checksum, and with the model's self-certificate if it has one."""
    Path(path).write_bytes(serialised(model, checksum=True))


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
    # A checkpoint of a compiled or data-parallel model has the wrappers' names before every key.
    bare = {re.sub(r"^((module|_orig_mod)\.)+", "", name): value for name, value in tensors.items()}
    tensors = bare if bare.keys() == model.state_dict().keys() else tensors
    before = {name: value.clone() for name, value in model.state_dict().items() if not nn.parameter.is_lazy(value)}
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        model.load_state_dict(before, strict=False)
        raise ValueError(f"{path} does not fit the model: {error}") from error
    if any(value.dtype == torch.float64 for value in tensors.values()):
        # Rounding the weights would certify another model than the stored one.
        model.double().load_state_dict(tensors)
    if draw is not None:
        model.self_certificate = draw  # type: ignore[assignment]
    return model


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    with open(path, "rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    metadata: dict[str, str] = {}
    tensors: Any
    try:
        if is_safetensors:
            with safe_open(path, "pt") as stored:
                tensors, metadata = load_file(path), stored.metadata() or {}
        else:
            tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise ValueError(
            f"{path} is neither a safetensors file nor a plain state dict ({type(error).__name__}); "
            "it may be cut short, or hold a whole model where model.state_dict() is needed"
        ) from error
    if metadata.get("pyg_bound_format", "1") != str(FORMAT_VERSION):
        raise ValueError(f"{path} has format {metadata['pyg_bound_format']}, which needs a later pyg_bound")
    if {"pyg_bound_format", "sha256"} <= metadata.keys() and metadata["sha256"] != _checksum(tensors, metadata):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    if isinstance(tensors, dict):
        tensors = next((tensors[key] for key in ("state_dict", "model_state_dict") if key in tensors), tensors)
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise ValueError(f"{path} does not hold a state dict")
    return tensors, metadata
