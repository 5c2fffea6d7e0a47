"""Messages, warnings and progress, all on stderr."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm

_MOST_WARNINGS = 20
_NAMES_LISTED = 5
_LOG_PAUSE = 30
# Users' text must not move the cursor or recolour a terminal.
_CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Spells out the control characters of `text`."""
    return text.translate(_CONTROL_CHARACTERS)


def say(message: str) -> None:
    """Shows one message to the person at the keyboard."""
    # In a log, tqdm would draw a counter that was meant to stay hidden.
    (tqdm.write if sys.stderr.isatty() else print)(printable(message), file=sys.stderr)


def show(summary: str) -> None:
    """Prints a result for people. What the terminal's encoding lacks is spelled out, as on standard error."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(summary).encode(encoding, "backslashreplace").decode(encoding))


def some(names: Sequence[str]) -> str:
    """Words the first few of `names` for a message."""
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


def progress(task: str, *, hidden: bool = False) -> tqdm:
    """Makes a counter of rows. A terminal shows one line, and a log gets one twice a minute."""
    pauses = {} if sys.stderr.isatty() else {"delay": _LOG_PAUSE, "mininterval": _LOG_PAUSE, "maxinterval": _LOG_PAUSE}
    return tqdm(desc=task, unit=" rows", leave=False, disable=hidden, **pauses)
