"""Consecutive rows of a table, as ids, texts, labels, groups and numbers."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache, cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from conformal_torch.io.tables import asrs
from conformal_torch.io.tables.cells import Unreadable, as_text, has_clock, is_blank, unexpected, with_clock
from conformal_torch.io.tables.columns import ColumnFinder, Spec
from conformal_torch.io.tables.errors import CellError, TableError, shown
from conformal_torch.io.tables.group_names import GroupNames
from conformal_torch.io.tables.ids import SeenIds
from conformal_torch.io.tables.label_columns import LabelColumns, Truth
from conformal_torch.io.tables.numeric import NumberReader, as_list, may_be_numbers
from conformal_torch.io.tables.raw_table import ABSENT, Block
from conformal_torch.io.tables.times import TimeReader, Times

T = TypeVar("T")

# The columns that are read when none are named: the first entry that the table has.
_IDS = ("id", asrs.ID)
_TEXTS: tuple[Spec, ...] = ("text", asrs.TEXTS, asrs.TEXTS[0], ["title", "abstract"], "abstract")


class RowLabels(NamedTuple):
    """The labels of `B` rows."""

    names: list[tuple[str, ...] | None]
    """Each row's labels, or None where any of them is unknown."""
    form: Literal["columns", "lists", "text"]
    """How the labels so far were written: as 0/1 columns, in lists or objects, or as text with a separator."""
    classes: list[str] | None
    """The names of the class numbers, if the file gives them."""


