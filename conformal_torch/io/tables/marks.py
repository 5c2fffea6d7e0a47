"""Reads 0/1 columns, and tells a label that is off from one that is unknown."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from conformal_torch.io.tables.cells import as_text, is_null, is_unknown, unexpected
from conformal_torch.io.tables.errors import CellError, TableError, shown
from conformal_torch.io.tables.raw_table import Block, RawTable

# What a cell of a 0/1 column can hold. A tick is a mark such as `x`, which has no opposite.
OFF, ON, TICK, GAP, NULL, UNKNOWN, OTHER = range(7)

_TICK = re.compile(r"[x×✓✔☑✅]\ufe0f?")
_WORDS = dict.fromkeys(("true", "t", "yes", "y"), ON) | dict.fromkeys(("false", "f", "no", "n", "-", "–", "☐"), OFF)
_SCANNED_ROWS = 4096


@lru_cache(256)
def _mark_of_text(text: str) -> int:
    if not text:
        return GAP
    if is_unknown(text):
        return UNKNOWN
    with suppress(ValueError):
        return {0.0: OFF, 1.0: ON}.get(float(text.replace(",", ".")), OTHER)
    return TICK if _TICK.fullmatch(text) else _WORDS.get(text, OTHER)


def mark_of(value: Any) -> int:
    if is_null(value):
        return NULL
    try:
        return _mark_of_text(as_text(value).lower()[:50])
    except CellError:
        return UNKNOWN if is_unknown(value) else OTHER


def are_marks(cells: Sequence[Any]) -> bool:
    """Whether these could be the cells of a label's 0/1 column."""
    marks = set(map(mark_of, cells))
    return OTHER not in marks and not marks.isdisjoint((ON, TICK))


def is_name(value: Any) -> bool:
    """Whether a cell holds a word, and so belongs to no 0/1 column."""
    return isinstance(value, str) and any(map(str.isalpha, value)) and mark_of(value) == OTHER


class MarkReader:
    """Reads 0/1 columns. People often mark only the ones, so a gap is off unless its column also writes zeros."""

    def __init__(self, table: RawTable, positions: Sequence[int]) -> None:
        self._table, self._positions = table, positions
        self._held = np.zeros((OTHER + 1, len(positions)), dtype=bool)  # Whether each column has held each mark.
        self._taken_for_off = np.zeros(len(positions), dtype=bool)
        self._looked_ahead = False

    def read(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Which cells are on and which are unknown, each as bool `[B, k]`."""
        marks = self._marks(block)
        if (marks == OTHER).any():
            row, column = np.argwhere(marks == OTHER)[0].tolist()
            cause = unexpected(block.cells([self._positions[column]])[row], "0 or 1")
            raise self._table.cell_error(block.numbers[row], self._positions[column], str(cause))
        gaps, nulls = marks == GAP, marks == NULL
        blank = (gaps | nulls).any(axis=0)
        if not self._looked_ahead and (blank & ~self._held[OFF]).any():
            self._look_ahead()
        self._refuse_late_zeros(block, marks)
        zeros, ones, ticks = self._held[[OFF, ON, TICK]]
        # A column with nothing in it follows the others, and a null is off only among ticks.
        gap_is_off = ~zeros & (ones | ticks | ~zeros.any())
        null_is_off = gap_is_off & ~ones & ticks.any()
        off = (gaps & gap_is_off) | (nulls & null_is_off)
        self._taken_for_off |= off.any(axis=0)
        return (marks == ON) | (marks == TICK), (marks == UNKNOWN) | ((gaps | nulls) & ~off)

    def _marks(self, block: Block) -> np.ndarray:
        shape = len(block.numbers), len(self._positions)
        numbers = block.matrix(self._positions, decimal_point=True)
        if numbers is not None and numbers.shape == shape and ((numbers == 0) | (numbers == 1)).all():
            marks = numbers.astype(np.int8)
        else:
            cells = block.cells(self._positions)
            if not self._table.has_nulls:
                cells = ["" if cell is None else cell for cell in cells]
            marks = np.fromiter(map(mark_of, cells), np.int8, math.prod(shape)).reshape(shape)
        for mark in OFF, ON, TICK:
            self._held[mark] |= (marks == mark).any(axis=0)
        return marks

    def _look_ahead(self) -> None:
        """Reads the columns to their end, so that what a gap means does not depend on the order of the rows."""
        self._looked_ahead = True
        reopen = self._table.reopen
        for block in reopen().blocks(_SCANNED_ROWS) if reopen else [self._table.head]:
            self._marks(block)
            if self._held[OFF].all():
                return

    def _refuse_late_zeros(self, block: Block, marks: np.ndarray) -> None:
        """A pipe cannot be read ahead, so its first zero may come after gaps that were taken for off."""
        for row, column in np.argwhere((marks == OFF) & self._taken_for_off)[:1].tolist():
            raise TableError(
                f"{self._table.place(block.numbers[row])}: column {shown(self._table.columns[self._positions[column]])}"
                " holds a zero, so its earlier gaps are unknown labels. Write them as NA, or give the table as a "
                "file, and leave those rows out with --drop-missing-targets"
            )
