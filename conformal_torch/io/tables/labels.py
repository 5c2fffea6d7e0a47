"""Labels from a list, a joined string or 0/1 cells."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import compress
from typing import Any

from conformal_torch.io.tables import asrs
from conformal_torch.io.tables.cells import as_text, folded, unexpected
from conformal_torch.io.tables.errors import CellError, listed, shown, suggestion
from conformal_torch.io.tables.printed import STRING, unwrapped

# A comma comes last, because names contain commas far more often than the others.
_SEPARATORS = (";", "；", "|", "\n", ",", "，", "、")
_STRING_LIST = re.compile(rf"(?:(?:{STRING})[\s,]*+)++")
_DICTIONARY = re.compile(rf"\[?\{{(?:{STRING})\s*:")
_ON = re.compile(r"1(?:[.,]0+)?(?:e\+00)?|true|t|yes|y|[x×✓✔☑✅]\ufe0f?", re.IGNORECASE)
_OFF = re.compile(r"0(?:[.,]0+)?(?:e\+00)?|false|f|no|n|[-–☐]?", re.IGNORECASE)
_REMEMBERED_CELLS, _LONGEST_REMEMBERED = 4096, 1000
_NOTHING = ("none", "nan", "na", "n/a", "null", "-")


@lru_cache(_REMEMBERED_CELLS)
def _mark(text: str) -> bool | None:
    return True if _ON.fullmatch(text) else False if _OFF.fullmatch(text) else None


def is_on(value: Any) -> bool:
    """Whether a cell of a 0/1 column is marked. People mark the ones and leave the rest empty."""
    if (mark := _mark(as_text(value))) is None:
        raise unexpected(value, "0 or 1")
    return mark


def are_marks(cells: Sequence[Any]) -> bool:
    """Whether these could be the cells of a label's 0/1 column."""
    try:
        return sum(map(is_on, cells)) > 0
    except CellError:
        return False


def is_name(value: Any) -> bool:
    """Whether a cell holds a word, and so belongs to no 0/1 column."""
    text = as_text(value) if isinstance(value, str) else ""
    return any(map(str.isalpha, text)) and _mark(text) is None


