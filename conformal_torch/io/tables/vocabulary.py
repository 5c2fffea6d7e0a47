"""The labels that a model knows, and the ways in which a file may refer to them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from conformal_torch.io.tables.cells import folded
from conformal_torch.io.tables.errors import CellError, listed, shown, suggestion

CLASS_NUMBER = re.compile(r"([0-9]{1,9})(?:\.0)?")
"""pandas writes 3 as 3.0 in a column that has gaps."""
_NOTHING = ("none", "-")


class Vocabulary:
    """Finds a label by its name, exactly or else in another letter case, or by its class number.

    Each of the `stand_ins` is a further name, and the label whose place it has in `index`.
    """

    def __init__(self, names: Sequence[str], stand_ins: Sequence[tuple[str, str]] = ()) -> None:
        self.names = list(names)
        self.index = {name: position for position, name in enumerate(self.names)}
        self.index |= {name: self.index[label] for name, label in stand_ins if label in self.index}
        self._most_parts = cache(lambda separator: 1 + max((name.count(separator) for name in self.index), default=0))
        self._alike: dict[str, list[str]] = defaultdict(list)
        for name in self.index:
            self._alike[folded(name)].append(name)
        self._by_number = _by_number(self.names)

    def find(self, name: str) -> str | None:
        if name in self.index:
            return name
        if number := CLASS_NUMBER.fullmatch(name):
            return self._by_number.get(int(number[1]))
        alike = self._alike.get(folded(name), [])
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str, *, others: bool) -> str:
        """The known spelling of `name`. With `others`, a name that can only be another label is kept as it is."""
        if (found := self.find(name)) is not None:
            return found
        if name.lower() in _NOTHING:
            advice = ". For no labels, leave the cell empty"
        elif re.fullmatch(r"[-\d.,\s]+", name) and not any(map(str.isdigit, self.names)):
            # Numbers that count from 1 would all be off by one, and this is the only sign of it.
            advice = f". Class numbers run from {min(self._by_number, default=0)} to {max(self._by_number, default=0)}"
            advice += f", for {listed(list(self._by_number.values()), 3)}"
        elif others:
            return name
        else:
            advice = suggestion(name, self.names) or f". The model's outputs are for {listed(self.names, 5)}"
        raise CellError(f"holds the unknown label {shown(name)}{advice}")

    def parse(self, text: str, separator: str) -> list[str]:
        """Splits at `separator`, except inside a known name. Unknown parts are returned as they are."""
        parts = text.split(separator)
        names, start = [], 0
        while start < len(parts):
            ends = range(min(start + self._most_parts(separator), len(parts)), start + 1, -1)
            end = next((end for end in ends if self.find(separator.join(parts[start:end]).strip())), start + 1)
            names.append(separator.join(parts[start:end]).strip())
            start = end
        return [name for name in names if name]


def _by_number(names: list[str]) -> dict[int, str]:
    """A label's number is its position, unless the names carry numbers of their own, as `class_1` and `class_2` do."""
    numbered = [match for name in names if (match := re.fullmatch(r"(\D*)([0-9]{1,9})", name))]
    own = {int(match[2]): match[0] for match in numbered}
    if len(own) == len(names) and len({match[1] for match in numbered}) == 1:
        return dict(sorted(own.items()))
    return {} if any(map(str.isdigit, names)) else dict(enumerate(names))
