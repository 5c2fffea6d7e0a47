"""Reads a pipe's lines in a thread, so that the reader can ask whether another has arrived."""

import queue
import threading
from contextlib import suppress
from typing import TextIO

_MOST_WAITING = 64
_POLL_SECONDS = 0.1


class LiveLines:
    """Reads `text` to its end, and closes it. A thread does so, because Windows cannot poll a pipe."""

    def __init__(self, text: TextIO, limit: int) -> None:
        self._waiting: queue.Queue[str | Exception] = queue.Queue(_MOST_WAITING)
        self._next: str | Exception | None = None
        self._closed = False
        threading.Thread(target=self._pump, args=(text, limit), daemon=True).start()

    def has_arrived(self, patience: float) -> bool:
        """Whether the next line, or the end, comes within `patience` seconds."""
        if self._next is None:
            with suppress(queue.Empty):
                self._next = self._waiting.get(timeout=patience)
        return self._next is not None

    def read(self) -> str:
        """Waits for the next line, which is `""` at the end."""
        while not self.has_arrived(_POLL_SECONDS):  # In steps, so that Ctrl-C is noticed on Windows.
            pass
        line = self._next
        if isinstance(line, Exception):
            raise line
        self._next = None if line else ""
        return line or ""

    def close(self) -> None:
        self._closed = True

    def _pump(self, text: TextIO, limit: int) -> None:
        line: str | Exception = "\n"
        while isinstance(line, str) and line and not self._closed:
            try:
                line = text.readline(limit + 1)
            except Exception as error:  # Raised again where the line is read.
                line = error
            while not self._closed:
                with suppress(queue.Full):
                    self._waiting.put(line, timeout=_POLL_SECONDS)
                    break
        text.close()
