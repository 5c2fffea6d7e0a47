"""Splits rows so that the work on each part stays within a memory budget."""

from numbers import Real

MEMORY_BUDGET = 256 << 20
"""Bytes of working memory, beyond the inputs, what was fitted, and the result."""


def checked_budget(memory_budget: float) -> int:
    """The budget as a whole number of bytes."""
    if isinstance(memory_budget, bool) or not isinstance(memory_budget, Real) or not 1 <= memory_budget < 2**63:
        raise ValueError(
            f"memory_budget must be a positive number of bytes, such as 256 * 2**20, got {memory_budget!r}"
        )
    return int(memory_budget)


def row_chunks(rows: int, bytes_per_row: int, memory_budget: int) -> list[slice]:
    """Consecutive slices that cover `rows`. Each has at least one row, even if that exceeds the budget."""
    size = max(1, memory_budget // max(1, bytes_per_row))
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
