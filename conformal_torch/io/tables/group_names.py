"""Gives one spelling to the names of a group, as the labels have one."""

import re
from collections.abc import Iterable

from conformal_torch.io.tables.cells import folded

_WHOLE_FLOAT = re.compile(r"(-?[0-9]+)\.0")  # pandas writes 7 as 7.0 in a column that once had gaps.


def group_key(name: str) -> str:
    """The form in which groups are compared."""
    return whole[1] if (whole := _WHOLE_FLOAT.fullmatch(name)) else folded(name)


class GroupNames(dict[str, str]):
    """Maps a cell's text to the `known` group that it spells, or else to the first spelling in the table."""

    def __init__(self, known: Iterable[str]) -> None:
        super().__init__((name, name) for name in known)
        self._by_key: dict[str, str | None] = {}
        for name in self:
            key = group_key(name)
            # A calibration from Python may keep North and north apart. NORTH is then neither.
            self._by_key[key] = None if key in self._by_key else name

    def __missing__(self, text: str) -> str:
        self[text] = self._by_key.setdefault(group_key(text), text) or text
        return self[text]
