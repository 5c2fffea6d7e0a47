"""Writes answers as JSON Lines, CSV, xlsx, Parquet or text. A file appears only when it is whole.

`encode` turns one shard's fields into a piece, on whichever rank answered it. `write` puts the pieces together.
"""

import base64
import codecs
import gzip
import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from conformal_torch.core.atomic import replacing
from conformal_torch.core.columns import Column, records
from conformal_torch.core.console import say
from conformal_torch.io.csv_writer import csv_texts
from conformal_torch.io.own_output import mark_as_untouched
from conformal_torch.io.spreadsheet_cells import MOST_COLUMNS, MOST_ROWS, Cells, fitted, header, rows_of

_FORMAT_OF_SUFFIX = {"": "jsonl", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_FORMAT_OF_SUFFIX |= {".csv": "csv", ".xlsx": "xlsx", ".parquet": "parquet", ".txt": "text"}


def format_of(path: Path) -> str:
    """The format that a file's name asks for."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _FORMAT_OF_SUFFIX:
        raise ValueError(
            f"cannot tell the format of {path}: name it .jsonl, .csv, .xlsx, .parquet or .txt, or give --format"
        )
    return _FORMAT_OF_SUFFIX[suffix]


def check_format(path: Path | None, file_format: str) -> None:
    """Raises unless this format can be written to `path`, where None is standard output."""
    if file_format in ("parquet", "xlsx") and (path is None or _is_gzip(path)):
        raise ValueError(f"{file_format} needs a file of its own: give --output FILE.{file_format}")


def encode(columns: Mapping[str, Column], file_format: str, *, as_json: bool = False) -> Any:
    """Gives one shard's piece of the output. With `as_json` it is a JSON value, which can be stored and sent."""
    if file_format == "jsonl":
        return "".join([f"{json.dumps(record)}\n" for record in records(columns)])
    if file_format != "parquet":
        return rows_of(columns)
    import pyarrow as pa

    schema = _schema({field: column.type for field, column in columns.items()})
    arrays = [pa.array(column.values, field.type) for column, field in zip(columns.values(), schema, strict=True)]
    batch = pa.record_batch(arrays, schema=schema)
    if not as_json:
        return batch
    with pa.ipc.new_stream(stream := pa.BufferOutputStream(), schema) as writer:
        writer.write_batch(batch)
    return base64.b64encode(stream.getvalue()).decode()


def write(
    pieces: Iterable[Any], path: Path | None, file_format: str, types: Mapping[str, Any], *, for_people: bool = False
) -> None:
    """Writes the pieces of fields that have these `types`, or strings as text, to `path` or standard output.

    Cells that are `for_people` keep to what a spreadsheet can open.
    """
    if for_people:
        if (width := len(header(types))) > MOST_COLUMNS:
            raise ValueError(f"a sheet holds {MOST_COLUMNS:,} columns, and these answers have {width:,}: use Parquet")
        pieces = _within_limits(pieces, file_format)
    if file_format == "csv":
        pieces = csv_texts(pieces, types)
    if path is None:
        for text in pieces:
            sys.stdout.write(text)
            sys.stdout.flush()  # A caller may wait for these answers before it sends more rows.
        return
    with replacing(path) as temporary:
        if file_format == "parquet":
            _write_parquet(pieces, temporary, types)
        elif file_format == "xlsx":
            from conformal_torch.io.xlsx_writer import write_xlsx  # openpyxl is slow to import.

            write_xlsx(pieces, temporary, types)
        else:
            _write_text(pieces, temporary, zipped=_is_gzip(path), for_excel=file_format == "csv")
            if "decision" in types:
                mark_as_untouched(temporary)


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _within_limits(shards: Iterable[list[Cells]], file_format: str) -> Iterator[list[Cells]]:
    count = cut = 0
    for rows in shards:
        count += len(rows)
        for row in rows:
            for place, cell in enumerate(row):
                if isinstance(cell, str) and (shorter := fitted(cell)) != cell:
                    row[place], cut = shorter, cut + 1
        yield rows
    if cut:
        say(f"{cut:,} cells were too long for a spreadsheet, and end with a note that they are cut")
    if count >= MOST_ROWS and file_format == "csv":
        say(f"a spreadsheet opens only the first {MOST_ROWS:,} lines: an xlsx file goes on over several sheets")


def _write_text(texts: Iterable[str], path: Path, *, zipped: bool, for_excel: bool) -> None:
    opener: Any = gzip.open if zipped else open
    with opener(path, "wb") as file, ExitStack() as stack:
        if not for_excel:
            file.writelines(text.encode() for text in texts)
            return
        # Excel reads UTF-8 only after a byte-order mark, and other programs are better off without one. So the text
        # waits until it is known whether any cell needs the mark.
        waiting, is_ascii = stack.enter_context(tempfile.TemporaryFile(dir=path.parent)), True
        for text in texts:
            waiting.write(text.encode())
            is_ascii &= text.isascii()
        file.write(b"" if is_ascii else codecs.BOM_UTF8)
        waiting.seek(0)
        shutil.copyfileobj(waiting, file)


def _schema(types: Mapping[str, Any]) -> Any:
    """The types are stated, because a shard in which every list is empty would not show them."""
    import pyarrow as pa

    def arrow_type(kind: Any) -> Any:
        if isinstance(kind, dict):
            return pa.struct([(name, arrow_type(each)) for name, each in kind.items()])
        if kind == [str]:  # These are label names, which the writer need not look up again if it gets their numbers.
            return pa.list_(pa.dictionary(pa.int32(), pa.string()))
        if isinstance(kind, list):
            return pa.list_(arrow_type(kind[0]))
        return {float: pa.float64(), bool: pa.bool_(), str: pa.string()}[kind]

    return pa.schema(arrow_type(dict(types)))


def _write_parquet(pieces: Iterable[Any], path: Path, types: Mapping[str, Any]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Nobody filters by the least and the greatest entry of a list, and finding them takes a fifth of the time.
    flat = [field for field, kind in types.items() if isinstance(kind, type)]
    flat += [f"{field}.{name}" for field, kind in types.items() if isinstance(kind, dict) for name in kind]
    # Without Arrow's own schema in the file, readers see plain strings where the pieces have dictionaries.
    with pq.ParquetWriter(path, _schema(types), write_statistics=flat, store_schema=False) as writer:
        for piece in pieces:
            stored = isinstance(piece, str)
            writer.write_batch(pa.ipc.open_stream(base64.b64decode(piece)).read_next_batch() if stored else piece)
