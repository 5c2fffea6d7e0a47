"""Finds columns by name, in any letter case, or by a pattern with `*`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from conformal_torch.io.tables.cells import as_text, folded
from conformal_torch.io.tables.errors import TableError, listed, shown, suggestion
from conformal_torch.io.tables.source import Source

Spec = str | Sequence[str]
"""A name, a pattern such as `logit_*`, several joined by commas, or a list of these."""

_GAP = r"(?<![\s_])[\s_]++"  # A whole run, or a long one would be tried at each of its characters.


class Selection(NamedTuple):
    positions: tuple[int, ...]
    suffixes: list[str]
    """What `*` matched in each name, or the whole name."""
    by_pattern: bool


class Columns:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._names = source.columns
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(self._names):
            if name:
                self._positions[folded(name)].append(position)
        self._found: dict[tuple[str, ...], Selection | str] = {}

    def has(self, spec: Spec) -> bool:
        return isinstance(self._find(spec), Selection)

    def select(self, spec: Spec, advice: str = "") -> Selection:
        found = self._find(spec)
        if isinstance(found, str):
            raise self.missing(found, advice)
        return found

    def missing(self, name: str, advice: str = "") -> TableError:
        source, names = self._source, [name for name in self._names if name]
        if not names:
            return TableError(f"{source.name}: is empty")
        sentences = [f"{source.name}: has no column {name!r}{suggestion(name, names)}"]
        if source.header_number in (None, 1):
            sentences.append(f"Its columns are {listed(names)}")
        else:
            sentences.append(f"The header on {source.unit} {source.header_number} has {listed(names)}")
            sentences.append("If the header is elsewhere, give --header-row")
        if source.delimiter and len(names) == 1 and re.search(r"\W", names[0]):
            sentences.append("If that is several names, give --delimiter")
        return TableError(". ".join([*sentences, advice] if advice else sentences))

    def _find(self, spec: Spec) -> Selection | str:
        """The columns, or the part of `spec` that names none."""
        key = (spec,) if isinstance(spec, str) else tuple(spec)
        if key not in self._found:
            self._found[key] = self._search(key)
        return self._found[key]

    def _search(self, spec: Sequence[str]) -> Selection | str:
        found: dict[int, str] = {}
        by_pattern = False
        for entry in spec:
            for part in [entry] if folded(entry) in self._positions else entry.split(","):
                part = as_text(part)
                if folded(part) in self._positions:
                    position = self._named(part)
                    found[position] = self._names[position]
                elif "*" in part and (matches := self._matching(part)):
                    found.update(matches)
                    by_pattern = True
                else:
                    return part if len(spec) == 1 else entry
        return Selection(tuple(found), list(found.values()), by_pattern) if found else ""

    def _named(self, name: str) -> int:
        alike = self._positions[folded(name)]
        candidates = [position for position in alike if self._names[position] == name] or alike
        if len(candidates) > 1:
            numbers = " and ".join(str(position + 1) for position in candidates[:5])
            raise TableError(f"{self._source.name}: columns {numbers} are each called {shown(name)}. Rename one")
        return candidates[0]

    def _matching(self, pattern: str) -> dict[int, str]:
        pieces = [_GAP.join(map(re.escape, re.split(r"[\s_]+", piece))) for piece in re.split(r"\*+", pattern)]
        expression = re.compile("(.*)".join(pieces), re.IGNORECASE | re.DOTALL)
        matches = (expression.fullmatch(name) for name in self._names if name)
        return {self._named(match[0]): "".join(match.groups()).strip() or match[0] for match in matches if match}
