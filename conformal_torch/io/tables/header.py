"""Finds the header of a CSV file or a sheet, below any title.

Columns are only ever chosen by name, so a wrong guess here ends in a missing column, not in wrong values.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import multimode
from typing import Any

from conformal_torch.io.tables import asrs
from conformal_torch.io.tables.body import body
from conformal_torch.io.tables.cells import Unreadable, as_text, extent, filled, folded, is_blank
from conformal_torch.io.tables.errors import TableError
from conformal_torch.io.tables.limits import HEAD_ROWS, check_columns
from conformal_torch.io.tables.raw_table import RawTable, Record, take

_COLUMNS_SEEN = 200
_USUAL_NAME = re.compile(
    r"id|acn|text|title|abstract|labels?|categories|group|(logits?|probs?|probabilit(y|ies)|preds?|targets?)(_\S+)?"
)


def usual_names(cells: Sequence[Any]) -> int:
    """How many cells are names that this library reads by default."""
    return sum(
        isinstance(cell, str) and bool(_USUAL_NAME.fullmatch(folded(cell[:100]))) for cell in cells[:_COLUMNS_SEEN]
    )


def find_header(rows: Sequence[Sequence[Any]]) -> int:
    """The first row with the usual names, or else the first that is as wide as the table. No row is blank."""
    counts = [filled(row[:_COLUMNS_SEEN]) for row in rows]
    extents = [extent(row[:_COLUMNS_SEEN]) for row in rows]
    # From the lower half, which titles and notes do not reach.
    typical_count, typical_extent = (max(multimode(sizes[len(rows) // 2 :])) for sizes in (counts, extents))
    wide = [index for index, count in enumerate(counts) if 2 * count > typical_count]
    for index in wide:
        if usual_names(rows[index]) >= min(2, counts[index]) and (counts[index] > 1 or max(counts[index:]) == 1):
            return index + any(_completes(rows[index], lower) for lower in rows[index + 1 : index + 2])
    reaching = [index for index in wide if extents[index] >= typical_extent] or wide or [0]
    first = next((index for index in reaching[:10] if not _is_note(rows[index])), reaching[0])
    # Unquoted commas make the rows wider than their header. Finding it anyway lets the error say so.
    if first and _has_number(rows[first]) and counts[first - 1] > 1 and not _has_number(rows[first - 1]):
        return first if _is_note(rows[first - 1]) else first - 1
    return first


def _completes(upper: Sequence[Any], lower: Sequence[Any]) -> bool:
    """Whether these are one header, in which names such as `id` are merged over both rows."""
    return usual_names([above for above, below in zip(upper, lower, strict=False) if above == below]) > 1


def _is_note(cells: Sequence[Any]) -> bool:
    """Whether the row is a note, such as `Exported:, 2024-05-01`."""
    return isinstance(cells[0], str) and cells[0].rstrip().endswith(":")


def _has_number(cells: Sequence[Any]) -> bool:
    return any(str(cell).strip().isdigit() for cell in cells[:_COLUMNS_SEEN])


def _is_commented(name: str) -> bool:
    """Whether the name begins with the `#` that `numpy.savetxt` puts before a header."""
    return name.startswith("# ") or (name.startswith("#") and usual_names([name[1:]]) > 0)


def _names(cells: Sequence[Any]) -> list[str]:
    return ["" if isinstance(cell, Unreadable) else as_text(cell) for cell in cells]


def load_below_header(table: RawTable, records: Iterator[Record], header_row: int | None) -> RawTable:
    """Gives `table` its columns and rows. The `records` come from a sheet unless it has a delimiter."""
    records = (record for record in records if not all(map(is_blank, record.cells)))
    above: list[Record] = []
    if header_row is not None:
        for record in records:
            if record.number >= header_row:
                records = chain([record], records)
                break
            above = [record]
    head = take(records, HEAD_ROWS, at_least=3)
    if header_row is not None and (not head or head[0].number != header_row):
        raise TableError(f"{table.place(header_row)}: is empty, but --header-row names it as the header")
    if not head:
        return table

    head = above + head
    position = len(above) if header_row is not None else find_header([record.cells for record in head])
    check_columns(len(head[position].cells), table.place(head[position].number))
    header = head[position : position + 1]
    columns = _names(header[0].cells)
    for upper in range(max(position - 1, 0), min(position + 1, len(head) - 1)):
        sections, names = _names(head[upper].cells), _names(head[upper + 1].cells)
        if asrs.is_header(sections, names):
            header, position, columns = head[upper : upper + 2], upper + 1, asrs.column_names(sections, names)
            break

    columns, below = columns[: extent(columns)], head[position + 1 :]
    if table.delimiter and columns and _is_commented(columns[0]):
        columns[0] = columns[0][1:].strip()
    elif table.delimiter == " " and columns[:1] == ["#"] and all(len(row.cells) < len(columns) for row in below):
        del columns[0]
    table.columns, table.header_number = columns, header[-1].number
    return table.load(body(table, header, chain(below, records)))
