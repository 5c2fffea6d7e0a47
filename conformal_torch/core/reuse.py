"""Recognises, in an evaluation, the rows of a table that trained, fitted or calibrated, without keeping them."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from conformal_torch.core.rows import Rows
from conformal_torch.core.usage import DigestSample

_SAMPLED_DIGESTS = 256
_FEWEST_REPEATS = 3
_SMALLEST_SHARE = 0.05  # Some texts simply recur, and fewer move the coverage by little.


def row_digests(rows: Rows) -> np.ndarray:
    """Digests each row's text, or else its outputs and truth, as int64. Files hold these, so they never change."""
    if rows.texts is not None:
        return text_digests(rows.texts)
    values = np.hstack([each[..., None].flatten(1).float().cpu().numpy() for each in (rows.preds, rows.target)]).astype(
        "<f4"
    )
    return _hashed(row.tobytes() for row in values)


def text_digests(texts: Iterable[str]) -> np.ndarray:
    """Gives the `row_digests` of rows with these texts."""
    return _hashed(text.encode(errors="replace") for text in texts)


def _hashed(contents: Iterable[bytes]) -> np.ndarray:
    # Six bytes, because JSON readers keep 53 bits.
    return np.array([int.from_bytes(hashlib.blake2b(each, digest_size=6).digest()) for each in contents], np.int64)


def distinctive(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The digests that one table has once. A row that recurs in it proves nothing by turning up in another."""
    values, counts = np.unique(np.concatenate([np.empty(0, np.int64), *parts]), return_counts=True)
    return values[counts == 1]


def sample_of(used: np.ndarray) -> DigestSample:
    """Makes a record, of constant size, of these sorted digests."""
    return {"digests": used[:_SAMPLED_DIGESTS].tolist(), "of": len(used)}


def repeats(rows: Rows, sample: DigestSample) -> int:
    """How many of `rows` are in the sample."""
    return int(np.isin(row_digests(rows), sample["digests"]).sum())


def used_share(repeated: int, rows: int, sample: DigestSample | None = None) -> float | None:
    """The share of `rows` that were used before, if that matters. With `sample`, only its rows were looked for."""
    if repeated < _FEWEST_REPEATS:
        return None
    share = min(repeated / rows * (sample["of"] / len(sample["digests"]) if sample else 1), 1.0)
    return share if share >= _SMALLEST_SHARE else None
