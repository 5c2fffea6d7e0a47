"""Recognises rows that are used twice, to learn, calibrate or evaluate, without keeping them."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.rows import Rows
from conformal_torch.core.usage import DigestSample

_SAMPLED_VALUES = 1 << 16
_FEWEST_ROWS = 4
_SAMPLED_DIGESTS = 256
_FEWEST_REPEATS = 3
_SMALLEST_SHARE = 0.05  # Some texts simply recur, and fewer move the coverage by little.


@dataclass(frozen=True)
class ArrayDigests:
    """Digests of some evenly spaced rows. `preds` is None where the outputs played no part."""

    preds: bytes | None
    target: bytes

    def matches(self, preds: Array, target: Array) -> bool:
        """Whether these are the sampled arrays, or copies of them."""
        return self == digest_arrays(None if self.preds is None else preds, target)


def digest_arrays(preds: Array | None, target: Array) -> ArrayDigests:
    """Gives digests that are the same for any dtype, dense or sparse."""
    return ArrayDigests(None if preds is None else _digest(preds), _digest(target))


def _digest(values: Array) -> bytes:
    rows = values.tocsr() if hasattr(values, "tocsr") else as_tensor(values, "rows")
    n, width = rows.shape[0], math.prod(rows.shape[1:])
    step = n // max(_FEWEST_ROWS, _SAMPLED_VALUES // max(1, width)) + 1
    if not isinstance(rows, torch.Tensor):
        sample = as_tensor(rows[::step].toarray(), "rows")
    elif rows.layout == torch.strided:
        sample = rows[::step]
    else:
        sample = rows.cpu().to_sparse_coo().index_select(0, torch.arange(0, n, step)).float().to_dense()
    return hashlib.blake2b(sample.cpu().float().numpy().tobytes(), salt=n.to_bytes(8), digest_size=16).digest()


def row_digests(rows: Rows) -> np.ndarray:
    """Digests each row's text, or else its outputs and truth, as int64. Files hold these, so they never change."""
    if rows.texts is not None:
        return text_digests(rows.texts)
    values = np.hstack([each.float().cpu().numpy() for each in (rows.preds, rows.target)]).astype("<f4")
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
