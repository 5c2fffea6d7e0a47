"""Writes predicted rows as JSON Lines, CSV, Parquet or text. A file appears only when it is whole."""

import csv
import gzip
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from conformal_torch.cli.answerers import Record
from conformal_torch.core.atomic import replacing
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
    shards: Iterable[list[Any]], path: Path | None, file_format: str, fields: Sequence[str], names: Sequence[str]
) -> None:
    """Writes records with these `fields`, or strings as text, to `path` or standard output."""
    if file_format == "parquet":
        if path is None or path.suffix.lower() == ".gz":
            raise ValueError("Parquet needs a file of its own: give --output FILE.parquet")
        with replacing(path) as temporary:
            _write_parquet(shards, temporary, fields, names)
        return
    # Excel reads UTF-8 only after a byte-order mark, and other programs are better off without one.
    marked = file_format == "csv" and not all(name.isascii() for name in names)
    with _opened(path, "utf-8-sig" if marked else "utf-8") as stream:
        if file_format == "csv":
            _write_csv(shards, stream, fields, names)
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


def _write_csv(shards: Iterable[list[Record]], stream: IO[str], fields: Sequence[str], names: Sequence[str]) -> None:
    # Quoted, or a spreadsheet that splits at semicolons would find the start of a cell inside a text.
    writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    per_target = {"center", "lower", "upper"}
    writer.writerow(
        column
        for field in fields
        for column in ([f"{field}_{name}" for name in names] if field in per_target else [field])
    )
    for shard in shards:
        writer.writerows([cell for field in fields for cell in _cells(field, record[field])] for record in shard)


def _cells(field: str, value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if field in ("certain", "possible", "labels"):
        value = "; ".join(value)
    elif isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return [f"'{value}" if is_formula else value]


def _write_parquet(shards: Iterable[list[Record]], path: Path, fields: Sequence[str], names: Sequence[str]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Stated, because a shard in which every list is empty would not show its types.
    labels = pa.list_(pa.string())
    types = {
        **dict.fromkeys(("id", "group"), pa.string()),
        **dict.fromkeys(("certain", "possible", "labels"), labels),
        **dict.fromkeys(("complete", "size_exact", "cut_short", "empty"), pa.bool_()),
        **dict.fromkeys(("center", "lower", "upper"), pa.struct([(name, pa.float64()) for name in names])),
        "sets": pa.list_(pa.struct([("labels", labels), ("p_value", pa.float64())])),
        "exclusions": pa.list_(labels),
        "covariance": pa.list_(pa.list_(pa.float64())),
    }
    schema = pa.schema([(field, types.get(field, pa.float64())) for field in fields])
    with pq.ParquetWriter(path, schema) as writer:
        for shard in shards:
            writer.write_table(pa.Table.from_pylist(shard, schema))
