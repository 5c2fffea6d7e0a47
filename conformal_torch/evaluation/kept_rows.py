"""The rows that a tally keeps whole: examples, a sample for the sizes at other levels, and all for a replay."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.keys import shuffled
from conformal_torch.core.rows import Rows
from conformal_torch.evaluation.issued import IssuedRows

Kept = dict[str, Any]
"""The fields of `Rows`, as JSON values."""

_EXAMPLES = 10
_SAMPLED_ROWS, _SAMPLED_VALUES = 200, 1 << 18
_OBJECTS = ("ids", "texts", "groups", "other_labels")


def kept(rows: Rows, index: slice = slice(None)) -> Kept:
    """Gives the rows at `index` as JSON values."""
    return {name: values[index].tolist() for name, values in vars(rows).items() if values is not None}


def restored(parts: list[Kept]) -> Rows:
    """Joins what `kept` gave."""
    fields: dict[str, Any] = {}
    for name in parts[0]:
        values = [value for part in parts for value in part[name]]
        if name in _OBJECTS or isinstance(values[0], str):
            fields[name] = np.fromiter(values, dtype=object)
        else:
            fields[name] = np.array(values) if name == "times" else torch.from_numpy(np.array(values))
    return IssuedRows(**fields) if "thresholds" in fields else Rows(**fields)


def examples_of(rows: Rows, among: Tensor) -> list[Kept]:
    """Draws a few of the marked rows, each as a batch of one."""
    assert rows.ids is not None
    chosen = _drawn(among.nonzero().flatten().tolist(), rows.ids.__getitem__)
    return [kept(rows, slice(row, row + 1)) for row in chosen]


def merged_examples(examples: list[Kept]) -> list[Kept]:
    """Keeps those that `examples_of` would have drawn from all the rows."""
    return _drawn(examples, lambda row: row["ids"][0])


def sample_of(rows: Rows) -> list[Kept]:
    """Draws up to 200 rows, each as a batch of one."""
    return [kept(rows, slice(row, row + 1)) for row in _sampled(rows.keys, rows.preds[0].numel())]


def merged_sample(sample: list[Kept]) -> list[Kept]:
    """Keeps those that `sample_of` would have drawn from all the rows."""
    keys = torch.tensor([row["keys"][0] for row in sample], dtype=torch.int64, device="cpu")
    return [sample[row] for row in _sampled(keys, np.size(sample[0]["preds"]))] if sample else []


def _sampled(keys: Tensor, width: int) -> list[int]:
    return shuffled(keys, 2).argsort()[: max(_EXAMPLES, min(_SAMPLED_ROWS, _SAMPLED_VALUES // width))].tolist()


def _drawn(rows: Iterable[Any], id_of: Callable[[Any], str]) -> list[Any]:
    # By a digest of their ids, so that the same ones are drawn however the table is sharded.
    return sorted(rows, key=lambda row: zlib.crc32(id_of(row).encode(errors="replace")))[:_EXAMPLES]
