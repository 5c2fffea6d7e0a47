"""The cells of a sheet that look empty to a streaming reader but are not: merged ones, and formulas with no result."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import IO

from openpyxl.utils.cell import coordinate_to_tuple

_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3}\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
# A formula whose result is the empty text has the type `str`.
_NO_RESULT = re.compile(
    rb'<c r="([A-Z]{1,3}\d{1,7})"(?![^<>]* t="str")[^<>]*+>'
    rb"<f(?:[^<>]*/>|[^<>]*+>[^<]*+</f>)(?:<v ?/>|<v></v>)?</c>"
)
_CHUNK = 1 << 20
_OVERLAP = 1 << 15  # Longer than any formula's element.


@dataclass
class SheetMarks:
    """Rows count from 1 and columns from 0."""

    merged: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """By first row and column, the last row of a cell that spans several."""
    no_result: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    """By row, the columns."""


def find_marks(xml: IO[bytes]) -> SheetMarks:
    """Searches the bytes: merges are listed after the last row, and parsing that far would double the time."""
    marks, text = SheetMarks(), b""
    while chunk := xml.read(_CHUNK):
        text = text[-_OVERLAP:] + chunk
        for first, last_row in _MERGED.findall(text):
            row, column = coordinate_to_tuple(first.decode())
            if int(last_row) > row:
                marks.merged[row][column - 1] = int(last_row)
        for cell in _NO_RESULT.findall(text) if b"<f" in text else ():
            row, column = coordinate_to_tuple(cell.decode())
            marks.no_result[row].add(column - 1)
    return marks
