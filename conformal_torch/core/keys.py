"""Tells rows apart, so that one which arrives twice counts once."""

import datetime as dt
import hashlib
import re
from contextlib import suppress
from decimal import Decimal
from numbers import Integral
from uuid import UUID

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,40}(?:\.0+)?|[0-9](?:\.[0-9]+)?[eE]\+[0-9]{2}")
_MOMENT = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9]{2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]{1,6}([0-9]*))?)?.*")


def row_keys(index: Array, rows: int, argument: str = "index") -> Tensor:
    """int64 `[rows]` on the CPU, from one integer, string or time, or a tuple of those, that names each row."""
    if isinstance(index, str) or not hasattr(index, "__len__") or getattr(index, "ndim", 1) != 1:
        raise ValueError(f"{argument} must be a flat sequence with one integer or string for each of the {rows} rows")
    if len(index) != rows:
        raise ValueError(f"{argument} has {len(index)} entries, but there are {rows} rows")
    if isinstance(index, Tensor) and not index.is_floating_point():
        return index.to("cpu", torch.int64, copy=True)
    # NumPy's list of times holds integers or datetimes, depending on their unit.
    are_times = isinstance(index, np.ndarray) and index.dtype.kind == "M"
    names = index.tolist() if hasattr(index, "tolist") and not are_times else index
    keys = [_key(name.tolist() if isinstance(name, Tensor) else name, argument) for name in names]
    return torch.tensor(keys, dtype=torch.int64, device="cpu")


def id_key(text: str) -> str:
    """Gives the form in which a table's ids are compared, because each program writes numbers and times its own way.

    >>> id_key("3000.0"), id_key("2024-05-05T02:00:00+02:00"), id_key("0704.0010")
    ('3000', '2024-05-05', '0704.0010')
    """
    if text.isdigit() and text[0] != "0":
        return text
    if " / " in text:
        return " / ".join(map(id_key, text.split(" / ")))
    if _WHOLE_NUMBER.fullmatch(text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return _time_key(text)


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


def _time_key(text: str) -> str:
    """Writes a time in UTC, and midnight as its date. Any other text stays as it is."""
    if match := _MOMENT.fullmatch(text):
        with suppress(ValueError, OverflowError):
            moment = dt.datetime.fromisoformat(text)
            moment = moment.replace(tzinfo=None) - (moment.utcoffset() or dt.timedelta())
            if nanoseconds := (match[1] or "").rstrip("0"):
                return moment.isoformat(" ", "microseconds") + nanoseconds
            return str(moment).removesuffix(" 00:00:00")
    return text


def _key(name: object, argument: str) -> int:
    if isinstance(name, str):
        return text_key(_time_key(name))
    if isinstance(name, Integral):
        return int(name) if -(2**63) <= int(name) < 2**63 else text_key(str(name))
    if isinstance(name, tuple):
        return text_key(repr([_key(part, argument) for part in name]))
    is_period = hasattr(name, "to_timestamp")
    if (is_period or isinstance(name, dt.date | dt.timedelta | np.datetime64 | UUID)) and str(name) != "NaT":
        return text_key(_time_key(str(name)))
    # Floats are refused even when whole: low precision rounds neighbouring rows to one number.
    raise ValueError(f"{argument} must hold integers or strings, or times, but holds {name!r}")
