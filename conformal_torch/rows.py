"""Recognises arrays that were seen before, without keeping them."""

import hashlib
from dataclasses import dataclass

from conformal_torch.inputs import Array, as_tensor

_SAMPLED_VALUES = 1 << 16


@dataclass(frozen=True)
class RowSample:
    """Digests of some evenly spaced rows. `preds` is None where the outputs played no part."""

    preds: bytes | None
    target: bytes

    def matches(self, preds: Array, target: Array) -> bool:
        """Whether these are the sampled arrays, or copies of them."""
        return self == sample_rows(None if self.preds is None else preds, target)


def sample_rows(preds: Array | None, target: Array) -> RowSample | None:
    """None for a sparse target, which is a set of training labels rather than of held-out rows."""
    if hasattr(target, "tocsr") or (hasattr(target, "layout") and str(target.layout) != "torch.strided"):
        return None
    return RowSample(None if preds is None else _digest(preds), _digest(target))


def _digest(values: Array) -> bytes:
    rows = as_tensor(values, "rows")
    sample = rows[:: rows.numel() // _SAMPLED_VALUES + 1].cpu().float()
    return hashlib.blake2b(sample.numpy().tobytes(), salt=len(rows).to_bytes(8), digest_size=16).digest()
