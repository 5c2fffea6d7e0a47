"""A table that is read once, in batches."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from conformal_torch.io.tables.batch import Batch, Reading
from conformal_torch.io.tables.columns import ColumnFinder
from conformal_torch.io.tables.errors import TableError
from conformal_torch.io.tables.formats import open_raw_table
from conformal_torch.io.tables.label_columns import has_labels
from conformal_torch.io.tables.raw_table import RawTable


class Table(ColumnFinder):
    """An open table, as `open_table` gives it."""

    def __init__(self, raw: RawTable, decimal: str | None, stack: ExitStack) -> None:
        super().__init__(raw)
        self._reading = Reading(self, decimal, stack)
        self._started = False

    def has_labels(self, known: Sequence[str]) -> bool:
        """Whether `Batch.labels` finds its columns unasked."""
        return has_labels(self, known)

    def batches(self, size: int = 1024) -> Iterator[Batch]:
        """Yields every row once, in order, `size` at a time, or fewer where rows are very long."""
        if size < 1:
            raise ValueError(f"the batch size must be at least 1, but is {size}")
        if self._started:
            raise RuntimeError(f"{self.name} was already read; open it again for a second pass")
        self._started = True
        rows = 0
        for block in self.raw.blocks(size):
            yield Batch(self._reading, block, rows)
            rows += len(block.numbers)


@contextmanager
def open_table(
    path: str | os.PathLike[str],
    *,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    header_row: int | None = None,
) -> Iterator[Table]:
    """Opens JSON Lines, CSV, TSV, Parquet or xlsx, gzipped or not. The path `-` is standard input.

    Text is UTF-8 unless `encoding` is given. The other options are needed only where a file is ambiguous, and the
    error then names the one to give. `header_row` counts from 1.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "scores.csv")
    ...     _ = path.write_text("March run\\nID;Labels;logit_a;logit_b\\n007;a|b;0,5;-1,25\\n")
    ...     with open_table(path) as table:
    ...         for batch in table.batches():
    ...             print(batch.ids(), batch.labels(), batch.numbers("logit_*").tolist())
    ['007'] [['a', 'b']] [[0.5, -1.25]]
    """
    if decimal not in (None, ".", ","):
        raise TableError(f"--decimal must be '.' or ',', but is {decimal!r}")
    with ExitStack() as stack:
        raw = open_raw_table(os.fspath(path), stack, encoding or "utf-8", delimiter, sheet, header_row)
        yield Table(raw, decimal, stack)
