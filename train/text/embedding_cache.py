"""Keeps a frozen encoder's outputs on disk, so that each text is encoded once."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from conformal_torch.core.atomic import replacing

Tokens = list[int]

_TEXTS_PER_PIECE = 1000
_TOKENS_PER_BATCH = 1024


def cached_embeddings(texts: Sequence[Tokens], encode: Callable[[list[Tokens]], Tensor], folder: Path) -> Tensor:
    """`encode` of each tokenised text, as `[B, ...]` on the CPU. `folder` must belong to one encoder.

    Entries are found by their tokens, so they outlive a change of file, order or split. They are written in pieces,
    so an interrupted run loses one piece at most.
    """
    folder.mkdir(parents=True, exist_ok=True)
    keys = [hashlib.sha256(np.asarray(text, dtype="<i8").tobytes()).digest() for text in texts]
    found = _read_pieces(folder, set(keys))
    missing = [(key, text) for key, text in dict(zip(keys, texts, strict=True)).items() if key not in found]
    with tqdm(total=len(missing), desc="Encoding", unit=" texts", disable=None if missing else True) as progress:
        for start in range(0, len(missing), _TEXTS_PER_PIECE):
            # Sorted by length, so that little of a batch is padding.
            piece = sorted(missing[start : start + _TEXTS_PER_PIECE], key=lambda entry: len(entry[1]))
            step = max(1, _TOKENS_PER_BATCH // len(piece[-1][1]))
            batches = []
            for first in range(0, len(piece), step):
                batches.append(encode([text for _, text in piece[first : first + step]]).cpu())
                progress.update(len(batches[-1]))
            piece_keys, embeddings = [key for key, _ in piece], torch.cat(batches)
            _write_piece(folder, piece_keys, embeddings)
            found.update(zip(piece_keys, embeddings, strict=True))
    return torch.stack([found[key] for key in keys])


def _read_pieces(folder: Path, wanted: set[bytes]) -> dict[bytes, Tensor]:
    found: dict[bytes, Tensor] = {}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            piece = safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise ValueError(f"the cached embeddings in {path} are damaged: delete that file") from error
        entries = zip(map(bytes, piece["keys"].numpy()), piece["embeddings"], strict=True)
        found.update(entry for entry in entries if entry[0] in wanted)
    return found


def _write_piece(folder: Path, keys: list[bytes], embeddings: Tensor) -> None:
    joined = b"".join(keys)
    piece = {"keys": torch.tensor([list(key) for key in keys], dtype=torch.uint8), "embeddings": embeddings}
    with replacing(folder / f"{hashlib.sha256(joined).hexdigest()[:16]}.safetensors") as temporary:
        temporary.write_bytes(safetensors.torch.save(piece))
