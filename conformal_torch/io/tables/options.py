"""What the user may say about a file that is ambiguous."""

from collections.abc import Sequence
from typing import NamedTuple


class FormatOptions(NamedTuple):
    """The arguments of `open_table` that decide how a file is split into cells."""

    encoding: str
    delimiter: str | None
    sheet: str | None
    header_row: int | None
    columns: Sequence[str] | None
    live: bool

    @property
    def first_rows(self) -> int:
        """The number of rows up to the first row of data, where nothing stands above the header."""
        return 1 if self.columns and not self.header_row else 2
