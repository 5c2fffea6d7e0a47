"""Opens a file or standard input, and tells its format from its first bytes."""

import gzip
import io
import os
import re
import shutil
import stat
import sys
import tempfile
from contextlib import ExitStack, closing
from typing import Any, BinaryIO

from conformal_torch.io.tables.delimited import read_delimited
from conformal_torch.io.tables.errors import TableError, refusing
from conformal_torch.io.tables.json_rows import read_json_array, read_json_lines
from conformal_torch.io.tables.limits import HEAD_ROWS
from conformal_torch.io.tables.lines import GZIP_ERRORS, Lines
from conformal_torch.io.tables.options import FormatOptions
from conformal_torch.io.tables.raw_table import RawTable
from conformal_torch.io.tables.unread import refuse_other_text

_JSON_SUFFIX = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)


def open_raw_table(path: str, stack: ExitStack, options: FormatOptions) -> RawTable:
    """Opens a file in any format, or a folder of Parquet parts. Whatever must be closed is put on `stack`."""
    if path != "-" and os.path.isdir(path):
        from conformal_torch.io.tables.parquet import read_parquet_folder

        table: RawTable = read_parquet_folder(path)
    else:
        table = _open_file(path, stack, options)
    if options.columns is not None and table.has_nulls:
        raise TableError(f"{table.name}: names its own columns. --columns is for CSV and xlsx without a header")
    # Opening /dev/stdin again may share its position.
    if path != "-" and not path.startswith("/dev/") and (os.path.isfile(path) or os.path.isdir(path)):
        table.reopen = lambda: open_raw_table(path, stack, options)
    return table


def _open_file(path: str, stack: ExitStack, options: FormatOptions) -> RawTable:
    name = "standard input" if path == "-" else path
    try:
        options = options._replace(live=options.live and _is_pipe(path))
        # Read through `sys.stdin.buffer`, a pipe would give nothing before a whole buffer has arrived.
        source = os.dup(sys.stdin.fileno()) if path == "-" and options.live else path
        stream: Any = io.BufferedReader(sys.stdin.buffer if source == "-" else io.FileIO(source))
    except OSError as error:
        raise TableError(f"{name}: cannot be read: {error.strerror}") from None
    opened = stack.enter_context(ExitStack())
    opened.callback(stream.detach if source == "-" else stream.close)
    if stream.peek(2).startswith(b"\x1f\x8b"):
        options = options._replace(live=False)
        stream = stack.enter_context(gzip.GzipFile(fileobj=stream, mode="rb"))

    with refusing(f"{name}: the gzip file is damaged or cut short", *GZIP_ERRORS):
        start = stream.peek(1024)[:1024]
        # Imported on demand: each library takes longer to load than a small file takes to read.
        if start.startswith(b"PAR1\x15") or (start.startswith(b"PAR1") and name.lower().endswith(".parquet")):
            from conformal_torch.io.tables.parquet import read_parquet

            return read_parquet(_seekable(stream, stack), name)
        if start.startswith(b"PK\x03\x04"):
            from conformal_torch.io.tables.workbook import read_workbook

            return read_workbook(_seekable(stream, stack), name, options, stack)

    lines = stack.enter_context(closing(Lines(stream, name, options.encoding)))
    if re.match(r"\s*\[\s*(\{|\]\s*$)", start.decode(lines.text.encoding, "ignore")):
        return read_json_array(lines)
    if options.live:
        opened.pop_all()  # Closing would wait for the thread that waits for the next line.
        lines.go_live()
    head = lines.peek(HEAD_ROWS)
    if options.columns is None:
        refuse_other_text(name, head)
    first = next((line for line in head if line.strip()), "")
    if re.match(r"""\s*\{\s*(["']|$)""", first) or _JSON_SUFFIX.search(name):
        return read_json_lines(lines)
    return read_delimited(lines, options)


def _is_pipe(path: str) -> bool:
    """Whether rows arrive over time: through a pipe or a socket, or from a terminal."""
    try:
        return not stat.S_ISREG(os.stat(sys.stdin.fileno() if path == "-" else path).st_mode)
    except io.UnsupportedOperation:  # A program has put an object of its own in place of standard input.
        return False


def _seekable(stream: BinaryIO, stack: ExitStack) -> BinaryIO:
    """Parquet and xlsx keep their index at the end, so a pipe or a gzip file is first copied to disk."""
    if stream.seekable() and not isinstance(stream, gzip.GzipFile):
        return stream
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    copy.seek(0)
    return copy
