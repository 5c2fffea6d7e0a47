"""Reads one sheet of an xlsx workbook, row by row."""

import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count, islice
from typing import Any, BinaryIO

from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import REL_NS, SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import fromstring, iterparse

from conformal_torch.io.tables.cells import PaddedNumber, Unreadable, filled, folded
from conformal_torch.io.tables.errors import TableError, listed, refusing, shown
from conformal_torch.io.tables.header import find_header, load_below_header, usual_names
from conformal_torch.io.tables.hidden_values import HiddenValues
from conformal_torch.io.tables.limits import HEAD_ROWS, MAX_SHEET_ROWS, MAX_WORKBOOK_BYTES
from conformal_torch.io.tables.options import FormatOptions
from conformal_torch.io.tables.raw_table import RawTable, Record
from conformal_torch.io.tables.unread import unread_format

_PADDED_FORMAT = re.compile(r"00+(?:\.(0+))?")
_STRICT_NAMESPACES = {
    b"http://purl.oclc.org/ooxml/spreadsheetml/main": SHEET_MAIN_NS.encode(),
    b"http://purl.oclc.org/ooxml/officeDocument/relationships": REL_NS.encode(),
}


class _Reader(ExcelReader):
    """What `load_workbook` uses. It also knows which part of the archive holds each sheet."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, read_only=True, data_only=True, keep_links=False)

    def read_strings(self) -> None:
        """Keeps the escapes. openpyxl drops the one that protects a literal `_x0020_`, which then becomes a space."""
        if part := self.package.find(SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as xml:
                for _, element in iterparse(xml):
                    if element.tag.endswith("}si"):
                        self.shared_strings.append(Text.from_tree(element).content)
                        element.clear()


def read_workbook(stream: BinaryIO, name: str, options: FormatOptions, stack: ExitStack) -> RawTable:
    with _reporting_damage(name):
        reader = _Reader(_ordinary_workbook(stream, name, stack))
        stack.enter_context(reader.archive)
        reader.read()
        parts = {each.name: link.target for each, link in reader.parser.find_sheets()}
        # From the XML, because openpyxl sets the flag by default.
        calculation = fromstring(reader.archive.read(reader.parser.workbook_part_name)).find("{*}calcPr")
    sheets = reader.wb.worksheets
    chosen = _only_table(sheets, name) if options.sheet is None else _named(sheets, options.sheet, name)
    if len(sheets) > 1:
        name = f"{name}, sheet {shown(chosen.title)}"
    with _reporting_damage(name), reader.archive.open(parts[chosen.title]) as xml:
        hidden = HiddenValues(xml, calculation is not None and calculation.get("fullCalcOnLoad") in ("1", "true"))
    table = RawTable(name, "row")
    load_below_header(table, hidden.filled_in(_records(chosen, name)), options)
    return table


def _ordinary_workbook(stream: BinaryIO, name: str, stack: ExitStack) -> BinaryIO:
    """The workbook itself, or a copy with the usual namespaces if it was saved as Strict Open XML."""
    with zipfile.ZipFile(stream) as archive:
        is_workbook = name.lower().endswith((".xlsx", ".xlsm")) or "xl/workbook.xml" in archive.namelist()
        if not is_workbook and (named := unread_format(name)):
            raise named
        size = sum(part.file_size for part in archive.infolist())
        if size > MAX_WORKBOOK_BYTES:
            raise TableError(
                f"{name}: unpacks to {size:,} bytes, and the limit is {MAX_WORKBOOK_BYTES:,}. Save it as CSV"
            )
        if "_rels/.rels" not in archive.namelist() or b"purl.oclc.org/ooxml" not in archive.read("_rels/.rels"):
            return stream
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with zipfile.ZipFile(copy, "w") as renamed:
            for part in archive.namelist():
                with archive.open(part) as old, renamed.open(part, "w", force_zip64=True) as new:
                    start = old.read(1 << 20)  # Namespaces are declared at the top, and lists of links are short.
                    for strict, usual in _STRICT_NAMESPACES.items():
                        start = start.replace(strict, usual)
                    new.write(start)
                    shutil.copyfileobj(old, new)
        return copy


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
