"""A text file's lines, numbered and bounded in length."""

import codecs
import gzip
import io
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import BinaryIO

from conformal_torch.io.tables.errors import TableError
from conformal_torch.io.tables.limits import BATCH_CHARACTERS, HEAD_ROWS, MAX_ROW_CHARACTERS, row_too_long
from conformal_torch.io.tables.live_lines import LiveLines
from conformal_torch.io.tables.unread import unread_format

GZIP_ERRORS = EOFError, gzip.BadGzipFile, zlib.error
# Seconds to wait for a pipe's next line: between rows, and at the start, where more rows help to find the header.
_PATIENCE, _FIRST_PATIENCE = 0.002, 0.05


class Lines:
    """An iterator over lines that can look ahead and step back. `number` is that of the last line given."""

    def __init__(self, stream: BinaryIO, name: str, encoding: str) -> None:
        try:
            encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
            # Cells get \n for every line end anyway, and translating is faster than searching for all three.
            self.text = io.TextIOWrapper(stream, encoding=encoding)
        except LookupError:
            raise TableError(f"{encoding!r} is not an encoding; try --encoding cp1252 or --encoding utf-16") from None
        self.name = name
        self.number = 0
        self.limit = MAX_ROW_CHARACTERS
        self._ahead: deque[str] = deque()
        self._error: TableError | None = None
        self._live: LiveLines | None = None

    def go_live(self) -> None:
        """From here on, notices when a pipe pauses."""
        self._live = LiveLines(self.text, self.limit)

    def close(self) -> None:
        """Leaves the stream open, since it may be standard input. A live one is closed by its thread."""
        if self._live:
            self._live.close()
        else:
            self.text.detach()

    @property
    def is_live(self) -> bool:
        return self._live is not None

    def pauses(self) -> bool:
        """Whether the lines come from a pipe that has no further row yet."""
        try:
            while self._live and not any(map(str.strip, self._ahead)):
                if not self._live.has_arrived(_PATIENCE):
                    return True
                if len(self._ahead) > HEAD_ROWS or not next(self._reading_ahead(), ""):
                    break
        except TableError as error:
            self._error = error
            return True
        return False

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        if not self._ahead:
            next(self._reading_ahead())
        self.number += 1
        return self._ahead.popleft()

    def peek(self, count: int, characters: int = 0, needed: int = 1) -> list[str]:
        """Up to `count` of the coming lines, or fewer if they fill a batch that already has `characters`.

        A line that cannot be read ends them. Its error is raised once it is reached, so errors come in order.
        Once they have `needed` lines with text, a pause in a pipe ends them too.
        """
        lines: list[str] = []
        try:
            for line in chain(list(self._ahead), self._reading_ahead()) if count else ():
                lines.append(line)
                characters += len(line)
                if len(lines) == count or characters > BATCH_CHARACTERS:
                    break
                if self._live:
                    needed -= bool(line.strip())
                    if needed < 1 and len(lines) == len(self._ahead) and not self._live.has_arrived(_FIRST_PATIENCE):
                        break
        except TableError as error:
            self._error = error
        return lines

    @property
    def has_failed(self) -> bool:
        """Whether `peek` has met a line that cannot be read."""
        return self._error is not None

    def skip(self, count: int) -> None:
        """Passes over lines that `peek` gave."""
        for _ in range(count):
            self._ahead.popleft()
        self.number += count

    def put_back(self, lines: Sequence[str]) -> None:
        self._ahead.extendleft(reversed(lines))
        self.number -= len(lines)

    def _reading_ahead(self) -> Iterator[str]:
        """Reads line after line into `_ahead`, as far as the caller iterates."""
        if self._error:
            raise self._error
        number, limit = self.number + len(self._ahead) + 1, self.limit
        try:
            for line in iter(self._live.read if self._live else partial(self.text.readline, limit + 1), ""):
                if len(line) > limit:
                    raise row_too_long(f"{self.name}, line {number}")
                if number == 1 and "\0" in line:
                    raise self._undecodable(number)
                self._ahead.append(line)
                yield line
                number += 1
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object[: error.start].count(b"\n")  # Text is decoded some lines ahead.
            raise self._undecodable(number) from None
        except GZIP_ERRORS as error:
            raise TableError(f"{self.name}: the gzip file is damaged or cut short ({error})") from None

    def _undecodable(self, number: int) -> TableError:
        if named := unread_format(self.name):
            return named
        return TableError(
            f"{self.name}, line {number}: is not {self.text.encoding.removesuffix('-sig')} text. Name the file's "
            "encoding, such as --encoding cp1252 for a CSV file from Excel on Windows, or --encoding utf-16 for its "
            '"Unicode text". If it is no text at all, save it as CSV, JSON Lines, Parquet or xlsx, plain or gzipped'
        )
