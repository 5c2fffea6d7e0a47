"""Opens a file or standard input, and tells its format from its first bytes."""

import gzip
import io
import re
import shutil
import sys
import tempfile
from contextlib import ExitStack
from typing import Any, BinaryIO

from conformal_torch.io.tables.delimited import read_delimited
from conformal_torch.io.tables.errors import TableError, refusing
from conformal_torch.io.tables.json_rows import read_json_array, read_json_lines
from conformal_torch.io.tables.limits import HEAD_ROWS
from conformal_torch.io.tables.lines import GZIP_ERRORS, Lines
from conformal_torch.io.tables.raw_table import RawTable

_JSON_SUFFIX = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)


def open_raw_table(
    path: str, stack: ExitStack, encoding: str, delimiter: str | None, sheet: str | None, header_row: int | None
) -> RawTable:
    """Opens a file in any format. Whatever must be closed afterwards is put on `stack`."""
    name = "standard input" if path == "-" else path
    try:
        stream: Any = io.BufferedReader(sys.stdin.buffer if path == "-" else io.FileIO(path))
    except OSError as error:
        raise TableError(f"{name}: cannot be read: {error.strerror}") from None
    stack.callback(stream.detach if path == "-" else stream.close)
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = stack.enter_context(gzip.GzipFile(fileobj=stream, mode="rb"))

    with refusing(f"{name}: the gzip file is damaged or cut short", *GZIP_ERRORS):
        start = stream.peek(1024)[:1024]
        # Imported on demand: each library takes longer to load than a small file takes to read.
        if start.startswith(b"PAR1\x15") or (start.startswith(b"PAR1") and name.lower().endswith(".parquet")):
            from conformal_torch.io.tables.parquet import ParquetTable

            return ParquetTable(_seekable(stream, stack), name)
        if start.startswith(b"PK\x03\x04"):
            from conformal_torch.io.tables.workbook import read_workbook

            return read_workbook(_seekable(stream, stack), name, sheet, header_row, stack)

    lines = Lines(stream, name, encoding)
    stack.callback(lines.text.detach)  # Else it would close standard input.
    if re.match(r"\s*\[\s*(\{|\]\s*$)", start.decode(lines.text.encoding, "ignore")):
        return read_json_array(lines)
    first = next((line for line in lines.peek(HEAD_ROWS) if line.strip()), "")
    if re.match(r"\s*<(\?xml|!doctype|html|table)\b", first, re.IGNORECASE):
        raise TableError(f"{name}: is a web page or XML. If a spreadsheet program opens it, save it as .xlsx or CSV")
    if re.match(r"""\s*\{\s*(["']|$)""", first) or _JSON_SUFFIX.search(name):
        return read_json_lines(lines)
    return read_delimited(lines, delimiter, header_row)


def _seekable(stream: BinaryIO, stack: ExitStack) -> BinaryIO:
    """Parquet and xlsx keep their index at the end, so a pipe or a gzip file is first copied to disk."""
    if stream.seekable() and not isinstance(stream, gzip.GzipFile):
        return stream
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    copy.seek(0)
    return copy
