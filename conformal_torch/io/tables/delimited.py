"""Reads CSV and TSV. The standard library splits irregular rows, because it alone lets an error name its line."""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from conformal_torch.io.tables.cells import extent, filled
from conformal_torch.io.tables.errors import TableError
from conformal_torch.io.tables.header import find_header, has_row_names, load_below_header, usual_names
from conformal_torch.io.tables.limits import HEAD_ROWS, MAX_ROW_CHARACTERS, row_too_long
from conformal_torch.io.tables.line_table import LineTable
from conformal_torch.io.tables.lines import Lines
from conformal_torch.io.tables.options import FormatOptions
from conformal_torch.io.tables.raw_table import Block, RawTable, Record

if TYPE_CHECKING:
    from conformal_torch.io.tables.regular_csv import RegularSplitter

_DELIMITERS = "\t,;|"
_SPELLED = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_KEPT_AS_TEXT = re.compile(r'="([^"]*)"')
_QUOTED_WITH_BACKSLASHES = r'"(?>(?:[^"\\]++|\\.)*)"'
_QUOTED = r'"(?>(?:[^"]++|"")*)"'
_QUOTED_AND_SPACED = re.compile(r'"[^"]*"( "[^"]*")+\s*')


class _DelimitedTable(LineTable):
    def __init__(self, lines: Lines, delimiter: str, options: FormatOptions) -> None:
        super().__init__(lines, delimiter)
        self._body = load_below_header(self, _records(lines, delimiter), options)

    def regular_block(self, lines: list[str], first: int) -> Block | None:
        block = self._splitter.block(lines, first)
        return block if block is not None and self._body.admit(block.cells([0])) else None

    @cached_property
    def _splitter(self) -> "RegularSplitter":
        from conformal_torch.io.tables.regular_csv import RegularSplitter

        return RegularSplitter(len(self.columns), str(self.delimiter))


def read_delimited(lines: Lines, options: FormatOptions) -> RawTable:
    delimiter, header_row = options.delimiter, options.header_row
    # The module's own limit of 128 KiB is below a long document. Ours is applied in `_records`.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    if hint := _EXCEL_HINT.fullmatch("".join(lines.peek(1))):
        next(lines)
        delimiter = delimiter or hint[1]
    if delimiter is None:
        skipped = max((header_row or 0) - 1 - lines.number, 0)
        sample = lines.peek(skipped + HEAD_ROWS, needed=options.first_rows)[skipped:]
        from_r = bool(sample) and _QUOTED_AND_SPACED.fullmatch(sample[0])  # As `write.table` writes by default.
        delimiter = max(_DELIMITERS + " " * bool(from_r), key=lambda each: _fit(sample, each, options.columns))
    delimiter = _SPELLED.get(delimiter.lower(), delimiter)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise TableError(f"--delimiter must be one character or 'tab', but is {delimiter!r}")
    return _DelimitedTable(lines, delimiter, options)


def _fit(sample: list[str], delimiter: str, names: Sequence[str] | None) -> tuple[bool, bool, float, int]:
    """Ranks a delimiter by whether it gives a header, and rows as long as that header."""
    rows = [row for row in csv.reader(sample, delimiter=delimiter, skipinitialspace=True) if any(map(str.strip, row))]
    if not rows:
        return False, False, 0.0, 0
    if names is not None:
        rows.insert(0, list(names))
    elif has_row_names(rows, delimiter, all(line.startswith('"') for line in sample[:2])):
        rows[0].insert(0, "")
    position = 0 if names else find_header(rows)
    header = rows[position]
    width = extent(header)
    agreeing = sum(extent(row) <= width <= len(row) for row in rows[position:])
    splits = width > 1 and 2 * agreeing >= len(rows) - position
    return usual_names(header) > 0, splits, agreeing / len(rows), filled(rows[1] if names else header)


def _records(lines: Lines, delimiter: str) -> Iterator[Record]:
    """Yields the rows as text. A stray quote never swallows the rows after it."""
    mark = re.escape(delimiter)
    cell = rf'(?: *+{_QUOTED}[^\S{mark}\r\n]*+|(?! *")[^{mark}\r\n]*+)'
    well_quoted = re.compile(rf"{cell}(?>(?:{mark}{cell})*)[\r\n]*")
    raw: list[str] = []

    def remembered() -> Iterator[str]:
        characters = 0
        for line in lines:
            characters = len(line) + (characters if raw else 0)
            raw.append(line)
            yield line
            if raw and characters > MAX_ROW_CHARACTERS:
                return

    def start() -> Iterator[list[str]]:
        return csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True)

    reader = start()
    while (cells := next(reader, None)) is not None:
        number = lines.number - len(raw) + 1
        text = "".join(raw)
        # In TSV a long run may be no row at all, but what follows a quote that is only text.
        if len(text) > MAX_ROW_CHARACTERS and not (delimiter == "\t" and "\t" in raw[0] and len(raw) > 1):
            raise row_too_long(f"{lines.name}, line {number}")
        if '"' in text and (not well_quoted.fullmatch(text) or _swallows_rows(raw, cells, delimiter)):
            # The last line may open the next row's cell. Going back further would read a file once for each row.
            again = raw[1:][-1:]
            lines.put_back(again)
            for offset, line in enumerate(raw[: len(raw) - len(again)]):
                cells = _split_literally(line, delimiter, lines.name, number + offset)
                yield Record(number + offset, cells, len(line), pauses=lines.pauses())
            reader = start()
        else:
            if '="' in text:  # How exports stop a spreadsheet from dropping the zeros of an id.
                cells = [kept[1] if (kept := _KEPT_AS_TEXT.fullmatch(cell)) else cell for cell in cells]
            yield Record(number, cells, len(text), text if len(raw) == 1 else "", lines.pauses())
        raw.clear()


def _swallows_rows(raw: list[str], cells: list[str], delimiter: str) -> bool:
    """Whether quotes in two rows of unquoted TSV happen to pair up: each line is then a whole row by itself."""
    if delimiter != "\t" or len(raw) == 1 or len(cells) == 1:
        return False
    return all(line.count("\t") == len(cells) - 1 for line in raw if line.strip())


def _split_literally(line: str, delimiter: str, name: str, number: int) -> list[str]:
    """Splits a line whose quotes break the rules. They then count only where they enclose a whole cell.

    Much TSV has no quoting at all, ASRS exports do not double the quotes inside a cell, Spark and MySQL put a backslash
    before them, and people type cells such as `"Mayday" he said`. A CSV cell that is left open is refused.
    """
    mark = re.escape(delimiter)
    quoted = f"{_QUOTED}|{_QUOTED_WITH_BACKSLASHES}" + ("" if delimiter == "\t" else f'|"[^{mark}]*"')
    cells = []
    for enclosed, plain in re.findall(
        rf"{mark}(?: *+({quoted}) *+(?={mark}|$)|([^{mark}]*))", delimiter + line.rstrip("\r\n")
    ):
        if delimiter != "\t" and plain.lstrip().startswith('"') and plain.count('"') % 2:
            raise TableError(
                f"{name}, line {number}: a double quote opens a cell and does not close it. "
                'Inside a quoted cell, write a quote as ""'
            )
        cells.append(re.sub(r'["\\]"', '"', enclosed[1:-1]) if enclosed else plain)
    return cells