class Reading:
    """What one pass over a table decides once and keeps for all of its batches."""

    def __init__(self, table: ColumnFinder, decimal: str | None, stack: ExitStack) -> None:
        self.table = table
        self.widths: dict[tuple[int, ...], int] = {}
        self.numbers = NumberReader(decimal, table.raw)
        self.seen_ids = cache(lambda _positions: stack.enter_context(closing(SeenIds())))
        self.group_names: dict[tuple[int, ...], GroupNames] = {}
        self.time_readers = cache(lambda position, form: TimeReader(table.raw, position, self.numbers, form))
        self.has_clocks = cache(lambda position: any(map(has_clock, table.raw.head.cells([position]))))
        self.label_columns = cache(lambda *arguments: LabelColumns(table, *arguments))

    @cached_property
    def row_names(self) -> tuple[int, ...]:
        """The columns of an index that tells the rows apart. An unnamed one that only counts them says nothing."""
        raw = self.table.raw
        try:
            names = list(zip(*(map(as_text, raw.head.cells([position])) for position in raw.index), strict=True))
        except CellError:
            return ()
        counts = any(names == [(str(start + row),) for row in range(len(names))] for start in (0, 1))
        if counts and not any(raw.columns[position] for position in raw.index):
            return ()
        return raw.index if len(set(names)) == len(names) and all(map(all, names)) else ()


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

    def ids(self, columns: Spec | None = None) -> list[str]:
        """Each row's id: the column `id`, or a data frame's index, or else its number from 1.

        Several columns are joined by ` / `. Empty ids are refused, and so are repeated ones outside an index.
        """
        spec = columns or self._table.first(_IDS)
        positions = self._table.find(spec).positions if spec else self._reading.row_names
        if not positions:
            return [str(self._rows_before + row + 1) for row in range(len(self))]
        ids = self._joined(positions, are_ids=True)
        if spec and (repeat := self._reading.seen_ids(positions).add(ids, self._block.numbers)):
            row, first = repeat
            raise TableError(
                f"{self.place(row)}: the id {shown(ids[row])} is a duplicate of {self._raw.unit} {first}. "
                "If several columns name a row together, give them as --id-column a,b"
            )
        return ids

    def texts(self, columns: Spec | None = None, missing: bool = False) -> list[str]:
        """Each row's text, from `text` or `title` and `abstract`. Several columns are joined by an empty line.

        An empty text is refused, unless `missing` lets it through.
        """
        advice = "" if columns else "Name the text's column with --text-column"
        positions = self._table.find(columns or self._table.first(_TEXTS) or "text", advice).positions
        parts = zip(
            *(self._converted([position], _text_or_nothing if missing else as_text) for position in positions),
            strict=True,
        )
        texts = ["\n\n".join(filter(None, row)) for row in parts]
        if not missing and not all(texts):
            names = " and ".join(shown(self._raw.columns[position]) for position in positions)
            place = self.place(texts.index(""))
            raise TableError(f"{place}: the text in {names} is empty. Leave such rows out with --skip-empty-texts")
        return texts

    def groups(self, columns: Spec, known: Sequence[str] = ()) -> list[str]:
        """Each row's group, with several columns joined by ` / `. An empty cell is refused.

        Names that differ only in letter case or spacing are one group, spelled as in `known` or as it first appears.
        """
        positions = self._table.find(columns).positions
        if positions not in self._reading.group_names:
            self._reading.group_names[positions] = GroupNames(known)
        return list(map(self._reading.group_names[positions].__getitem__, self._joined(positions)))

    def times(self, column: str, date_format: str | None = None) -> Times:
        """Each row's time, from numbers or dates. `date_format` is `day-first`, `month-first` or a strptime pattern."""
        position = self._one_column(column)
        reader = self._reading.time_readers(position, date_format)
        return Times(np.array(self._converted([position], reader.one), dtype=np.float64), reader.are_dates)

    def written(self, columns: Spec) -> dict[str, list[str]]:
        """Any cells as text, by column. Lists and objects are JSON, and a cell without a value is empty."""
        positions = self._table.find(columns).positions
        return {self._raw.columns[each]: list(map(_written, self._block.cells([each]))) for each in positions}

    def has_numbers(self, column: str) -> bool:
        """Whether a column holds anything but words and dates. One that is empty may yet be for numbers."""
        cells = [cell for cell in self._block.cells(self._table.find([column]).positions) if not is_blank(cell)]
        return not cells or any(map(may_be_numbers, cells))

    def labels_without_column(self, known: Sequence[str], columns: Spec | None = None) -> list[str]:
        """The `known` labels that have no 0/1 column, where the labels have that form."""
        names = self._label_columns(columns, known, None, True).names
        return [] if names is None else sorted(set(known) - set(names))

    def labels(
        self, columns: Spec | None = None, known: Sequence[str] | None = None, separator: str | None = None
    ) -> list[list[str]]:
        """Each row's label names, from a column of lists or joined strings, numbered columns, or 0/1 columns.

        With `known`, names come back in its spelling, and any other name is refused. So are unknown labels.
        """
        found = self._label_columns(columns, known, separator, False)
        names = found.labels(self._block)
        if None in names:
            raise found.unknown_error(self._block, names.index(None))
        return [list(row or ()) for row in names]

    def row_labels(self, columns: Spec | None, known: Sequence[str] | None, separator: str | None) -> RowLabels:
        """Reads as `labels` does, but lets unknown labels through."""
        found = self._label_columns(columns, known, separator, False)
        names = found.labels(self._block)
        if found.names is not None:
            return RowLabels(names, "columns", None)
        return RowLabels(names, "lists" if found.reader.has_lists else "text", found.classes)

    def indicators(self, known: Sequence[str], columns: Spec | None = None, separator: str | None = None) -> np.ndarray:
        """The labels as bool `[B, len(known)]`. Unknown labels and other labels are refused."""
        truth = self.truth(known, columns, separator)
        if truth.unknown.any():
            found = self._label_columns(columns, known, separator, False)
            raise found.unknown_error(self._block, int(truth.unknown.argmax()))
        return truth.indicators

    def truth(
        self,
        known: Sequence[str],
        columns: Spec | None = None,
        separator: str | None = None,
        others: bool = False,
        stand_ins: Mapping[str, str] | None = None,
    ) -> Truth:
        """Reads as `indicators` does, but lets unknown labels through and, with `others`, those that are not known.

        Each name in `stand_ins` is read as the known label that it maps to.
        """
        return self._label_columns(columns, known, separator, others, stand_ins).truth(self._block)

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
        reader = self._reading.numbers
        if self._raw.delimiter:
            self._learn_decimal_mark(positions)
        matrix = self._block.matrix(positions, decimal_point=reader.mark == ".")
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
            elif value is ABSENT or isinstance(value, Unreadable):
                cause = str(unexpected(value, "a number"))
            else:
                cause = "is empty" if is_blank(value) else f"holds {shown(value)}, which is not a finite number"
            raise self._error(row, position, cause)
        return matrix

    def _one_column(self, spec: Spec) -> int:
        positions = self._table.find(spec).positions
        if len(positions) > 1:
            raise TableError(f"{self._raw.name}: {shown(spec)} names {len(positions)} columns, but one is needed")
        return positions[0]

    def _label_columns(
        self,
        columns: Spec | None,
        known: Sequence[str] | None,
        separator: str | None,
        others: bool,
        stand_ins: Mapping[str, str] | None = None,
    ) -> LabelColumns:
        spec = columns if columns is None or isinstance(columns, str) else tuple(columns)
        names = None if known is None else tuple(known)
        return self._reading.label_columns(spec, names, separator, others, tuple((stand_ins or {}).items()))

    def _learn_decimal_mark(self, positions: tuple[int, ...]) -> None:
        if self._reading.numbers.mark is None and positions not in self._reading.widths:
            self._reading.numbers.learn(
                chain.from_iterable(as_list(cell, None) for cell in self._raw.head.cells(positions))
            )

    def _parsed(self, positions: tuple[int, ...], width: int | None) -> np.ndarray:
        reader, values = self._reading.numbers, self._block.cells(positions)
        self._learn_decimal_mark(positions)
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

    def _joined(self, positions: Sequence[int], are_ids: bool = False) -> list[str]:
        columns = [self._filled_texts(position, are_ids) for position in positions]
        return columns[0] if len(columns) == 1 else list(map(" / ".join, zip(*columns, strict=True)))

    def _filled_texts(self, position: int, are_ids: bool) -> list[str]:
        texts = self._converted([position], with_clock if are_ids and self._reading.has_clocks(position) else as_text)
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
            converted.extend(map(convert, values))  # It keeps those before an error.
        except CellError as error:
            row = len(converted) // (len(values) // len(self)) if row is None else row
            raise self._error(row, positions[len(converted) % len(positions)], str(error)) from None
        return converted

    def _error(self, row: int, position: int, cause: str) -> TableError:
        return self._raw.cell_error(self._block.numbers[row], position, cause)


def _written(value: object) -> str:
    if isinstance(value, list | dict):
        return as_text(json.dumps(value, ensure_ascii=False, default=str, skipkeys=True))
    if isinstance(value, float) and math.isfinite(value) and not value.is_integer():
        return f"{value:.15g}"  # As many digits as a spreadsheet shows.
    try:
        return as_text(value)
    except CellError:
        return ""


def _text_or_nothing(value: object) -> str:
    return "" if value is ABSENT else as_text(value)
