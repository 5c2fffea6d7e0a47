"""JSON Lines, and a JSON array of rows."""

import json
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

from conformal_torch.io.tables.cells import as_text, folded
from conformal_torch.io.tables.errors import TableError, shown
from conformal_torch.io.tables.limits import HEAD_ROWS, MAX_JSON_ARRAY_CHARACTERS, check_columns
from conformal_torch.io.tables.line_table import LineTable
from conformal_torch.io.tables.lines import Lines
from conformal_torch.io.tables.raw_table import ABSENT, Block, RawTable, Record, take

if TYPE_CHECKING:
    from conformal_torch.io.tables.regular_json import JsonSplitter

# Not strict, so that a tab typed inside a text is accepted.
_DECODER = json.JSONDecoder(strict=False)


class _JsonLines(LineTable):
    def __init__(self, lines: Lines) -> None:
        super().__init__(lines)
        records = (self._record(line, lines.number, lines.pauses()) for line in lines if line.strip())
        self._keys = _load(self, records)

    def regular_block(self, lines: list[str], first: int) -> Block | None:
        return self._splitter.block(lines, first)

    def _record(self, line: str, number: int, pauses: bool = False) -> Record:
        return Record(number, [_decode(line, self.name, number)], len(line), line, pauses)

    @cached_property
    def _splitter(self) -> "JsonSplitter":
        from conformal_torch.io.tables.regular_json import JsonSplitter

        def decode(lines: list[str], first: int) -> Block:
            return Block([_aligned(self, self._keys, self._record(line, at)) for at, line in enumerate(lines, first)])

        return JsonSplitter(list(self._keys), self.head, decode)


def read_json_lines(lines: Lines) -> RawTable:
    return _JsonLines(lines)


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
    table = RawTable(lines.name, "row")
    _load(table, records)
    return table


def _decode(text: str, name: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        advice = ". JSON Lines has one whole object on each line" if text.strip() == "{" else ""
        cause = f"{error.msg.removesuffix(' at')} at character {error.colno}{advice}"
        raise TableError(f"{name}, line {first_line + error.lineno - 1}: is not valid JSON: {cause}") from None
    except (ValueError, RecursionError):
        raise TableError(f"{name}, line {first_line}: has a number too long or lists nested too deeply") from None


def _load(table: RawTable, records: Iterator[Record]) -> dict[str, str]:
    """Each record holds one decoded row. The columns are the keys of the first rows, which it gives, each folded."""
    head = take(records, HEAD_ROWS)
    keys: dict[str, str] = {}
    for record in head:
        spellings = set(keys.values())
        keys |= {key: folded(key) for key in _object(table, record) if key not in keys and folded(key) not in spellings}
        check_columns(len(keys), table.place(record.number))
    table.has_nulls = True
    table.columns = [as_text(key) for key in keys]
    table.load(_aligned(table, keys, record) for record in chain(head, records))
    return keys


def _object(table: RawTable, record: Record) -> dict[str, Any]:
    row = record.cells[0]
    if not isinstance(row, dict):
        raise TableError(f"{table.place(record.number)}: holds {shown(row)}, not an object with named values")
    if isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list):
        return row["data"] | row  # Label Studio keeps the columns that it was given one level down.
    return row


def _aligned(table: RawTable, keys: dict[str, str], record: Record) -> Record:
    row = _object(table, record)
    respelled = {folded(key): value for key, value in row.items() if key not in keys}
    cells = [row[key] if key in row else respelled.get(form, ABSENT) for key, form in keys.items()]
    return record._replace(cells=cells, characters=max(record.characters, len(cells)))
