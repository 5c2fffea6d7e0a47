"""A table in a text file, whose regular batches pyarrow reads. Any other batch is read row by row."""

from collections.abc import Iterator
from itertools import chain, islice

from conformal_torch.io.tables.limits import BATCH_CHARACTERS
from conformal_torch.io.tables.lines import Lines
from conformal_torch.io.tables.raw_table import Block, RawTable, Record, take

_LEAST_FOR_PYARROW = 50_000
"""Fewer characters than this in a batch are not worth the call, or the import."""


class LineTable(RawTable):
    """Both ways give the same batches, rows and errors, since only the slow one ever words an error."""

    def __init__(self, lines: Lines, delimiter: str | None = None) -> None:
        super().__init__(lines.name, "line", delimiter)
        self._lines = lines

    def regular_block(self, lines: list[str], first: int) -> Block | None:
        """The lines from number `first` on as a block, or None unless each is surely one row."""
        raise NotImplementedError

    def blocks(self, rows: int) -> Iterator[Block]:
        waiting = list(islice(self._records, len(self.head.numbers)))
        done = 0  # The last line of the rows so far, if it is known.
        while True:
            if block := self._next_regular_block(waiting, done, rows):
                waiting, done = [], block.numbers[-1]
            elif taken := take(chain(waiting, self._records), rows):
                block, waiting, done = Block(taken), waiting[len(taken) :], taken[-1].number
            else:
                return
            yield block

    def _next_regular_block(self, waiting: list[Record], done: int, rows: int) -> Block | None:
        first = waiting[0].number if waiting else done + 1
        lines = [record.line for record in waiting]
        # Only where the row-by-row reader holds nothing that it has not given yet.
        if self._lines.is_live or len(lines) >= rows or not all(lines) or first + len(lines) != self._lines.number + 1:
            return None
        if (characters := sum(map(len, lines))) > BATCH_CHARACTERS:
            return None
        coming = self._lines.peek(rows - len(lines), characters)
        if characters + sum(map(len, coming)) < _LEAST_FOR_PYARROW or self._lines.has_failed:
            return None
        if block := self.regular_block(lines + coming, first):
            self._lines.skip(len(coming))
        return block
