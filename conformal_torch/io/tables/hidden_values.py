"""The cells of a sheet that are not what a streaming reader sees: merged ones, and formulas with no result."""

from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any

from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries
from openpyxl.xml.functions import iterparse

from conformal_torch.io.tables.cells import Unreadable, filled
from conformal_torch.io.tables.raw_table import Record

_NO_RESULT = Unreadable(
    "a formula with no saved result. Open the workbook in a spreadsheet program, recalculate it and save it"
)


class HiddenValues:
    """Finds such cells in a sheet's XML. Rows count from 1 and columns from 0.

    A workbook that `awaits_calculation` was written by a program that cannot compute, and that stores 0 for each
    formula unless it is given the result. So a column whose formulas are all 0 has no results.
    """

    def __init__(self, xml: IO[bytes], awaits_calculation: bool) -> None:
        self._last_rows: dict[int, dict[int, int]] = defaultdict(dict)  # Of merged cells, by first row and column.
        self._no_result: dict[int, list[int]] = defaultdict(list)  # The columns, by row.
        zeros: dict[int, list[int]] = defaultdict(list)  # The rows, by column.
        computed: set[int] = set()
        row = 0
        for _, element in iterparse(xml):
            if element.tag.endswith("}mergeCell"):
                column, first_row, _, last_row = range_boundaries(element.get("ref"))
                if last_row > first_row:
                    self._last_rows[first_row][column - 1] = last_row
            elif element.tag.endswith("}row"):
                row = int(float(element.get("r", row + 1)))
                for column, result in _formulas(element):
                    if result is None:
                        self._no_result[row].append(column)
                    elif awaits_calculation and result in ("", "0"):
                        zeros[column].append(row)
                    else:
                        computed.add(column)
                element.clear()
        for column in zeros.keys() - computed:
            for row in zeros[column]:
                self._no_result[row].append(column)

    def filled_in(self, records: Iterator[Record]) -> Iterator[Record]:
        """Yields the records as the sheet shows them, so a merged cell's value counts in each of its rows."""
        merged: dict[int, tuple[int, object]] = {}
        for record in records:
            number, cells = record.number, record.cells
            for column in self._no_result.get(number, ()):
                _put(cells, column, _NO_RESULT)
            merged = {column: span for column, span in merged.items() if span[0] >= number}
            if merged and filled(cells):  # Else the merge only makes one row taller.
                for column, (_, value) in merged.items():
                    _put(cells, column, value)
            for column, last in self._last_rows.get(number, {}).items():
                merged[column] = last, cells[column] if column < len(cells) else None
            yield record


def _formulas(row: Any) -> Iterator[tuple[int, str | None]]:
    """Yields the column and the stored result of each formula. A cell need not state its place."""
    column = 0
    for cell in row if row.find("*/{*}f") is not None else ():
        column = coordinate_to_tuple(cell.get("r"))[1] if cell.get("r") else column + 1
        if cell.find("{*}f") is not None:
            yield column - 1, cell.findtext("{*}v") or ("" if cell.get("t") == "str" else None)


def _put(cells: list[Any], column: int, value: object) -> None:
    cells.extend([None] * (column + 1 - len(cells)))
    cells[column] = value
