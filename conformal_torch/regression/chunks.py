"""Splits rows so that the work on each part stays within a memory budget."""

import torch
from torch import Tensor

MEMORY_BUDGET = 256 << 20
"""The default bytes of working memory, beyond the inputs, what was fitted, and the result."""


def row_chunks(rows: int, bytes_per_row: int, memory_budget: int) -> list[slice]:
    """Splits `rows` into consecutive slices. Each has at least one row, even if that exceeds the budget."""
    size = max(1, memory_budget // max(1, bytes_per_row))
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def rows_of(values: Tensor, rows: slice) -> Tensor:
    """Gives one chunk of `values`. Most calls have no other, and for one row slicing is a good part of the time."""
    return values if rows.stop - rows.start == values.shape[0] else values[rows]


def joined(parts: list[Tensor], like: Tensor) -> Tensor:
    """Joins the chunks' `[b]` results. Without any, it has the dtype and the device of `like`."""
    return parts[0] if len(parts) == 1 else torch.cat([like.new_empty(0), *parts])
