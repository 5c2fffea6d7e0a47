"""Recognises arrays that were seen before, without keeping them."""

import hashlib
import math
from dataclasses import dataclass

import torch

from conformal_torch.inputs import Array, as_tensor

_SAMPLED_VALUES = 1 << 16
_FEWEST_ROWS = 4


@dataclass(frozen=True)
class RowSample:
    """Digests of some evenly spaced rows. `preds` is None where the outputs played no part."""

    preds: bytes | None
    target: bytes

    def matches(self, preds: Array, target: Array) -> bool:
        """Whether these are the sampled arrays, or copies of them."""
        return self == sample_rows(None if self.preds is None else preds, target)


def sample_rows(preds: Array | None, target: Array) -> RowSample:
    """The same for any dtype, dense or sparse."""
    return RowSample(None if preds is None else _digest(preds), _digest(target))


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
