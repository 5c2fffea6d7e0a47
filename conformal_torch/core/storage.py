"""The calibration file: one safetensors file with a format version and a checksum."""

import hashlib
import json
import os
import re
import warnings
from pathlib import Path
from typing import TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from conformal_torch.core.atomic import refuse_to_replace, replacing
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.state import Encoded, Storable, decode, encode

FILE_NAME = "conformal.safetensors"
FORMAT = "conformal_torch"
FORMAT_VERSION = 2
"""Version 2 adds entries that version 1 reads as absent, and may keep a long tree in a tensor."""

_LONGEST_TREE_IN_HEADER = 40_000_000  # A header holds 100 MB, and escaping can double the tree.
_TREE = "/tree"
_OWN_HEADER = re.compile(rb'"format":"conformal_torch"|"predictor":"\{\\"kind')

StorableT = TypeVar("StorableT", bound=Storable)


def save(predictor: Storable, path: str | os.PathLike[str], *, store_rows: bool = False, force: bool = False) -> None:
    """Writes `predictor` atomically."""
    encoded = encode(predictor)
    if encoded.functions:
        raise ValueError(
            f"cannot save {', '.join(encoded.functions)}: it is a Python function, and a calibration file holds no "
            "code. Use a named or numeric setting, or keep the scores and call calibrate_scores later"
        )
    if encoded.holder_of_rows and not store_rows:
        raise ValueError(rows_need_consent(encoded.holder_of_rows))
    if not force:
        refuse_to_replace(path, is_calibration_file, "a calibration file")
    tree, tensors = json.dumps(encoded.tree), encoded.tensors
    header = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "sha256": _checksum(tree, tensors)}
    if len(tree) > _LONGEST_TREE_IN_HEADER:
        tensors = tensors | {_TREE: torch.frombuffer(bytearray(tree.encode()), dtype=torch.uint8)}
    else:
        header["predictor"] = tree
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata=header))


def rows_need_consent(holder: str) -> str:
    """Words the refusal to store the score `holder`, which keeps raw rows."""
    return (
        f"{holder} keeps the features and errors of every fitting row, so whoever gets its file or checkpoint "
        "can read them. Allow that with store_rows=True (--store-rows), or use a score that keeps none, such as "
        "AutoScore (--score auto)"
    )


def is_calibration_file(path: Path) -> bool:
    """Says whether `path` begins as a calibration file does. A damaged one counts, so that it can be replaced."""
    with path.open("rb") as file:
        start = file.read(4096)
    return start[8:].startswith(b'{"__metadata__"') and _OWN_HEADER.search(start) is not None


def load(path: str | os.PathLike[str]) -> Predictor:
    """Reads a predictor that `save` wrote, onto the CPU. It gives the same results as the one that was saved.

    `path` is the file, or the model folder that holds it. A file that is damaged, foreign or of a newer format raises
    `ValueError`. Nothing is unpickled.
    """
    return load_as(Predictor, path, "predictor")  # type: ignore[type-abstract]


def load_as(cls: type[StorableT], path: str | os.PathLike[str], name: str) -> StorableT:
    """Reads an object of the class `cls`, which messages call `name`."""
    path = Path(path, FILE_NAME) if Path(path).is_dir() else path
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no calibration file at {path}")
    try:
        with torch.device("cpu"), safetensors.safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            _check_format(header, path)
            # Cloned, because the file is memory-mapped and may be overwritten while the predictor lives.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from error
    tree = header.get("predictor", "")
    if _TREE in tensors:
        tree = tensors.pop(_TREE).flatten().view(torch.uint8).numpy().tobytes().decode(errors="replace")
    if header.get("sha256") != _checksum(tree, tensors):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    try:
        predictor = decode(Encoded(json.loads(tree), tensors), from_file=True)
        if isinstance(predictor, Predictor):
            _try_out(predictor)
    except KeyError as error:
        raise ValueError(f"cannot load {path}: it lacks the entry {error}") from error
    except (TypeError, ValueError) as error:  # A setting that this release does not know is a TypeError.
        raise ValueError(f"cannot load {path}: {error}") from error
    except (AttributeError, ArithmeticError, IndexError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: an entry has the wrong type or shape ({error})") from error
    if not isinstance(predictor, cls):
        raise ValueError(f"cannot load {path}: it holds a {type(predictor).__name__}, not a {name}")
    return predictor


def _try_out(predictor: Predictor) -> None:
    """A checksum shows no damage, but another program may have written the file. Its faults must show now."""
    if not isinstance(predictor.metadata, dict) or not isinstance(predictor.fingerprint, list | None):
        raise ValueError("its metadata or its fingerprint has the wrong type")
    with warnings.catch_warnings(action="ignore"):  # Too few rows are for the caller's own call to report.
        repr(predictor), predictor.description, predictor.threshold()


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
