"""What every format is reduced to: named columns, and blocks of numbered rows."""

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from conformal_torch.io.tables.limits import BATCH_CHARACTERS, HEAD_ROWS

ABSENT = object()
"""The value of a key that a JSON row lacks. Unlike an empty cell, it never means "no labels"."""


class Record(NamedTuple):
    number: int
    """The line or row, as an editor or a spreadsheet shows it."""
    cells: list[Any]
    characters: int


class Block:
    """Consecutive rows. `numbers` has the line or row of each."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.numbers: Sequence[int] = [record.number for record in records]
        self._rows = [record.cells for record in records]

    def cells(self, columns: Sequence[int]) -> list[Any]:
        """The values in these columns, row after row in one flat list."""
        picked = map(itemgetter(*columns), self._rows)
        return list(picked if len(columns) == 1 else chain.from_iterable(picked))

    def matrix(self, columns: Sequence[int]) -> np.ndarray | None:
        """The columns as float64 `[rows, k]`, if the format stores them as numbers."""
        return None


class RawTable:
    """A file's column names and cells, before any cell is given a meaning. `head` repeats its first rows."""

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

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


def take(records: Iterator[Record], rows: int, at_least: int = 1) -> list[Record]:
    """The next `rows` records, or fewer if they are long."""
    taken: list[Record] = []
    characters = 0
    for record in records:
        taken.append(record)
        characters += record.characters
        if len(taken) == rows or (characters > BATCH_CHARACTERS and len(taken) >= at_least):
            break
    return taken
