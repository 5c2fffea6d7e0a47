"""A table that is read once, in batches."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from conformal_torch.io.tables.batch import Batch
from conformal_torch.io.tables.columns import Spec
from conformal_torch.io.tables.errors import TableError
from conformal_torch.io.tables.formats import open_source
from conformal_torch.io.tables.reading import Reading


class Table:
    """Made by `open_table`. Columns are named in any letter case; `*` is a wildcard and `a,b` names two."""

    def __init__(self, reading: Reading) -> None:
        self.name = reading.source.name
        self.columns = [name for name in reading.source.columns if name]
        self._reading = reading
        self._started = False

    def has(self, columns: Spec) -> bool:
        """Whether all of these columns exist."""
        return self._reading.columns.has(columns)

    def has_labels(self, known: Sequence[str]) -> bool:
        """Whether `Batch.labels` finds its columns unasked."""
        return self._reading.has_labels(known)

    def select(self, columns: Spec) -> list[str]:
        """The names as the file spells them."""
        return [self._reading.source.columns[position] for position in self._reading.columns.select(columns).positions]

    def suffixes(self, columns: Spec) -> list[str]:
        """What `*` matches in each name: `cs.LG` for `logit_*` and `logit_cs.LG`. A plain name gives itself."""
        return list(self._reading.columns.select(columns).suffixes)

    def batches(self, size: int = 1024) -> Iterator[Batch]:
        """Every row once, in order, `size` at a time, or fewer where rows are very long."""
        if size < 1:
            raise ValueError(f"the batch size must be at least 1, but is {size}")
        if self._started:
            raise RuntimeError(f"{self.name} was already read; open it again for a second pass")
        self._started = True
        rows = 0
        for block in self._reading.source.blocks(size):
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
        source = open_source(
            path, stack, encoding=encoding or "utf-8", delimiter=delimiter, sheet=sheet, header_row=header_row
        )
        yield Table(Reading(source, decimal, stack))
