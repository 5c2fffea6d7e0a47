"""Finds repeated ids, in the same memory for any number of rows."""

import sqlite3
from collections.abc import Sequence
from itertools import chain

_VALUES_AT_ONCE = 512  # Old releases of SQLite take 999.


class SeenIds:
    """The ids of the rows so far."""

    def __init__(self) -> None:
        # An empty name gives a private database that spills to a temporary file once it outgrows a small cache.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID")

    def add(self, ids: Sequence[str], numbers: Sequence[int]) -> tuple[int, int] | None:
        """The position of the first id that another row has, and the number of that row."""
        try:
            return self._add(ids, numbers)
        except sqlite3.OperationalError as error:
            raise OSError(
                f"cannot keep the ids in a temporary file ({error}). Free some space, or set TMPDIR to another folder"
            ) from None

    def _add(self, ids: Sequence[str], numbers: Sequence[int]) -> tuple[int, int] | None:
        values, added = list(chain.from_iterable(zip(ids, numbers, strict=True))), 0
        for start in range(0, len(values), _VALUES_AT_ONCE):
            part = values[start : start + _VALUES_AT_ONCE]
            rows = ",".join(["(?,?)"] * (len(part) // 2))
            added += self._database.execute(f"INSERT OR IGNORE INTO seen VALUES {rows}", part).rowcount
        if added < len(ids):
            for position, (name, number) in enumerate(zip(ids, numbers, strict=True)):
                (first,) = self._database.execute("SELECT number FROM seen WHERE id = ?", (name,)).fetchone()
                if first != number:
                    return position, first
        return None

    def close(self) -> None:
        self._database.close()
