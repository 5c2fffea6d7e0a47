"""Reads the regular stretches of a CSV file with pyarrow, which makes no Python object for a number."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from conformal_torch.io.tables.arrow import as_matrix
from conformal_torch.io.tables.raw_table import Block, Record


class RegularSplitter:
    """Splits batches of lines. Columns that were read as numbers once are converted while the next batch is split."""

    def __init__(self, width: int, delimiter: str) -> None:
        self.delimiter = delimiter
        self.numeric: set[int] = set()
        self._names = list(map(str, range(width)))
        self._borders = np.isin(np.arange(256), [ord(mark) for mark in f'{delimiter}"\n'])

    def block(self, lines: list[str], first: int) -> "RegularBlock | None":
        """The lines from number `first` on, or None unless each is one whole row with orderly quotes."""
        if not self.delimiter.isascii() or self.delimiter == " " or lines[0].startswith("\ufeff"):
            return None
        try:
            data = "".join(lines).encode()
        except UnicodeError:
            return None
        if b"\0" in data or (b'"' in data and not self._quotes_enclose_cells(data)):
            return None
        table = self._read(data)
        if table is None and self.numeric:
            self.numeric.clear()
            table = self._read(data)
        # Fewer rows mean an empty line, or a line break inside a cell.
        return RegularBlock(self, table, lines, first) if table is not None and table.num_rows == len(lines) else None

    def _quotes_enclose_cells(self, data: bytes) -> bool:
        """Whether quotes alternately open and close a cell. A doubled one closes it and opens it again."""
        codes = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(codes == ord('"'))
        beside = np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])
        return len(quotes) % 2 == 0 and bool(self._borders[codes.take(beside, mode="clip")].all())

    def _read(self, data: bytes) -> pa.RecordBatch | None:
        number, text = pa.float64(), pa.string()
        types = {name: number if place in self.numeric else text for place, name in enumerate(self._names)}
        with suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(use_threads=False, column_names=self._names, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(delimiter=self.delimiter),
                pyarrow.csv.ConvertOptions(column_types=types, null_values=[], check_utf8=False),
            )
            return next(iter(table.combine_chunks().to_batches()), None)
        return None


class RegularBlock(Block):
    """Lines that are each one row, and that pyarrow splits just as the standard library does."""

    def __init__(self, splitter: RegularSplitter, table: pa.RecordBatch, lines: list[str], first: int) -> None:
        self.numbers = range(first, first + len(lines))
        self._splitter, self._table, self._lines = splitter, table, lines
        self._converted = frozenset(splitter.numeric)

    def cells(self, columns: Sequence[int]) -> list[Any]:
        if self._converted.isdisjoint(columns):
            values = [self._table.column(column).to_pylist() for column in columns]
            cells = values[0] if len(values) == 1 else list(chain.from_iterable(zip(*values, strict=True)))
            # The standard library drops a cell's first spaces unless they are quoted, and messages show the cell.
            if "\n " not in "\n" + "\n".join(cells):
                return cells
        return self._split_again.cells(columns)

    def matrix(self, columns: Sequence[int], decimal_point: bool) -> np.ndarray | None:
        if decimal_point and self._converted.issuperset(columns):
            return _if_finite(self._table.select(columns).to_tensor().to_numpy())
        arrays = [self._table.column(column) for column in columns]
        if not decimal_point and (
            not self._converted.isdisjoint(columns) or any(b"." in each.buffers()[2].to_pybytes() for each in arrays)
        ):
            return None
        try:
            numbers = as_matrix(arrays)
        except pa.ArrowInvalid:
            return None
        if decimal_point:
            self._splitter.numeric.update(set(columns) - {0})  # The first column is also searched for a total.
        return _if_finite(numbers)

    @cached_property
    def _split_again(self) -> Block:
        rows = csv.reader(self._lines, delimiter=self._splitter.delimiter, skipinitialspace=True)
        return Block([Record(0, row, 0) for row in rows])


def _if_finite(numbers: np.ndarray) -> np.ndarray | None:
    # The two libraries accept different spellings of NaN and infinity.
    return numbers if np.isfinite(numbers).all() else None
