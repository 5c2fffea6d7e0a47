"""Messages, warnings and progress, all on stderr."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

_MOST_WARNINGS = 20
_NAMES_LISTED = 5
_TERMINAL_PAUSE, _LOG_PAUSE = 0.3, 30
_STATUS_WIDTH = 48
# Users' text must not move the cursor or recolour a terminal.
_CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """`text` with its control characters spelled out."""
    return text.translate(_CONTROL_CHARACTERS)


def say(message: str) -> None:
    """One message for the person at the keyboard."""
    _show_status("")
    print(printable(message), file=sys.stderr, flush=True)


def some(names: Sequence[str]) -> str:
    """The first few of `names`, for a message."""
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return ", ".join(map(repr, names[:_NAMES_LISTED])) + more


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows each warning once, without its source line: batch after batch would repeat it."""
    shown: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in shown and len(shown) < _MOST_WARNINGS:
            shown.add(str(message))
            say(f"warning: {message}" + ("\nfurther warnings are not shown" if len(shown) == _MOST_WARNINGS else ""))

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show
        yield


@contextmanager
def progress(task: str, *, hidden: bool = False) -> Iterator[Callable[[int], object]]:
    """Gives a function that counts rows as done. A terminal shows one line, and a log gets one twice a minute."""
    start = shown = time.monotonic()
    done = 0

    def advance(rows: int) -> None:
        nonlocal done, shown
        done, now = done + rows, time.monotonic()
        if hidden or now - shown < (_TERMINAL_PAUSE if sys.stderr.isatty() else _LOG_PAUSE):
            return
        shown, line = now, f"{task}: {done:,} rows in {now - start:,.0f} s"
        if sys.stderr.isatty():
            _show_status(line)
        else:
            say(line)

    if not hidden:
        _show_status(task)
    try:
        yield advance
    finally:
        _show_status("")


def _show_status(line: str) -> None:
    """Replaces the terminal's last line, and leaves the cursor at its start."""
    if sys.stderr.isatty():
        print(f"\r{line:<{_STATUS_WIDTH}}\r", end="", file=sys.stderr, flush=True)
