"""What goes wrong in a table, and how values appear in the message."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class TableError(ValueError):
    """A table cannot be read. The message names the file, the line or row, and the cause."""


class CellError(ValueError):
    """A fault in one value, raised by code that does not know where the value stands."""


@contextmanager
def refusing(message: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns a library's `errors` into a `TableError` that gives `message` and the library's words."""
    try:
        yield
    except TableError:
        raise
    except errors as error:
        raise TableError(f"{message} ({str(error).strip()})") from None


def shown(value: object) -> str:
    """A value from a file, short and free of control characters."""
    text = repr(value[:80] if isinstance(value, str | list) else value)
    return text if len(text) <= 80 else text[:77] + "..."


def listed(names: Sequence[str], limit: int = 12) -> str:
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(shown, names[:limit])) + rest


def suggestion(name: str, names: Sequence[str]) -> str:
    close = get_close_matches(name[:200], names[:5000], n=1, cutoff=0.7)
    return f" (did you mean {shown(close[0])}?)" if close else ""
