"""Reads the regular stretches of a CSV file with pyarrow, which makes no Python object for a number."""

import csv
import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from conformal_torch.io.tables.arrow import as_floats
from conformal_torch.io.tables.raw_table import Block, Record


class RegularBlock(Block):
    """Lines that are each one row, and that pyarrow splits just as the standard library does."""

    def __init__(self, table: pa.Table, lines: list[str], first: int, delimiter: str) -> None:
        self.numbers = range(first, first + len(lines))
        self._table, self._lines, self._delimiter = table, lines, delimiter

    def cells(self, columns: Sequence[int]) -> list[Any]:
        values = [self._table.column(column).to_pylist() for column in columns]
        cells = values[0] if len(values) == 1 else list(chain.from_iterable(zip(*values, strict=True)))
        if "\n " not in "\n" + "\n".join(cells):
            return cells
        # The standard library drops a cell's first spaces unless they are quoted, and messages show the cell.
        rows = csv.reader(self._lines, delimiter=self._delimiter, skipinitialspace=True)
        return Block([Record(0, row, 0) for row in rows]).cells(columns)

    def matrix(self, columns: Sequence[int], decimal_point: bool) -> np.ndarray | None:
        texts = pa.concat_arrays([chunk for column in columns for chunk in self._table.column(column).chunks])
        if not decimal_point and b"." in texts.buffers()[2].to_pybytes():
            return None
        try:
            numbers = as_floats(texts)
        except pa.ArrowInvalid:
            return None
        # The two libraries accept different spellings of NaN and infinity.
        return numbers.reshape(len(columns), -1).T.copy() if np.isfinite(numbers).all() else None


def regular_block(lines: list[str], first: int, width: int, delimiter: str) -> RegularBlock | None:
    """The lines from number `first` on as a block, or None unless each has `width` cells with orderly quotes."""
    text = "".join(lines)
    if not delimiter.isascii() or delimiter == " " or "\0" in text or text.startswith("\ufeff"):
        return None
    if '"' in text and '"' in _whole_quoted_cell(delimiter).sub("", text):
        return None
    names = list(map(str, range(width)))
    try:
        data = text.encode()
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, column_names=names, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except (pa.ArrowInvalid, UnicodeError):
        return None
    return RegularBlock(table, lines, first, delimiter) if table.num_rows == len(lines) else None


def _whole_quoted_cell(delimiter: str) -> re.Pattern[str]:
    inside = rf"[^{re.escape(delimiter)}\r\n]"
    # The quote comes before the look back, so that the search can skip from one quote to the next.
    return re.compile(rf'"(?<!{inside}")(?>(?:[^"\r\n]++|"")*)"(?!{inside})')
