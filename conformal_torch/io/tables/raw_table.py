"""What every format is reduced to: named columns, and blocks of numbered rows."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from conformal_torch.io.tables.errors import TableError, shown
from conformal_torch.io.tables.limits import BATCH_CHARACTERS, HEAD_ROWS

ABSENT = object()
"""The value of a key that a JSON row lacks. Unlike an empty cell, it never means "no labels"."""


class Record(NamedTuple):
    number: int
    """The line or row, as an editor or a spreadsheet shows it."""
    cells: list[Any]
    characters: int
    line: str = ""
    """The text, if the row is one line of a text file."""
    pauses: bool = False
    """Whether the row comes from a pipe whose next row had not arrived, and may be waiting for an answer."""


class Block:
    """Consecutive rows. `numbers` has the line or row of each."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.numbers: Sequence[int] = [record.number for record in records]
        self._rows = [record.cells for record in records]

    def cells(self, columns: Sequence[int]) -> list[Any]:
        """The values in these columns, row after row in one flat list."""
        picked = map(itemgetter(*columns), self._rows)
        return list(picked if len(columns) == 1 else chain.from_iterable(picked))

    def matrix(self, columns: Sequence[int], decimal_point: bool) -> np.ndarray | None:
        """The columns as float64 `[rows, k]`, or None if they must be read cell by cell.

        `decimal_point` says that a point in a text is known to mark decimals.
        """
        return None


class RawTable:
    """A file's column names and cells, before any cell is given a meaning. `head` repeats its first rows."""

    has_nulls = False
    """Whether None is a null, as in JSON and Parquet. In a sheet it is an empty cell."""
    index: tuple[int, ...] = ()
    """The columns that hold a data frame's index or R's row names."""
    reopen: Callable[[], "RawTable"] | None = None
    """Starts another pass over the rows, unless they come from a pipe."""

    def __init__(self, name: str, unit: str, delimiter: str | None = None) -> None:
        self.name, self.unit, self.delimiter = name, unit, delimiter
        self.columns: list[str] = []
        self.header_number: int | None = None
        self.load(iter(()))

    def load(self, records: Iterator[Record]) -> "RawTable":
        head = take(records, HEAD_ROWS)
        self.head, self._records = Block(head), chain(head, records)
        return self

    def blocks(self, rows: int) -> Iterator[Block]:
        while taken := take(self._records, rows):
            yield Block(taken)

    def class_names(self, position: int) -> list[str] | None:
        """What the numbers in a column stand for, if the file says."""
        return None

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def cell_error(self, number: int, position: int, cause: str) -> TableError:
        return TableError(f"{self.place(number)}: column {shown(self.columns[position])} {cause}")


def take(records: Iterator[Record], rows: int, at_least: int = 1) -> list[Record]:
    """The next `rows` records, or fewer if they are long or a pipe pauses."""
    taken: list[Record] = []
    characters = 0
    for record in records:
        taken.append(record)
        characters += record.characters
        if len(taken) == rows or ((characters > BATCH_CHARACTERS or record.pauses) and len(taken) >= at_least):
            break
    return taken
