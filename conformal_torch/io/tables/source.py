"""What every format is reduced to: named columns, and blocks of numbered rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from conformal_torch.io.tables.limits import BATCH_CHARACTERS, HEAD_ROWS

ABSENT = object()
"""The value of a key that a JSON row lacks. Unlike an empty cell, it never means "no labels"."""


class Record(NamedTuple):
    number: int
    """The line or row, as an editor or a spreadsheet shows it."""
    cells: list[Any]
    characters: int


class Block(Protocol):
    """Consecutive rows."""

    @property
    def numbers(self) -> Sequence[int]:
        """The line or row of each."""

    def cells(self, columns: Sequence[int]) -> list[Any]:
        """The values in these columns, row after row in one flat list."""

    def matrix(self, columns: Sequence[int]) -> np.ndarray | None:
        """The columns as float64 `[rows, k]`, if the format stores them as numbers."""


@dataclass
class Source:
    name: str
    columns: list[str]
    head: Block
    """The first rows, which `blocks` gives again."""
    blocks: Callable[[int], Iterator[Block]]
    unit: str = "line"
    header_number: int | None = None
    delimiter: str | None = None

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


class RecordBlock:
    """A block of the formats that are read row by row."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.numbers = [record.number for record in records]
        self._rows = [record.cells for record in records]

    def cells(self, columns: Sequence[int]) -> list[Any]:
        picked = map(itemgetter(*columns), self._rows)
        return list(picked if len(columns) == 1 else chain.from_iterable(picked))

    def matrix(self, columns: Sequence[int]) -> None:
        return None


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


def record_source(name: str, columns: list[str], records: Iterator[Record], unit: str) -> Source:
    head = take(records, HEAD_ROWS)
    everything = chain(head, records)

    def blocks(rows: int) -> Iterator[Block]:
        while taken := take(everything, rows):
            yield RecordBlock(taken)

    return Source(name, columns, RecordBlock(head), blocks, unit)
