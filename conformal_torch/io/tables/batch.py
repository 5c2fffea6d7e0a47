"""Consecutive rows of a table, as ids, texts, labels, groups and numbers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache
from itertools import chain, compress
from typing import Any, TypeVar

import numpy as np

from conformal_torch.io.tables import asrs
from conformal_torch.io.tables.cells import as_text, is_blank
from conformal_torch.io.tables.columns import ColumnFinder, Spec
from conformal_torch.io.tables.errors import CellError, TableError, shown
from conformal_torch.io.tables.ids import SeenIds
from conformal_torch.io.tables.label_columns import LabelColumns
from conformal_torch.io.tables.labels import is_on
from conformal_torch.io.tables.numeric import NumberReader, as_list
from conformal_torch.io.tables.raw_table import Block

T = TypeVar("T")

# The columns that are read when none are named: the first entry that the table has.
_IDS = ("id", asrs.ID)
_TEXTS: tuple[Spec, ...] = ("text", asrs.TEXTS, asrs.TEXTS[0], ["title", "abstract"], "abstract")


class Reading:
    """What one pass over a table decides once and keeps for all of its batches."""

    def __init__(self, table: ColumnFinder, decimal: str | None, stack: ExitStack) -> None:
        self.table = table
        self.widths: dict[tuple[int, ...], int] = {}
        self.numbers = NumberReader(decimal, table.raw)
        self.seen_ids = cache(lambda _position: stack.enter_context(closing(SeenIds())))
        self.label_columns = cache(lambda *arguments: LabelColumns(table, *arguments))


class Batch:
    """A batch of `B` rows. Each method raises a `TableError` that names the row and column of the first bad cell."""

    def __init__(self, reading: Reading, block: Block, rows_before: int) -> None:
        self._reading, self._table, self._raw = reading, reading.table, reading.table.raw
        self._block = block
        self._rows_before = rows_before

    def __len__(self) -> int:
        return len(self._block.numbers)

    def place(self, row: int) -> str:
        """Where a row of this batch stands, such as `reports.csv, line 7`."""
        return self._raw.place(self._block.numbers[row])

    def ids(self, column: str | None = None) -> list[str]:
        """Each row's id, from the column `id` or else counting from 1. Empty and repeated ids are refused."""
        spec = column or self._table.first(_IDS)
        if spec is None:
            return [str(self._rows_before + row + 1) for row in range(len(self))]
        position = self._one_column(spec)
        ids = self._filled_texts(position)
        if repeat := self._reading.seen_ids(position).add(ids, self._block.numbers):
            row, first = repeat
            raise TableError(f"{self.place(row)}: the id {shown(ids[row])} is a duplicate of {self._raw.unit} {first}")
        return ids

    def texts(self, columns: Spec | None = None) -> list[str]:
        """Each row's text, from `text` or `title` and `abstract`. Several columns are joined by an empty line."""
        advice = "" if columns else "Name the text's column with --text-column"
        positions = self._table.find(columns or self._table.first(_TEXTS) or "text", advice).positions
        parts = zip(*(self._converted([position], as_text) for position in positions), strict=True)
        texts = ["\n\n".join(filter(None, row)) for row in parts]
        if not all(texts):
            names = " and ".join(shown(self._raw.columns[position]) for position in positions)
            raise TableError(f"{self.place(texts.index(''))}: the text in {names} is empty")
        return texts

    def groups(self, column: str) -> list[str]:
        """Each row's group. An empty cell is refused."""
        return self._filled_texts(self._one_column(column))

    def labels(
        self, columns: Spec | None = None, known: Sequence[str] | None = None, separator: str | None = None
    ) -> list[list[str]]:
        """Each row's label names, from a column of lists or joined strings, numbered columns, or 0/1 columns.

        With `known`, names come back in its spelling, and any other name is refused.
        """
        found = self._label_columns(columns, known, separator)
        positions, names, reader = found.positions, found.names, found.reader
        if names is None:
            reader.learn(self._block.cells(positions))
            cells, width = self._converted(positions, reader.one), len(positions)
            if width == 1:
                return list(map(list, cells))
            return [list(dict.fromkeys(chain(*cells[start : start + width]))) for start in range(0, len(cells), width)]
        marks = self._block.matrix(positions)
        if marks is None or marks.shape[1] != len(names) or not np.isin(marks, (0, 1)).all():
            marks = np.reshape(self._converted(positions, is_on), (len(self), -1))
        return [list(compress(names, row)) for row in marks.tolist()]

    def indicators(self, known: Sequence[str], columns: Spec | None = None, separator: str | None = None) -> np.ndarray:
        """The labels as bool `[B, len(known)]`."""
        index = {name: position for position, name in enumerate(known)}
        result = np.zeros((len(self), len(known)), dtype=bool)
        labels = self.labels(columns, known, separator)
        rows = np.repeat(np.arange(len(self)), [len(names) for names in labels])
        result[rows, [index[name] for name in chain.from_iterable(labels)]] = True
        return result

    def numbers(self, columns: Spec, width: int | None = None, missing: bool = False) -> np.ndarray:
        """The numbers as float64 `[B, k]`, from `k` columns or from one column of lists. A given `width` is `k`.

        Infinite values are refused. So are empty cells and NaN, unless `missing` lets them through as NaN.
        """
        positions = self._table.find(columns).positions
        if len(positions) > 1 and width not in (None, len(positions)):
            raise TableError(
                f"{self._raw.name}: has {len(positions)} columns for {shown(columns)}, but {width} are needed"
            )
        width = width or self._reading.widths.get(positions)
        matrix = self._block.matrix(positions)
        if matrix is None or width not in (None, matrix.shape[1]) or not matrix.shape[1]:
            matrix = self._parsed(positions, width)
        self._reading.widths[positions] = matrix.shape[1]
        bad = np.isinf(matrix) if missing else ~np.isfinite(matrix)
        if bad.any():
            row, entry = (int(index) for index in np.argwhere(bad)[0])
            position = positions[min(entry, len(positions) - 1)]
            value = self._block.cells([position])[row]
            if len(positions) < matrix.shape[1]:
                cause = f"holds {matrix[row, entry]} as entry {entry + 1}, which is not a finite number"
            else:
                cause = "is empty" if is_blank(value) else f"holds {shown(value)}, which is not a finite number"
            raise self._error(row, position, cause)
        return matrix

    def _one_column(self, spec: Spec) -> int:
        positions = self._table.find(spec).positions
        if len(positions) > 1:
            raise TableError(f"{self._raw.name}: {shown(spec)} names {len(positions)} columns, but one is needed")
        return positions[0]

    def _label_columns(self, columns: Spec | None, known: Sequence[str] | None, separator: str | None) -> LabelColumns:
        spec = columns if columns is None or isinstance(columns, str) else tuple(columns)
        return self._reading.label_columns(spec, None if known is None else tuple(known), separator)

    def _parsed(self, positions: tuple[int, ...], width: int | None) -> np.ndarray:
        reader, values = self._reading.numbers, self._block.cells(positions)
        if reader.mark is None and positions not in self._reading.widths:
            reader.learn(chain.from_iterable(as_list(cell, None) for cell in self._raw.head.cells(positions)))
        if len(positions) == 1:
            values = self._entries(values, positions[0], width)
        reader.learn(values)
        flat = reader.at_once(values)
        if flat is None:
            flat = np.array(self._converted(positions, reader.one, values), dtype=np.float64)
        return flat.reshape(len(self), -1)

    def _entries(self, cells: list[Any], position: int, width: int | None) -> list[Any]:
        lists = [as_list(cell, width) for cell in cells]
        width = width or len(lists[0])
        for row, entries in enumerate(lists):
            if not entries or (len(entries) != width and is_blank(cells[row])):
                raise self._error(row, position, "is empty")
            if len(entries) != width:
                self._converted([position], self._reading.numbers.one, entries, row)
                count = f"{len(entries)} number{'s' * (len(entries) != 1)}"
                raise self._error(row, position, f"holds {count}, but each row needs {width}")
        return list(chain.from_iterable(lists))

    def _filled_texts(self, position: int) -> list[str]:
        texts = self._converted([position], as_text)
        if not all(texts):
            raise self._error(texts.index(""), position, "is empty")
        return texts

    def _converted(
        self,
        positions: Sequence[int],
        convert: Callable[[Any], T],
        values: list[Any] | None = None,
        row: int | None = None,
    ) -> list[T]:
        """Converts the cells of these columns, or the `values` that were taken from them, of all rows or of `row`."""
        values = self._block.cells(positions) if values is None else values
        converted: list[T] = []
        try:
            for value in values:
                converted.append(convert(value))
        except CellError as error:
            row = len(converted) // (len(values) // len(self)) if row is None else row
            raise self._error(row, positions[len(converted) % len(positions)], str(error)) from None
        return converted

    def _error(self, row: int, position: int, cause: str) -> TableError:
        return TableError(f"{self.place(row)}: column {shown(self._raw.columns[position])} {cause}")
