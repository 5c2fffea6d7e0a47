"""A table that is read once, in batches."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from conformal_torch.io.tables.batch import Batch, Reading
from conformal_torch.io.tables.columns import ColumnFinder, Spec
from conformal_torch.io.tables.errors import TableError
from conformal_torch.io.tables.formats import open_raw_table
from conformal_torch.io.tables.label_columns import label_candidates
from conformal_torch.io.tables.options import FormatOptions
from conformal_torch.io.tables.raw_table import RawTable


class Table(ColumnFinder):
    """An open table, as `open_table` gives it."""

    def __init__(self, raw: RawTable, decimal: str | None, stack: ExitStack) -> None:
        super().__init__(raw)
        self._reading = Reading(self, decimal, stack)
        self._stack, self._started = stack, False

    @property
    def head(self) -> Batch:
        """The first rows, which `batches` gives again."""
        return Batch(self._reading, self.raw.head, 0)

    def preview(self) -> Iterator[Batch]:
        """Yields the rows ahead of `batches`, from a pass of their own. Of a pipe, it yields only the `head`."""
        if self.raw.reopen is None:
            return iter([self.head])
        return Table(self.raw.reopen(), self._reading.numbers.mark, self._stack).batches()

    def label_candidates(self, known: Sequence[str]) -> list[Spec]:
        """The columns that could hold the labels. `Batch.labels` reads the first of them unasked."""
        return label_candidates(self, known)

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
    columns: str | Sequence[str] | None = None,
    live: bool = False,
) -> Iterator[Table]:
    """Opens JSON Lines, CSV, TSV, Parquet or xlsx, gzipped or not, or a folder of Parquet parts.

    The path `-` is standard input, and text is UTF-8 unless `encoding` is given. The other options are needed only
    where a file is ambiguous, and the error then names the one to give. `header_row` counts from 1. `columns` names
    the columns of a file that has no header. With `live`, a batch from a pipe ends where nothing more has arrived.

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
    names = columns.split(",") if isinstance(columns, str) else columns
    options = FormatOptions(encoding or "utf-8", delimiter, sheet, header_row, names, live)
    with ExitStack() as stack:
        yield Table(open_raw_table(os.fspath(path), stack, options), decimal, stack)
