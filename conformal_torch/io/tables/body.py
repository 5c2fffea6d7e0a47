"""The rows under the header of a CSV file or a sheet: skips what is only layout, and refuses what does not fit."""

import re
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import Any

from conformal_torch.io.tables.cells import extent, folded, is_blank
from conformal_torch.io.tables.errors import TableError, shown
from conformal_torch.io.tables.raw_table import RawTable, Record

_FENCE = ["```"]  # Ends a block that was copied from Markdown.
_RULE = re.compile(r"\s*:?[-=]{2}[-=+:\s]*")
_SUMMARIES = ("total", "totals", "grand_total", "sum", "average", "mean")
_WORD = re.compile(r"[^\W\d]{2}")


class Body:
    """Tells the rows of data from the other rows under a header."""

    def __init__(self, table: RawTable, header: list[Record]) -> None:
        self._table, self._header = table, header
        self._headers = [_names(record.cells) for record in header] if len(table.columns) > 1 else []
        self._header_names = {name for names in self._headers for name in names} - {""}
        self._summary: tuple[int, str] | None = None

    def rows(self, records: Iterator[Record]) -> Iterator[Record]:
        """Yields the rows of data, each with a cell for every column."""
        table, width = self._table, len(self._table.columns)
        summaries = set(_SUMMARIES)
        for position, record in enumerate(records):
            cells = record.cells
            if cells == _FENCE or (position == 0 and _is_rule(cells)):
                continue
            lead = next(filterfalse(is_blank, cells))
            word = _name(lead)
            if word in self._header_names and self._repeats_header(record):
                continue
            if table.delimiter is None:
                cells.extend([None] * (width - len(cells)))
            if len(cells) != width:
                _check_width(table, self._header, record)
            # A word that earlier rows begin with too is a value, such as the rating "average".
            self._summary = None
            if word in summaries:
                summaries.remove(word)
                self._summary = (record.number, lead) if _is_numbers_beside(lead, cells) else None
            yield record
        if self._summary:
            raise TableError(
                f"{table.place(self._summary[0])}: {shown(self._summary[1])} looks like a summary of the rows above "
                "it. Delete that row, or rename it if it is data"
            )

    def admit(self, first_cells: list[str]) -> bool:
        """Takes rows of the right width that were split elsewhere, unless their first cells call for a closer look."""
        if not self._header_names.union(_SUMMARIES, _FENCE, [""]).isdisjoint(map(_name, set(first_cells))):
            return False
        self._summary = None
        return True

    def _repeats_header(self, record: Record) -> bool:
        """Whether the row is the header again, as in files that were joined end to end."""
        table, names = self._table, _names(record.cells)
        if names in self._headers:
            return True
        if len(self._header_names.intersection(names)) >= max(2, 0.75 * len(table.columns)):
            raise TableError(
                f"{table.place(record.number)}: is a second header, whose columns differ from those on {table.unit} "
                f"{self._header[-1].number}. Give the joined tables the same columns in the same order"
            )
        return False


def _name(cell: Any) -> str:
    return folded(str(cell or "")[:200]).strip('"')


def _names(cells: Sequence[Any]) -> list[str]:
    return [_name(cell) for cell in cells[: extent(cells)]]


def _is_rule(cells: Sequence[Any]) -> bool:
    """Whether these are the dashes that Markdown and database shells draw under a header."""
    return all(is_blank(cell) or (isinstance(cell, str) and _RULE.fullmatch(cell)) for cell in cells)


def _is_numbers_beside(lead: str, cells: Sequence[Any]) -> bool:
    others = [cell for cell in cells if cell is not lead and not is_blank(cell)]
    return bool(others) and not any(isinstance(cell, str) and _WORD.search(cell) for cell in others)


def _check_width(table: RawTable, header: list[Record], record: Record) -> None:
    cells, width, delimiter = record.cells, len(table.columns), table.delimiter
    if delimiter and (len(cells) < width or (len(cells) > len(header[-1].cells) and extent(cells) > width)):
        naming = f"the header on line {table.header_number}" if table.header_number else "--columns"
        advice = (
            f"Put double quotes around a cell that holds {delimiter!r}"
            if len(cells) > width
            else "The row is cut short, or is a note, or a cell with a line break lacks its double quotes"
        )
        raise TableError(
            f"{table.place(record.number)}: has {len(cells):,} cell{'s' * (len(cells) != 1)}, "
            f"but {naming} has {width:,}. {advice}"
        )
    # Notes further out are harmless. Right beside the table stands the rest of a cell that was split at its commas.
    if not is_blank(cells[width]):
        raise TableError(
            f"{table.place(record.number)}: has {shown(cells[width])} in column "
            f"{width + 1:,}, which has no name. If it is a note, name the column; if it is part of a cell, join them"
        )
