"""Finds columns by name, in any letter case, or by a pattern with `*`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from conformal_torch.io.tables.cells import as_text, folded
from conformal_torch.io.tables.errors import TableError, listed, shown, suggestion
from conformal_torch.io.tables.header import usual_names
from conformal_torch.io.tables.raw_table import RawTable

Spec = str | Sequence[str]
"""A name, a pattern such as `logit_*`, several joined by commas, or a list of these."""

_GAP = r"(?<![\s_])[\s_]++"  # A whole run, or a long one would be tried at each of its characters.


class Selection(NamedTuple):
    positions: tuple[int, ...]
    suffixes: list[str]
    """What `*` matched in each name, or the whole name."""
    by_pattern: bool


class ColumnFinder:
    """A table's columns. They are named in any letter case; `*` is a wildcard and `a,b` names two."""

    def __init__(self, raw: RawTable) -> None:
        self.raw, self.name, self._names = raw, raw.name, raw.columns
        self.columns = [name for name in raw.columns if name]
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(self._names):
            if name:
                self._positions[folded(name)].append(position)
        self._found = cache(self._search)

    def has(self, spec: Spec) -> bool:
        """Whether all of these columns exist."""
        return isinstance(self._find(spec), Selection)

    def first(self, specs: Sequence[Spec]) -> Spec | None:
        return next(filter(self.has, specs), None)

    def select(self, spec: Spec) -> list[str]:
        """The names as the file spells them."""
        return [self._names[position] for position in self.find(spec).positions]

    def suffixes(self, spec: Spec) -> list[str]:
        """What `*` matches in each name: `cs.LG` for `logit_*` and `logit_cs.LG`. A plain name gives itself."""
        return list(self.find(spec).suffixes)

    def find(self, spec: Spec, advice: str = "") -> Selection:
        found = self._find(spec)
        if isinstance(found, str):
            raise self.missing(found, advice)
        return found

    @property
    def header_advice(self) -> str:
        """A sentence for a message about a missing column, if the header may be a row of data."""
        looks_like_data = any(re.fullmatch(r"[-+\d.,eE]*\d|.{50,}|.*[;\[].*", name, re.DOTALL) for name in self.columns)
        in_doubt = self.raw.header_number is not None and (looks_like_data or not usual_names(self.columns))
        return "If the file has no header, name its columns with --columns" if in_doubt else ""

    def missing(self, name: str, advice: str = "") -> TableError:
        raw, names = self.raw, self.columns
        if not names:
            return TableError(f"{raw.name}: is empty")
        sentences = [f"{raw.name}: has no column {name!r}{suggestion(name, names)}"]
        if raw.header_number in (None, 1):
            sentences.append(f"Its columns are {listed(names)}")
        else:
            sentences.append(f"The header on {raw.unit} {raw.header_number} has {listed(names)}")
            sentences.append("If the header is elsewhere, give --header-row")
        if raw.delimiter and len(names) == 1 and re.search(r"\W", names[0]):
            sentences.append("If that is several names, give --delimiter")
        return TableError(". ".join(filter(None, [*sentences, advice, self.header_advice])))

    def _find(self, spec: Spec) -> Selection | str:
        """The columns, or the part of `spec` that names none."""
        return self._found((spec,) if isinstance(spec, str) else tuple(spec))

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
            raise TableError(f"{self.name}: columns {numbers} are each called {shown(name)}. Rename one")
        return candidates[0]

    def _matching(self, pattern: str) -> dict[int, str]:
        pieces = [_GAP.join(map(re.escape, re.split(r"[\s_]+", piece))) for piece in re.split(r"\*+", pattern)]
        expression = re.compile("(.*)".join(pieces), re.IGNORECASE | re.DOTALL)
        matches = map(expression.fullmatch, self.columns)
        return {self._named(match[0]): "".join(match.groups()).strip() or match[0] for match in matches if match}
