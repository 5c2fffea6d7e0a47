"""Writes predicted rows as JSON Lines, CSV, Parquet or text. A file appears only when it is whole."""

import csv
import gzip
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from conformal_torch.core.atomic import replacing
from conformal_torch.core.columns import Record
from conformal_torch.core.console import printable

_FORMAT_OF_SUFFIX = {"": "jsonl", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_FORMAT_OF_SUFFIX |= {".csv": "csv", ".parquet": "parquet", ".txt": "text"}
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def format_of(path: Path) -> str:
    """The format that a file's name asks for."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _FORMAT_OF_SUFFIX:
        raise ValueError(f"cannot tell the format of {path}: name it .jsonl, .csv, .parquet or .txt, or give --format")
    return _FORMAT_OF_SUFFIX[suffix]


def write(
    shards: Iterable[list[Any]], path: Path | None, file_format: str, types: Mapping[str, Any], names: Iterable[str]
) -> None:
    """Writes records whose fields have these `types`, or strings as text, to `path` or standard output."""
    if file_format == "parquet":
        if path is None or path.suffix.lower() == ".gz":
            raise ValueError("Parquet needs a file of its own: give --output FILE.parquet")
        with replacing(path) as temporary:
            _write_parquet(shards, temporary, types)
        return
    # Excel reads UTF-8 only after a byte-order mark, and other programs are better off without one.
    marked = file_format == "csv" and not all(name.isascii() for name in names)
    with _opened(path, "utf-8-sig" if marked else "utf-8") as stream:
        if file_format == "csv":
            _write_csv(shards, stream, types)
        else:
            for shard in shards:
                lines = (f"{printable(row)}\n" if file_format == "text" else json.dumps(row) for row in shard)
                stream.writelines(f"{line}\n" for line in lines)
                stream.flush()


@contextmanager
def _opened(path: Path | None, encoding: str) -> Iterator[IO[str]]:
    if path is None:
        yield sys.stdout
        return
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with replacing(path) as temporary, opener(temporary, "wt", encoding=encoding, newline="") as stream:
        yield stream


def _write_csv(shards: Iterable[list[Record]], stream: IO[str], types: Mapping[str, Any]) -> None:
    # Quoted, or a spreadsheet that splits at semicolons would find the start of a cell inside a text.
    writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(
        column
        for field, kind in types.items()
        for column in ([f"{field}_{name}" for name in kind] if isinstance(kind, dict) else [field])
    )
    for shard in shards:
        writer.writerows([cell for field in types for cell in _cells(types[field], record[field])] for record in shard)


def _cells(kind: Any, value: Any) -> Iterable[Any]:
    if isinstance(kind, dict):
        return value.values()
    if isinstance(value, list):
        value = "; ".join(value) if kind == [str] else json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return [f"'{value}" if is_formula else value]


def _write_parquet(shards: Iterable[list[Record]], path: Path, types: Mapping[str, Any]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def arrow_type(kind: Any) -> Any:
        if isinstance(kind, dict):
            return pa.struct([(name, arrow_type(each)) for name, each in kind.items()])
        if isinstance(kind, list):
            return pa.list_(arrow_type(kind[0]))
        return {float: pa.float64(), bool: pa.bool_(), str: pa.string()}[kind]

    # Stated, because a shard in which every list is empty would not show its types.
    schema = pa.schema(arrow_type(dict(types)))
    with pq.ParquetWriter(path, schema) as writer:
        for shard in shards:
            writer.write_table(pa.Table.from_pylist(shard, schema))
