"""The typed output fields in which a region gives its answers. The writers need nothing else to know of a method."""

import gc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from torch import Tensor

from conformal_torch.core.packed import Lists, Names

Record = dict[str, Any]
"""One row's answer. It holds JSON values only, so what is infinite is None."""

_LARGEST_EXACT_FLOAT, _LARGEST_ROUND_TRIP = 2**53, 2**39
_LOG_LARGEST_FLOAT = 709.0


@dataclass(frozen=True)
class AnswerOptions:
    """What the caller wants to see in an answer."""

    names: list[str]
    """The names of the labels or the targets."""
    limit: int | None = None
    """The most combinations listed for a row. Without it, a set is listed whole or not at all."""
    explain: bool = False
    whole_sets: bool = True
    """Whether whole sets are wanted where there is no `limit`. A spreadsheet has no room for them."""


@dataclass(frozen=True)
class Column:
    """One output field, with a JSON value for each row.

    The `type` is `float`, `bool` or `str`, a list of one type such as `[str]`, or a dict of named types.
    `values` may be `Packed`, which `pyarrow.array` takes without making a Python object for each.
    """

    type: Any
    values: Sequence[Any]

    @classmethod
    def of(cls, values: Tensor) -> Self:
        """Makes a field of flags or of numbers from a `[B]` tensor."""
        if values.is_floating_point():
            numbers = values.tolist()
            return cls(float, numbers if values.isfinite().all() else list(map(finite, numbers)))
        return cls(bool if values.dtype.itemsize == 1 else float, values.tolist())

    @classmethod
    def by_name(cls, values: Tensor, names: Sequence[str]) -> Self:
        """Makes a field with one number for each of `names`, from a `[B, m]` tensor."""
        rows = values.reshape(len(values), len(names)).tolist()
        return cls(dict.fromkeys(names, float), [dict(zip(names, map(finite, row), strict=True)) for row in rows])

    @classmethod
    def labels(cls, on: Tensor, names: Sequence[str]) -> Self:
        """Makes a field that lists the labels which are on in a bool `[B, c]` tensor."""
        rows, labels = np.divmod(np.flatnonzero(on.cpu().numpy()), max(on.shape[1], 1))
        return cls([str], Lists(rows.searchsorted(np.arange(len(on) + 1)), Names(labels, names)))


def size_columns(log_size: Tensor, exact: Tensor) -> dict[str, Column]:
    """Gives the fields that say how many label combinations each row's set holds."""
    counts = Column(float, list(map(cache(_count), log_size.tolist())))  # Many rows have the same size.
    return {"size": counts, "size_exact": Column.of(exact), "log_size": Column.of(log_size)}


def records(columns: Mapping[str, Column]) -> list[Record]:
    """Turns fields into one record for each row."""
    # Records are many small lists without cycles, and searching them for garbage would double the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        rows = zip(*(column.values for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]
    finally:
        if was_collecting:
            gc.enable()


def finite(value: float) -> float | None:
    """Returns None for a value that JSON cannot hold."""
    return value if math.isfinite(value) else None


def _count(log: float) -> int | float | None:
    if log >= _LOG_LARGEST_FLOAT:
        return None
    count = round(math.exp(log))
    # The only large sizes that are exact are powers of two, whose last digits a log has lost.
    if count > _LARGEST_ROUND_TRIP and math.isclose(count, power := 2 ** round(math.log2(count)), rel_tol=1e-12):
        count = power
    return count if count < _LARGEST_EXACT_FLOAT else float(count)  # Many JSON readers refuse a longer integer.