class Vocabulary:
    """The labels that a model knows, found exactly or else in another letter case."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.index = {name: position for position, name in enumerate(self.names)}
        self._most_parts = cache(lambda separator: 1 + max((name.count(separator) for name in self.names), default=0))
        self._alike: dict[str, list[str]] = defaultdict(list)
        for name in self.names:
            self._alike[folded(name)].append(name)

    def find(self, name: str) -> str | None:
        if name in self.index:
            return name
        alike = self._alike.get(folded(name), [])
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            advice = suggestion(name, self.names) or f". The model's outputs are for {listed(self.names, 5)}"
            if name.lower() in _NOTHING:
                advice = ". For no labels, leave the cell empty"
            elif name.isdigit() and not any(map(str.isdigit, self.names)):
                advice = f". Labels go by name, such as {listed(self.names, 3)}"
            raise CellError(f"holds the unknown label {shown(name)}{advice}")
        return found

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


class LabelReader:
    """Reads the cells of one label column."""

    def __init__(self, known: Vocabulary | None, separator: str | None, *, is_asrs: bool) -> None:
        self._known = known
        self._given = separator
        self._learned: str | None = None
        self._spellings: dict[str, str] = {}
        self._pairs_are_vectors: bool | None = None
        self._is_asrs = is_asrs
        # A column repeats its combinations. What a cell means may change once, when the separator is learned.
        self._remembered = lru_cache(_REMEMBERED_CELLS)(lambda text, _separator: self._names(text))

    def learn(self, values: Sequence[Any]) -> None:
        """Without known labels, a column has one separator: the least ambiguous that its first joined cells hold."""
        if self._learned is None and self._known is None:
            texts = [unwrapped(as_text(value)) for value in values if isinstance(value, str)]
            joined = "".join(text for text in texts if not _is_bracketed(text))
            self._learned = next((separator for separator in _SEPARATORS if separator in joined), None)
        if self._pairs_are_vectors is None:
            # [0, 1] may name the labels 0 and 1, or mark the second of two. Vectors all have the same length.
            numbered = self._known is None or "0" in self._known.index
            self._pairs_are_vectors = not numbered or all(map(self._is_pair, values))

    def _is_pair(self, value: Any) -> bool:
        try:
            entries = self._entries(value)
        except CellError:
            return False  # `one` reports it, with its row.
        return len(entries) == 2 and _is_vector(entries)

    def _entries(self, value: Any) -> list[Any]:
        return value if isinstance(value, list) else self._split(unwrapped(as_text(value)))

    def one(self, value: Any) -> tuple[str, ...]:
        is_short_text = isinstance(value, str) and len(value) <= _LONGEST_REMEMBERED
        return self._remembered(value, self._learned) if is_short_text else self._names(value)

    def _names(self, value: Any) -> tuple[str, ...]:
        entries = self._entries(value)
        if _is_vector(entries) and (len(entries) != 2 or self._pairs_are_vectors):
            if (
                self._known
                and len(entries) == len(self._known.names)
                and (len(entries) > 1 or self._known.names != ["0"])
            ):
                return tuple(compress(self._known.names, map(int, entries)))
            if len(entries) > 1:
                cause = f"there are {len(self._known.names)} labels" if self._known else "nothing names the labels"
                raise CellError(f"holds {len(entries)} zeros and ones, but {cause}")
        names = [name for name in map(as_text, entries) if name]
        if self._known:
            names = list(map(self._known.require, names))
        elif isinstance(value, str) and not _is_bracketed(unwrapped(as_text(value))):
            # People vary the case and the spaces of what they type. A program that wrote a list meant it.
            names = [self._spellings.setdefault(folded(name), " ".join(name.split())) for name in names]
        return tuple(dict.fromkeys(names))

    def _split(self, text: str) -> list[Any]:
        if not text:
            return []
        if self._known and self._known.find(text):
            return [text]
        if _is_bracketed(text):
            return _written_list(text)
        if _STRING_LIST.fullmatch(text):
            return _written_list(f"[{text}]")
        if _DICTIONARY.match(text) or text.startswith(("['", '["')):  # A list that gets here was cut short.
            raise unexpected(text, "a whole list of names")
        if self._given:
            return self._known.parse(text, self._given) if self._known else text.split(self._given)
        if self._is_asrs:
            return asrs.split_labels(text)
        if self._known:
            return self._split_known(text, self._known)
        if self._learned is None:
            return [text]
        for separator in _SEPARATORS[: _SEPARATORS.index(self._learned)]:
            if separator in text:
                raise CellError(
                    f"holds {shown(text)}, with {separator!r}, but earlier rows join their labels with "
                    f"{self._learned!r}. Say which is meant with --label-separator"
                )
        return text.split(self._learned)

    @staticmethod
    def _split_known(text: str, known: Vocabulary) -> list[str]:
        readings = []
        for separator in (*_SEPARATORS, " "):
            if separator in text:
                names = known.parse(text, separator)
                if all(map(known.find, names)):
                    return names
                if separator != " " or any(map(known.find, names)):
                    readings.append(names)
        mixed = [name for name in map(str.strip, re.split(f"[{''.join(_SEPARATORS)}]", text)) if name]
        return mixed if not readings or all(map(known.find, mixed)) else readings[0]


def _is_vector(entries: list[Any]) -> bool:
    return bool(entries) and all(entry in (0, 1, "0", "1") for entry in entries)


def _is_bracketed(text: str) -> bool:
    if text[:1] + text[-1:] not in ("[]", "{}", "()"):
        return False
    inner = text[1:-1].strip()
    if _DICTIONARY.match(text):
        return False
    # "(UAS) Fly Away (UAS)" and "[a];[b]" are names with brackets, not lists.
    return not inner or bool(_STRING_LIST.fullmatch(inner)) or (text[0] != "(" and text[-1] not in inner)


def _written_list(text: str) -> list[Any]:
    """A list as JSON, Python, NumPy or PostgreSQL prints it."""
    inner = text[1:-1].strip()
    try:
        return list(json.loads(f"[{inner}]"))
    except (ValueError, RecursionError):
        pass
    if _STRING_LIST.fullmatch(inner):
        # One by one, as NumPy leaves out the commas and Python would then join the names.
        try:
            return [ast.literal_eval(string) for string in re.findall(STRING, inner)]
        except (ValueError, SyntaxError):
            raise unexpected(text, "a list of labels") from None
    marks = inner.replace(",", " ").split()
    if set(marks) <= {"0", "1", "0.", "1.", "False", "True"}:
        return [int(is_on(mark.rstrip("."))) for mark in marks]
    entries = re.findall(rf"\s*({STRING}|[^,;]+)", inner)
    return [entry.strip().strip("'\"‘’“”") for entry in entries]
