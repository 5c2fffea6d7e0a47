"""Lays output fields out as the cells of a spreadsheet, in which users' text stays text."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from conformal_torch.core.columns import Column

LONGEST_CELL = 32_767
MOST_ROWS, MOST_COLUMNS = 1_048_576, 16_384
MATRIX = [[float]]

_BEST_SETS = "best_sets"
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_CUT = " … [cut: too long for a cell]"

Cells = list[Any]
"""One row of texts, numbers, flags and None."""


def header(types: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each column's name and type. A field of named values has a column for each."""
    columns: dict[str, Any] = {}
    for field, kind in types.items():
        columns |= {f"{field}_{name}": each for name, each in kind.items()} if isinstance(kind, dict) else {field: kind}
    return columns


def rows_of(columns: Mapping[str, Column]) -> list[Cells]:
    """Gives the cells of each row, in the order of `header`."""
    by_column = [cells for field, column in columns.items() for cells in _cells(field, column)]
    return list(map(list, zip(*by_column, strict=True)))


def is_formula(text: str) -> bool:
    """Says whether a spreadsheet program might run this text."""
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def fitted(text: str) -> str:
    """Returns `text` if a cell holds it, and otherwise its start with a note. An emoji counts as two characters."""
    room = LONGEST_CELL - 1  # One is left for the mark before a formula.
    if len(text) <= room // 2 or len(units := text.encode("utf-16-le")) <= 2 * room:
        return text
    return units[: 2 * (room - len(_CUT))].decode("utf-16-le", errors="ignore") + _CUT


def _cells(field: str, column: Column) -> Iterable[Sequence[Any]]:
    kind, values = column.type, column.values
    if isinstance(kind, dict):
        return ([row[name] for row in values] for name in kind)
    if kind == [str]:
        return [list(map("; ".join, values))]
    if field == _BEST_SETS and isinstance(kind, list):
        return [[" | ".join(" + ".join(each["labels"]) or "(no labels)" for each in row) for row in values]]
    return [list(_as_json(values)) if isinstance(kind, list) else values]


def _as_json(values: Iterable[Any]) -> Iterator[str | None]:
    previous, text = None, None
    for value in values:
        if value != previous:  # Rows often share one large matrix.
            previous, text = value, None if value is None else json.dumps(value, ensure_ascii=False)
        yield text
