"""The calibration file: one safetensors file with a format version and a checksum."""

import hashlib
import json
import os
from pathlib import Path
from typing import TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from conformal_torch.core.atomic import replacing
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.state import Encoded, Storable, decode, encode

FORMAT = "conformal_torch"
FORMAT_VERSION = 1

StorableT = TypeVar("StorableT", bound=Storable)


def save(predictor: Storable, path: str | os.PathLike[str]) -> None:
    """Writes `predictor` atomically."""
    encoded = encode(predictor)
    if encoded.functions:
        raise ValueError(
            f"cannot save {', '.join(encoded.functions)}: it is a Python function, and a calibration file holds no "
            "code. Use a named or numeric setting, or keep the scores and call calibrate_scores later"
        )
    tree = json.dumps(encoded.tree)
    header = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "predictor": tree,
        "sha256": _checksum(tree, encoded.tensors),
    }
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(encoded.tensors, metadata=header))


def load(path: str | os.PathLike[str]) -> Predictor:
    """Reads a predictor that `save` wrote, onto the CPU. It gives the same results as the one that was saved.

    Raises `ValueError` for a file that is damaged, foreign or of a newer format. Nothing is unpickled.
    """
    return load_as(Predictor, path, "predictor")  # type: ignore[type-abstract]


def load_as(cls: type[StorableT], path: str | os.PathLike[str], name: str) -> StorableT:
    """Reads an object of the class `cls`, which messages call `name`."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no calibration file at {path}")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            _check_format(header, path)
            # Cloned, because the file is memory-mapped and may be overwritten while the predictor lives.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from error
    tree = header.get("predictor", "")
    if header.get("sha256") != _checksum(tree, tensors):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    try:
        predictor = decode(Encoded(json.loads(tree), tensors))
    except KeyError as error:
        raise ValueError(f"cannot load {path}: it lacks the entry {error}") from error
    except (TypeError, ValueError) as error:  # A setting that this release does not know is a TypeError.
        raise ValueError(f"cannot load {path}: {error}") from error
    if not isinstance(predictor, cls):
        raise ValueError(f"cannot load {path}: it holds a {type(predictor).__name__}, not a {name}")
    return predictor


def _check_format(header: dict[str, str], path: str | os.PathLike[str]) -> None:
    version = header.get("format_version", "")
    if header.get("format") != FORMAT or not version.isdecimal() or int(version) < 1:
        raise ValueError(f"{path} is not a conformal_torch calibration file, or its header is damaged")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has the newer format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade conformal_torch"
        )


def _checksum(tree: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(tree.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
