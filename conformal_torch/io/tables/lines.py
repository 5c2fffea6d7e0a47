"""A text file's lines, numbered and bounded in length."""

import codecs
import gzip
import io
import zlib
from collections import deque
from collections.abc import Sequence
from typing import BinaryIO

from conformal_torch.io.tables.errors import TableError
from conformal_torch.io.tables.limits import BATCH_CHARACTERS, MAX_ROW_CHARACTERS, row_too_long

GZIP_ERRORS = EOFError, gzip.BadGzipFile, zlib.error


class Lines:
    """An iterator over lines that can look ahead and step back. `number` is that of the last line given."""

    def __init__(self, stream: BinaryIO, name: str, encoding: str) -> None:
        try:
            encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
            self.text = io.TextIOWrapper(stream, encoding=encoding, newline="")
        except LookupError:
            raise TableError(f"{encoding!r} is not an encoding; try --encoding cp1252 or --encoding utf-16") from None
        self.name = name
        self.number = 0
        self.limit = MAX_ROW_CHARACTERS
        self._ahead: deque[str] = deque()

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        line = self._ahead.popleft() if self._ahead else self._read()
        if not line:
            raise StopIteration
        self.number += 1
        return line

    def peek(self, count: int) -> list[str]:
        """Up to `count` of the coming lines."""
        characters = 0
        while len(self._ahead) < count and characters < BATCH_CHARACTERS and (line := self._read()):
            self._ahead.append(line)
            characters += len(line)
        return list(self._ahead)[:count]

    def put_back(self, lines: Sequence[str]) -> None:
        self._ahead.extendleft(reversed(lines))
        self.number -= len(lines)

    def _read(self) -> str:
        number = self.number + len(self._ahead) + 1
        try:
            line = self.text.readline(self.limit + 1)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object[: error.start].count(b"\n")  # Text is decoded some lines ahead.
            raise self._undecodable(number) from None
        except GZIP_ERRORS as error:
            raise TableError(f"{self.name}: the gzip file is damaged or cut short ({error})") from None
        if len(line) > self.limit:
            raise row_too_long(f"{self.name}, line {number}")
        if number == 1 and "\0" in line:
            raise self._undecodable(number)
        return line

    def _undecodable(self, number: int) -> TableError:
        return TableError(
            f"{self.name}, line {number}: is not {self.text.encoding.removesuffix('-sig')} text. Name the file's "
            "encoding, such as --encoding cp1252 for a CSV file from Excel on Windows, or --encoding utf-16 for its "
            '"Unicode text". If it is no text at all, save it as CSV, JSON Lines, Parquet or xlsx, plain or gzipped'
        )
