"""Writes rows of cells as a CSV file that programs read exactly and that spreadsheets open safely."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from conformal_torch.core.console import say
from conformal_torch.io.spreadsheet_cells import LONGEST_CELL, MATRIX, Cells, header, is_formula


def csv_texts(shards: Iterable[list[Cells]], types: Mapping[str, Any]) -> Iterator[str]:
    """Yields the header's line, and then the lines of each shard."""
    columns, marked_ids = header(types), 0
    yield _lines([list(columns)])
    for place, (name, kind) in enumerate(columns.items()):
        if kind == MATRIX:
            shards = _without_repeats(shards, place, name)
    for rows in shards:
        marked_ids += sum(is_formula(row[0]) for row in rows)
        yield _lines(rows)
    if marked_ids:
        say(
            f"{marked_ids:,} ids begin like a formula, and got a leading ' that keeps a spreadsheet from running them. "
            "xlsx, Parquet and JSON Lines keep them unchanged"
        )


def _lines(rows: list[Cells]) -> str:
    text = io.StringIO()
    # Quoted, or a spreadsheet that splits at semicolons would find the start of a cell inside a text.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(
        [f"'{cell}" if isinstance(cell, str) and is_formula(cell) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def _without_repeats(shards: Iterable[list[Cells]], place: int, name: str) -> Iterator[list[Cells]]:
    """Empties a matrix's cell for as long as the rows have the first row's."""
    first, repeats = None, True
    for rows in shards:
        later = rows
        if first is None and rows:
            first, later = rows[0][place], rows[1:]
            if len(first) > LONGEST_CELL and later and later[0][place] == first:
                rows[0][place] = None
                say(f"the rows share one {name}, which is too large for a cell: JSON Lines and Parquet hold it")
        for row in later:
            if repeats := repeats and row[place] == first:
                row[place] = None
        yield rows
