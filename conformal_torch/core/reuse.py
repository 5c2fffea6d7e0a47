"""Recognises, in an evaluation, the rows of a table that trained, fitted or calibrated, without keeping them."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from conformal_torch.core.rows import Rows
from conformal_torch.core.usage import DigestSample

_SAMPLED_DIGESTS = 256
_FEWEST_REPEATS = 3
SMALLEST_REUSE = 0.05  # Some rows simply recur, and fewer move the coverage by little.
_CROWDING, _DEVIATIONS = 3, 4  # Later rows may crowd where the earlier ones lay closest.


def row_digests(rows: Rows) -> np.ndarray:
    """Digests each row's text, or else its outputs and truth, as int64. Files hold these, so they never change."""
    if rows.texts is not None:
        return text_digests(rows.texts)
    preds, target = (each[..., None].flatten(1) for each in (rows.preds, rows.target))
    values = torch.empty(len(rows), preds.shape[1] + target.shape[1], dtype=torch.float32, device="cpu")
    values[:, : preds.shape[1]], values[:, preds.shape[1] :] = preds, target
    return _hashed(values.numpy().astype("<f4", copy=False))


def text_digests(texts: Iterable[str]) -> np.ndarray:
    """Gives the `row_digests` of rows with these texts."""
    return _hashed(text.encode(errors="replace") for text in texts)


def _hashed(contents: Iterable[Any]) -> np.ndarray:
    # Six bytes, because JSON readers keep 53 bits. A copy of an empty hash is quicker to get than a new one.
    empty, digests = hashlib.blake2b(digest_size=6), [b""]
    for each in contents:
        (one := empty.copy()).update(each)
        digests.append(one.digest())
    return np.frombuffer(b"\0\0".join(digests), ">i8").astype(np.int64)


def sample_of(parts: Sequence[np.ndarray]) -> DigestSample:
    """Makes a record, of constant size, of the rows with these digests."""
    values, counts = np.unique(np.concatenate([np.empty(0, np.int64), *parts]), return_counts=True)
    once = values[counts == 1]  # A row that recurs in one table proves nothing by turning up in another.
    # Good and Turing's estimate of how often a new row equals one of those.
    by_chance = 2 * float((counts == 2).sum()) / max(int(counts.sum()), 1)
    return {"digests": once[:_SAMPLED_DIGESTS].tolist(), "of": len(once), "by_chance": by_chance}


def repeats(digests: np.ndarray, sample: DigestSample) -> int:
    """Counts the rows with these `row_digests` that are in the sample."""
    return sum(map(set(sample["digests"]).__contains__, digests.tolist()))


def used_share(repeated: int, rows: int, sample: DigestSample) -> float | None:
    """Gives the share of `rows` that were used before, if it matters. `repeated` of them are in the sample."""
    if repeated < _FEWEST_REPEATS:
        return None
    sampled = rows * len(sample["digests"]) / sample["of"]
    by_chance = _CROWDING * sample.get("by_chance", 0.0) * sampled
    # Few rows meet the sample, so the count of chance repeats is Poisson, with a wide spread.
    if repeated < SMALLEST_REUSE * sampled + by_chance + _DEVIATIONS * math.sqrt(by_chance):
        return None
    return min(repeated / sampled, 1.0)
