"""JSON Lines, and a JSON array of rows."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from conformal_torch.io.tables.cells import as_text, folded
from conformal_torch.io.tables.errors import TableError, shown
from conformal_torch.io.tables.limits import HEAD_ROWS, MAX_JSON_ARRAY_CHARACTERS, check_columns
from conformal_torch.io.tables.lines import Lines
from conformal_torch.io.tables.raw_table import ABSENT, RawTable, Record, take

# Not strict, so that a tab typed inside a text is accepted.
_DECODER = json.JSONDecoder(strict=False)


def read_json_lines(lines: Lines) -> RawTable:
    records = (
        Record(lines.number, [_decode(line, lines.name, lines.number)], len(line), pauses=lines.pauses())
        for line in lines
        if line.strip()
    )
    return _keyed(RawTable(lines.name, "line"), records)


def read_json_array(lines: Lines) -> RawTable:
    lines.limit = MAX_JSON_ARRAY_CHARACTERS
    parts, characters = [], 0
    for line in lines:
        parts.append(line)
        characters += len(line)
        if characters > MAX_JSON_ARRAY_CHARACTERS:
            raise TableError(
                f"{lines.name}: a JSON array is read whole, and the limit is {MAX_JSON_ARRAY_CHARACTERS:,} characters. "
                "Save it as JSON Lines, which has no limit"
            )
    rows = _decode("".join(parts), lines.name, 1)
    records = (Record(number, [row], characters // len(rows)) for number, row in enumerate(rows, 1))
    return _keyed(RawTable(lines.name, "row"), records)


def _decode(text: str, name: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        advice = ". JSON Lines has one whole object on each line" if text.strip() == "{" else ""
        cause = f"{error.msg.removesuffix(' at')} at character {error.colno}{advice}"
        raise TableError(f"{name}, line {first_line + error.lineno - 1}: is not valid JSON: {cause}") from None
    except (ValueError, RecursionError):
        raise TableError(f"{name}, line {first_line}: has a number too long or lists nested too deeply") from None


def _keyed(table: RawTable, records: Iterator[Record]) -> RawTable:
    """Each record holds one decoded row. The columns are the keys of the first rows."""

    def keyed(record: Record) -> dict[str, Any]:
        row = record.cells[0]
        if not isinstance(row, dict):
            raise TableError(f"{table.place(record.number)}: holds {shown(row)}, not an object with named values")
        if isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list):
            return row["data"] | row  # Label Studio keeps the columns that it was given one level down.
        return row

    head = take(records, HEAD_ROWS)
    keys: dict[str, str] = {}  # Each with its folded form.
    for record in head:
        spellings = set(keys.values())
        keys |= {key: folded(key) for key in keyed(record) if key not in keys and folded(key) not in spellings}
        check_columns(len(keys), table.place(record.number))

    def aligned(record: Record) -> Record:
        row = keyed(record)
        respelled = {folded(key): value for key, value in row.items() if key not in keys}
        cells = [row[key] if key in row else respelled.get(form, ABSENT) for key, form in keys.items()]
        return Record(record.number, cells, max(record.characters, len(cells)), pauses=record.pauses)

    table.has_nulls = True
    table.columns = [as_text(key) for key in keys]
    return table.load(map(aligned, chain(head, records)))
