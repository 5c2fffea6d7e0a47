"""Tells rows apart, so that one which arrives twice counts once."""

import hashlib
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array


def row_keys(index: Array, rows: int) -> Tensor:
    """int64 `[rows]` on the CPU, from one integer or string that names each row."""
    if isinstance(index, str) or not hasattr(index, "__len__") or getattr(index, "ndim", 1) != 1:
        raise ValueError(f"index must be a flat sequence with one integer or string for each of the {rows} rows")
    if len(index) != rows:
        raise ValueError(f"index has {len(index)} entries, but there are {rows} rows")
    if isinstance(index, Tensor) and not index.is_floating_point():
        return index.to("cpu", torch.int64, copy=True)
    names = index.tolist() if hasattr(index, "tolist") else index
    keys = [_key(name.tolist() if isinstance(name, Tensor) else name) for name in names]
    return torch.tensor(keys, dtype=torch.int64, device="cpu")


def text_key(text: str) -> int:
    """A 64-bit digest that is the same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def first_rows(keys: Tensor) -> Tensor:
    """The first row with each key, in the order of the keys, which no way of sharding changes."""
    return torch.from_numpy(np.unique(keys.numpy(), return_index=True)[1])


def shuffled(keys: Tensor, seed: int) -> Tensor:
    """Gives a pseudo-random int64 for each key (SplitMix64), to draw rows on any rank and with no random state."""
    bits = keys.numpy().view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy(bits.view(np.int64))


def _key(name: object) -> int:
    if isinstance(name, str):
        return text_key(name)
    if isinstance(name, Integral):
        return int(name) if -(2**63) <= int(name) < 2**63 else text_key(str(name))
    # Floats are refused even when whole: low precision rounds neighbouring rows to one number.
    raise ValueError(f"index must hold integers or strings, but holds {name!r}")
