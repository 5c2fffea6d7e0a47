"""Splits rows so that the work on each part stays within a memory budget."""

MEMORY_BUDGET = 256 << 20
"""The default bytes of working memory, beyond the inputs, what was fitted, and the result."""


def row_chunks(rows: int, bytes_per_row: int, memory_budget: int) -> list[slice]:
    """Splits `rows` into consecutive slices. Each has at least one row, even if that exceeds the budget."""
    size = max(1, memory_budget // max(1, bytes_per_row))
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
