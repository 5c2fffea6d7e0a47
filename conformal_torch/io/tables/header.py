"""Finds the header of a CSV file or a sheet, below any title.

Columns are only ever chosen by name, so a wrong guess here ends in a missing column, not in wrong values.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import multimode
from typing import Any

from conformal_torch.io.tables import asrs
from conformal_torch.io.tables.body import Body
from conformal_torch.io.tables.cells import Unreadable, as_text, extent, filled, folded, is_blank
from conformal_torch.io.tables.errors import TableError
from conformal_torch.io.tables.limits import HEAD_ROWS, check_columns
from conformal_torch.io.tables.options import FormatOptions
from conformal_torch.io.tables.raw_table import RawTable, Record, take

_COLUMNS_SEEN = 200
_ROW_NAME = re.compile(r"\d+|[^\W\d]\S*")
_USUAL_NAME = re.compile(
    r"id|acn|text|title|abstract|labels?|categories|group|y_(pred|true|test)(_\S+)?"
    r"|(logits?|probs?|probabilit(y|ies)|preds?|targets?)(_\S+)?"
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


def has_row_names(rows: Sequence[Sequence[str]], delimiter: str, quoted: bool) -> bool:
    """Whether each row begins with a name that the header has no cell for, as R's `write.table` writes them.

    R quotes the header and the names by default. Without `quoted`, a stray delimiter in each row looks the same.
    """
    header, rows = rows[0], rows[1:]
    if not all(header) or {len(row) for row in rows} != {len(header) + 1} or not any(row[-1].strip() for row in rows):
        return False
    names = {row[0] for row in rows}
    # A header that stands below a title of one cell less has no numbers, and a table with an id has no row names.
    is_data = any(re.fullmatch(r"-?[\d.,]+", cell) for cell in rows[0]) and folded(header[0]) not in ("id", "text")
    plain = delimiter in "\t " and is_data and all(map(_ROW_NAME.fullmatch, names))
    return len(names) == len(rows) and ((quoted and not usual_names(rows[0])) or plain)


def load_below_header(table: RawTable, records: Iterator[Record], options: FormatOptions) -> Body:
    """Gives `table` its columns and rows. The `records` come from a sheet unless it has a delimiter."""
    header_row = options.header_row
    records = (record for record in records if not all(map(is_blank, record.cells)))
    above: list[Record] = []
    if header_row is not None:
        for record in records:
            if record.number >= header_row:
                records = chain([record], records)
                break
            above = [record]
    # A header and a row are all that a pipe may send before it waits for an answer.
    head = take(records, HEAD_ROWS, at_least=options.first_rows if options.live else 3)
    if header_row is not None and (not head or head[0].number != header_row):
        raise TableError(f"{table.place(header_row)}: is empty, but --header-row names it as the header")
    if not head:
        return Body(table, [])

    if options.columns is not None:
        header, below = _given_header(table, head, [as_text(name) for name in options.columns], header_row)
    else:
        header, below = _found_header(table, above + head, None if header_row is None else len(above))
    if table.columns[:1] == [""]:  # Where pandas writes its index, and R its row names.
        table.index = (0,)
    body = Body(table, header)
    table.load(body.rows(chain(below, records)))
    return body


def _given_header(
    table: RawTable, head: list[Record], names: list[str], header_row: int | None
) -> tuple[list[Record], list[Record]]:
    """The header that `names` make, and the rows below it. They replace the file's own at `header_row`."""
    table.columns, first = names, head[0]
    if header_row is not None:
        return [first._replace(cells=names), first], head[1:]
    if list(map(folded, _names(first.cells))) == list(map(folded, names)):
        return [first], head[1:]
    if usual_names(first.cells) > 1:
        raise TableError(
            f"{table.place(first.number)}: is a header. Leave out --columns, or replace its names by also giving "
            f"--header-row {first.number}"
        )
    return [first._replace(cells=names)], head


def _found_header(table: RawTable, head: list[Record], position: int | None) -> tuple[list[Record], list[Record]]:
    """The header's one or two rows, and the rows below it."""
    rows = [record.cells for record in head]
    quoted = all(record.line.startswith('"') for record in head[:2])
    if table.delimiter and not position and has_row_names(rows, table.delimiter, quoted):
        table.columns, table.header_number = ["", *_names(rows[0])], head[0].number
        return head[:1], head[1:]
    position = find_header(rows) if position is None else position
    check_columns(len(rows[position]), table.place(head[position].number))
    header, columns = head[position : position + 1], _names(rows[position])
    for upper in range(max(position - 1, 0), min(position + 1, len(head) - 1)):
        sections, names = _names(rows[upper]), _names(rows[upper + 1])
        if asrs.is_header(sections, names):
            header, position, columns = head[upper : upper + 2], upper + 1, asrs.column_names(sections, names)
            break

    columns, below = columns[: extent(columns)], head[position + 1 :]
    if table.delimiter and columns and _is_commented(columns[0]):
        columns[0] = columns[0][1:].strip()
    elif table.delimiter == " " and columns[:1] == ["#"] and all(len(row.cells) < len(columns) for row in below):
        del columns[0]
    table.columns, table.header_number = columns, header[-1].number
    return header, below
