"""Consecutive rows of a table, as ids, texts, labels, groups and numbers."""

from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import Any, TypeVar

import numpy as np

from conformal_torch.io.tables.cells import as_text, is_blank
from conformal_torch.io.tables.columns import Spec
from conformal_torch.io.tables.errors import CellError, TableError, shown
from conformal_torch.io.tables.labels import is_on
from conformal_torch.io.tables.numeric import as_list
from conformal_torch.io.tables.reading import Reading
from conformal_torch.io.tables.source import Block

T = TypeVar("T")


class Batch:
    """`B` rows. Each method raises a `TableError` that names the row and the column of the first bad cell."""

    def __init__(self, reading: Reading, block: Block, rows_before: int) -> None:
        self._reading = reading
        self._block = block
        self._rows_before = rows_before

    def __len__(self) -> int:
        return len(self._block.numbers)

    def place(self, row: int) -> str:
        """Where a row of this batch stands, such as `reports.csv, line 7`."""
        return self._reading.source.place(self._block.numbers[row])

    def ids(self, column: str | None = None) -> list[str]:
        """From the column `id`, or counting from 1 if there is none. Empty and repeated ids are refused."""
        position = self._reading.id_column(column)
        if position is None:
            return [str(self._rows_before + row + 1) for row in range(len(self))]
        ids = self._filled_texts(position)
        if repeat := self._reading.seen_ids(position).add(ids, self._block.numbers):
            row, first = repeat
            unit = self._reading.source.unit
            raise TableError(f"{self.place(row)}: the id {shown(ids[row])} is a duplicate of {unit} {first}")
        return ids

    def texts(self, columns: Spec | None = None) -> list[str]:
        """From the column `text`, or `title` and `abstract`. Several columns are joined by an empty line."""
        positions = self._reading.text_columns(columns)
        parts = zip(*(self._converted([position], as_text) for position in positions), strict=True)
        texts = ["\n\n".join(filter(None, row)) for row in parts]
        if not all(texts):
            names = " and ".join(shown(self._reading.source.columns[position]) for position in positions)
            raise TableError(f"{self.place(texts.index(''))}: the text in {names} is empty")
        return texts

    def groups(self, column: str) -> list[str]:
        """Each row's group. An empty cell is refused."""
        return self._filled_texts(self._reading.one_column(column))

    def labels(
        self, columns: Spec | None = None, known: Sequence[str] | None = None, separator: str | None = None
    ) -> list[list[str]]:
        """Each row's label names, from a column of lists or joined strings, numbered columns, or 0/1 columns.

        With `known`, names come back in its spelling, and any other name is refused.
        """
        positions, names = self._reading.label_columns(columns, known)
        if names is None:
            reader = self._reading.label_reader(positions, known, separator)
            reader.learn(self._block.cells(positions))
            cells, width = self._converted(positions, reader.one), len(positions)
            if width == 1:
                return list(map(list, cells))
            return [list(dict.fromkeys(chain(*cells[start : start + width]))) for start in range(0, len(cells), width)]
        marks = self._block.matrix(positions)
        if marks is None or marks.shape[1] != len(names) or not np.isin(marks, (0, 1)).all():
            marks = self._marks(positions)
        return [list(compress(names, row)) for row in marks.tolist()]

    def indicators(self, known: Sequence[str], columns: Spec | None = None, separator: str | None = None) -> np.ndarray:
        """The labels as bool `[B, len(known)]`."""
        index = self._reading.vocabulary(known).index
        result = np.zeros((len(self), len(known)), dtype=bool)
        labels = self.labels(columns, known, separator)
        rows = np.repeat(np.arange(len(self)), [len(names) for names in labels])
        result[rows, [index[name] for name in chain.from_iterable(labels)]] = True
        return result

    def numbers(self, columns: Spec, width: int | None = None, missing: bool = False) -> np.ndarray:
        """float64 `[B, k]`, from `k` columns or from one column of lists. `k` must be `width`, if that is given.

        Infinite values are refused. So are empty cells and NaN, unless `missing` lets them through as NaN.
        """
        positions = self._reading.columns.select(columns).positions
        if len(positions) > 1 and width not in (None, len(positions)):
            name = self._reading.source.name
            raise TableError(f"{name}: has {len(positions)} columns for {shown(columns)}, but {width} are needed")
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

    def _parsed(self, positions: Sequence[int], width: int | None) -> np.ndarray:
        values = self._block.cells(positions)
        if len(positions) == 1:
            values = self._entries(values, positions[0], width)
        reader = self._reading.number_reader(positions)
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
                self._converted([position], self._reading.number_reader([position]).one, entries, row)
                count = f"{len(entries)} number{'s' * (len(entries) != 1)}"
                raise self._error(row, position, f"holds {count}, but each row needs {width}")
        return list(chain.from_iterable(lists))

    def _marks(self, positions: Sequence[int]) -> np.ndarray:
        values = self._block.cells(positions)
        try:
            meaning = {value: is_on(value) for value in set(values)}
        except (CellError, TypeError):
            marks = self._converted(positions, is_on)  # Again in order, to name the first bad cell.
        else:
            marks = list(map(meaning.__getitem__, values))
        return np.array(marks, dtype=bool).reshape(len(self), -1)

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
        return TableError(f"{self.place(row)}: column {shown(self._reading.source.columns[position])} {cause}")
