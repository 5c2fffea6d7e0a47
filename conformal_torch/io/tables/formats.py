"""Opens a file or standard input, and tells its format from its first bytes."""

import gzip
import io
import os
import re
import shutil
import sys
import tempfile
import zlib
from contextlib import ExitStack
from typing import Any, BinaryIO

from conformal_torch.io.tables.delimited import read_delimited
from conformal_torch.io.tables.errors import TableError
from conformal_torch.io.tables.json_rows import read_json_array, read_json_lines
from conformal_torch.io.tables.limits import HEAD_ROWS, MAX_JSON_ARRAY_CHARACTERS
from conformal_torch.io.tables.lines import Lines
from conformal_torch.io.tables.source import Source

_JSON_SUFFIX = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)
_UNREAD = {
    b"\xd0\xcf\x11\xe0": "is an old .xls workbook or has a password. Save it as .xlsx or CSV, with no password",
    b"\x93NUMPY": "is a NumPy array, not a table with named columns. Save it as CSV, Parquet or JSON Lines",
    b"ARROW1": "is an Arrow or Feather file. Save it as Parquet",
    b"\x80\x04\x95": "is a Python pickle, which is never read. Save it as Parquet or CSV",
    b"\x80\x05\x95": "is a Python pickle, which is never read. Save it as Parquet or CSV",
    b"%PDF-": "is a PDF document, not a table",
    b"\xfd7zXZ": "is packed with xz. Unpack it first; only gzip is read directly",
    b"\x28\xb5\x2f\xfd": "is packed with zstd. Unpack it first; only gzip is read directly",
    b"BZh91AY": "is packed with bzip2. Unpack it first; only gzip is read directly",
}


class _Unpacked(io.RawIOBase):
    """A gzip stream whose damage is reported with the file's name, wherever the reading happens."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._file = gzip.GzipFile(fileobj=stream, mode="rb")
        self._name = name

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._file.readinto(buffer)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise TableError(f"{self._name}: the gzip file is damaged or cut short ({error})") from None


def open_source(
    path: str | os.PathLike[str],
    stack: ExitStack,
    *,
    encoding: str,
    delimiter: str | None,
    sheet: str | None,
    header_row: int | None,
) -> Source:
    """Whatever must be closed afterwards is put on `stack`."""
    name = "standard input" if os.fspath(path) == "-" else os.fspath(path)
    stream: io.BufferedReader[Any]
    try:
        # Standard input is opened anew, so that closing the table leaves it open.
        stream = io.BufferedReader(_Borrowed(sys.stdin.buffer)) if os.fspath(path) == "-" else open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise TableError(f"{name}: cannot be read: {error.strerror}") from None
    stack.enter_context(stream)
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = stack.enter_context(io.BufferedReader(_Unpacked(stream, name)))

    start = stream.peek(1024)
    # Imported on demand: each library takes longer to load than a small file takes to read.
    if start.startswith(b"PAR1\x15") or (start.startswith(b"PAR1") and name.lower().endswith(".parquet")):
        from conformal_torch.io.tables.parquet import read_parquet

        return read_parquet(_seekable(stream, stack), name)
    if start.startswith(b"PK\x03\x04"):
        from conformal_torch.io.tables.workbook import read_workbook

        return read_workbook(_seekable(stream, stack), name, sheet, header_row, stack)
    for magic, cause in _UNREAD.items():
        if start.startswith(magic):
            raise TableError(f"{name}: {cause}")

    lines = Lines(stream, name, encoding)
    if re.match(r"\s*\[\s*(\{|\]\s*$)", start[:1024].decode(encoding, "ignore").removeprefix("\ufeff")):
        lines.limit = MAX_JSON_ARRAY_CHARACTERS
        return read_json_array(lines)
    first = next((line for line in lines.peek(HEAD_ROWS) if line.strip()), "")
    if re.match(r"\s*<(\?xml|!doctype|html|table)\b", first, re.IGNORECASE):
        raise TableError(f"{name}: is a web page or XML. If a spreadsheet program opens it, save it as .xlsx or CSV")
    if re.match(r"""\s*\{\s*(["']|$)""", first) or _JSON_SUFFIX.search(name):
        return read_json_lines(lines)
    return read_delimited(lines, delimiter, header_row)


class _Borrowed(io.RawIOBase):
    """Reads from a stream without owning it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return int(self._stream.readinto(buffer))


def _seekable(stream: BinaryIO, stack: ExitStack) -> BinaryIO:
    """Parquet and xlsx keep their index at the end, so a pipe is first copied to disk."""
    if stream.seekable():
        return stream
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    copy.seek(0)
    return copy
