"""Writes rows of cells as a workbook that is ready to be filtered, sorted and read."""

import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Alignment, Font, NamedStyle
from openpyxl.styles.fonts import DEFAULT_FONT
from openpyxl.utils import get_column_letter

from conformal_torch.core.console import say
from conformal_torch.io.spreadsheet_cells import MOST_ROWS, Cells, fitted, header, is_formula

_CREATOR = "conformal-torch"
_NARROWEST, _WIDEST = 8, 80
# XML has no way to hold these characters, so workbooks spell them out. A text that looks spelled out is protected.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_SAVED_BY_US = re.compile(rf"<cp:lastModifiedBy[^>]*>{_CREATOR}<".encode())


def write_xlsx(shards: Iterable[list[Cells]], path: Path, types: Mapping[str, Any]) -> None:
    """Writes one sheet, and more if the rows exceed what a sheet holds."""
    book, names, sheets = Workbook(write_only=True), list(header(types)), list[_Sheet]()
    book.properties.creator = book.properties.lastModifiedBy = _CREATOR
    wrapped = Alignment(vertical="top", wrap_text=True)
    for name, font in (("Answer", DEFAULT_FONT), ("Column name", Font(name=DEFAULT_FONT.name, size=11, bold=True))):
        book.add_named_style(NamedStyle(name, font=font, alignment=wrapped))
    with ExitStack() as unfinished:
        for rows in shards:
            for row in rows:
                if not sheets or sheets[-1].rows == MOST_ROWS:
                    sheets.append(_Sheet(book, names, rows))
                    unfinished.callback(sheets[-1].close)
                sheets[-1].append(row)
        if not sheets:
            _Sheet(book, names, []).close()
    book.save(path)
    if len(sheets) > 1:
        say(f"a sheet holds {MOST_ROWS:,} rows, so the answers go on over {len(sheets)} sheets")


def is_untouched_xlsx(path: Path) -> bool:
    """Says whether `write_xlsx` was the last to save this workbook. A person's work on it is theirs."""
    with (
        suppress(zipfile.BadZipFile, KeyError),
        zipfile.ZipFile(path) as archive,
        archive.open("docProps/core.xml") as properties,
        archive.open("xl/worksheets/sheet1.xml") as sheet,
    ):
        # Some programs keep the properties when they save a workbook again, but they state each sheet's dimensions.
        return bool(_SAVED_BY_US.search(properties.read(4096))) and b"<dimension" not in sheet.read(4096)
    return False


class _Sheet:
    def __init__(self, book: Workbook, names: list[str], sample: list[Cells]) -> None:
        number = len(book.worksheets) + 1
        self._sheet, self._columns = book.create_sheet(f"Queue {number}" if number > 1 else "Queue"), len(names)
        self._sheet.freeze_panes = "B2"
        for place, name in enumerate(names):
            lengths = sorted(len(str(row[place])) for row in sample) or [0]
            # With room for the filter's button, and for a wider font where Calibri is missing.
            width = 1.25 * max(len(name) + 3, lengths[len(lengths) * 9 // 10] + 1, _NARROWEST)
            self._sheet.column_dimensions[get_column_letter(place + 1)].width = min(width, _WIDEST)
        self.rows = 0
        self.append(names, "Column name")

    def append(self, row: Cells, style: str = "Answer") -> None:
        self._sheet.append([self._cell(value, style) for value in row])
        self.rows += 1

    def close(self) -> None:
        self._sheet.auto_filter.ref = f"A1:{get_column_letter(self._columns)}{self.rows}"
        self._sheet.close()

    def _cell(self, value: Any, style: str) -> Any:
        if value is None or value == "":
            return None
        is_text = isinstance(value, str)
        cell = WriteOnlyCell(self._sheet, fitted(_ESCAPED.sub(_spelled_out, value)) if is_text else value)
        cell.style = style
        if is_text:
            cell.data_type = "s"  # openpyxl takes "=1" for a formula, and "#N/A" for an error.
            if is_formula(value):
                cell.quotePrefix = True  # It then stays text after an edit, too.
        return cell


def _spelled_out(match: re.Match[str]) -> str:
    return f"_x{ord(match[0]):04X}_"
