"""Messages, warnings and progress, all on stderr."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

_MOST_WARNINGS = 20
_NAMES_LISTED = 5
# Users' text must not move the cursor or recolour a terminal.
_CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """`text` with its control characters spelled out."""
    return text.translate(_CONTROL_CHARACTERS)


def say(message: str) -> None:
    """One message for the person at the keyboard."""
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
    """Gives a function that counts rows as done. A log file gets an update twice a minute."""
    from tqdm import tqdm

    pause = 0.3 if sys.stderr.isatty() else 30
    with tqdm(desc=task, unit=" rows", delay=pause, mininterval=pause, leave=False, disable=hidden) as bar:
        yield bar.update
