"""Notices rows that are used twice, to learn, calibrate or evaluate, however their table was sorted or saved since."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from conformal_torch.io.row_reader import Rows

_SAMPLED = 256
_FEWEST_REPEATS = 3
_SMALLEST_SHARE = 0.05  # Some texts simply recur, and fewer move the coverage by little.


def digests(rows: Rows) -> np.ndarray:
    """int64 `[B]`, of each row's text, or else its outputs and truth. They are stored, so they must never change."""
    if rows.texts is not None:
        return text_digests(rows.texts)
    assert rows.target is not None
    values = np.hstack([each.float().cpu().numpy() for each in (rows.preds, rows.target)]).astype("<f4")
    return _digests(row.tobytes() for row in values)


def text_digests(texts: Sequence[str]) -> np.ndarray:
    """`digests` of rows with these texts."""
    return _digests(text.encode(errors="replace") for text in texts)


def _digests(contents: Iterable[bytes]) -> np.ndarray:
    # Six bytes, because JSON readers keep 53 bits.
    return np.array([int.from_bytes(hashlib.blake2b(each, digest_size=6).digest()) for each in contents], np.int64)


def distinctive(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The digests that one table has once. A row that recurs in it proves nothing by turning up in another."""
    values, counts = np.unique(np.concatenate([np.empty(0, np.int64), *parts]), return_counts=True)
    return values[counts == 1]


def sample_of(used: np.ndarray) -> dict[str, Any]:
    """A record, of constant size, of these sorted digests."""
    return {"digests": used[:_SAMPLED].tolist(), "of": len(used)}


def repeats(rows: Rows, sample: Mapping[str, Any]) -> int:
    """How many of `rows` are in the sample."""
    return int(np.isin(digests(rows), sample["digests"]).sum())


def used_share(repeated: int, rows: int, sample: Mapping[str, Any] | None = None) -> float | None:
    """The share of `rows` that were used before, if that matters. With `sample`, only its rows were looked for."""
    if repeated < _FEWEST_REPEATS:
        return None
    share = min(repeated / rows * (sample["of"] / len(sample["digests"]) if sample else 1), 1.0)
    return share if share >= _SMALLEST_SHARE else None
