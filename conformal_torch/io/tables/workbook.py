"""Reads one sheet of an xlsx workbook, row by row."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count, islice
from typing import IO, Any, BinaryIO

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.xml.functions import iterparse

from conformal_torch.io.tables.cells import PaddedNumber, Unreadable, filled, folded
from conformal_torch.io.tables.errors import TableError, listed, refusing, shown
from conformal_torch.io.tables.header import find_header, load_below_header, usual_names
from conformal_torch.io.tables.limits import HEAD_ROWS, MAX_SHEET_ROWS, MAX_WORKBOOK_BYTES
from conformal_torch.io.tables.raw_table import RawTable, Record

_PADDED_FORMAT = re.compile(r"00+(?:\.(0+))?")
_NO_RESULT = Unreadable("a formula with no saved result. Open the workbook in a spreadsheet program and save it")


def read_workbook(stream: BinaryIO, name: str, sheet: str | None, header_row: int | None, stack: ExitStack) -> RawTable:
    with _reporting_damage(name):
        # What `load_workbook` does, but the reader also knows which part of the archive holds each sheet.
        reader = ExcelReader(stream, read_only=True, data_only=True, keep_links=False)
        size = sum(part.file_size for part in stack.enter_context(reader.archive).infolist())
        if size > MAX_WORKBOOK_BYTES:
            raise TableError(
                f"{name}: unpacks to {size:,} bytes, and the limit is {MAX_WORKBOOK_BYTES:,}. Save it as CSV"
            )
        reader.read()
        parts = {each.name: link.target for each, link in reader.parser.find_sheets()}
    sheets = reader.wb.worksheets
    chosen = _only_table(sheets, name) if sheet is None else _named(sheets, sheet, name)
    if len(sheets) > 1:
        name = f"{name}, sheet {shown(chosen.title)}"
    with _reporting_damage(name), reader.archive.open(parts[chosen.title]) as xml:
        hidden = _HiddenValues(xml)
    return load_below_header(RawTable(name, "row"), hidden.filled_in(_records(chosen, name)), header_row)


@contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    message = f"{name}: is a zip file, but not a whole xlsx workbook. Unpack it, or save it as .xlsx or CSV"
    # Damage raises whatever zipfile, zlib or the XML parser happens to.
    with refusing(message, Exception), warnings.catch_warnings():
        # About styles and extensions that would be lost if the workbook were saved again.
        warnings.filterwarnings("ignore", module="openpyxl")
        yield


def _named(sheets: list[Any], wanted: str, name: str) -> Any:
    for sheet in sheets:
        if folded(sheet.title) == folded(wanted):
            return sheet
    raise TableError(f"{name}: has no sheet {wanted!r}. Its sheets are {listed([sheet.title for sheet in sheets])}")


def _only_table(sheets: list[Any], name: str) -> Any:
    """The sheet that looks most like data, beside covers and notes. Two alike are refused, so no rows are lost."""
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    if not visible:
        raise TableError(f"{name}: has no sheet with cells")
    if len(visible) == 1:
        return visible[0]
    ranks = [_rank(sheet, name) for sheet in visible]
    best = [sheet for sheet, rank in zip(visible, ranks, strict=True) if rank == max(ranks)]
    if len(best) > 1 and any(max(ranks)):
        raise TableError(f"{name}: has tables on the sheets {listed([s.title for s in best])}. Choose with --sheet")
    return best[0]


def _rank(sheet: Any, name: str) -> tuple[bool, bool, bool]:
    rows = [record.cells for record in islice(_records(sheet, name), HEAD_ROWS) if filled(record.cells)]
    if not rows:
        return False, False, False
    position = find_header(rows)
    has_rows = position + 1 < len(rows)
    named = any(usual_names(row) for row in rows[position : position + 2])
    return has_rows and named, has_rows and filled(rows[position]) > 1, True


def _records(sheet: Any, name: str) -> Iterator[Record]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
    rows = sheet.iter_rows()
    for number in count(1):
        with _reporting_damage(name):
            if (row := next(rows, None)) is None:
                return
            cells = [_value(cell) for cell in row]
        if number > MAX_SHEET_ROWS:
            raise TableError(f"{name}: goes beyond row {MAX_SHEET_ROWS:,}, the last of a sheet. Save it as CSV")
        yield Record(number, cells, sum(len(cell) if isinstance(cell, str) else 8 for cell in cells))


class _HiddenValues:
    """The cells that look empty to a streaming reader but are not: merged ones, and formulas with no result."""

    def __init__(self, xml: IO[bytes]) -> None:
        self._last_rows: dict[int, dict[int, int]] = defaultdict(dict)  # Of merged cells, by first row and column.
        self._no_result: dict[int, list[int]] = defaultdict(list)  # The columns, by row.
        for _, element in iterparse(xml):
            if element.tag.endswith("}mergeCell"):
                column, row, _, last_row = range_boundaries(element.get("ref"))
                self._last_rows[row][column - 1] = last_row
            elif element.tag.endswith("}row"):
                for cell in element.iterfind("{*}c[@r]/{*}f/.."):
                    if cell.get("t") != "str" and not cell.findtext("{*}v"):  # The result may be the empty text.
                        column, row, _, _ = range_boundaries(cell.get("r"))
                        self._no_result[row].append(column - 1)
                element.clear()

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


def _put(cells: list[Any], column: int, value: object) -> None:
    cells.extend([None] * (column + 1 - len(cells)))
    cells[column] = value


def _value(cell: Any) -> object:
    value = cell.value
    if value is None:
        return None
    if cell.data_type == "e":
        return Unreadable(f"the spreadsheet error {value}")
    if isinstance(value, str):
        return unescape(value)  # Excel writes a carriage return as _x000D_.
    if cell.data_type == "n" and (padding := _PADDED_FORMAT.fullmatch(cell.number_format)):
        number = PaddedNumber(value)
        number.text = f"{value:0{len(padding[0])}.{len(padding[1] or '')}f}"
        return number if float(number.text) == value else value
    return value
