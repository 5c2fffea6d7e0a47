"""Reads a row's labels from one cell: a list, a joined string, a 0/1 vector or a labelling tool's object."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Any

from conformal_torch.io.tables import asrs
from conformal_torch.io.tables.cells import as_text, folded, is_blank, is_unknown, unexpected
from conformal_torch.io.tables.errors import CellError, shown
from conformal_torch.io.tables.label_objects import flattened
from conformal_torch.io.tables.marks import ON, mark_of
from conformal_torch.io.tables.printed import STRING, unwrapped
from conformal_torch.io.tables.vocabulary import CLASS_NUMBER, Vocabulary

# A comma comes last, because names contain commas far more often than the others.
_SEPARATORS = (";", "；", "|", "\n", ",", "，", "、")
_OTHER_SEPARATOR = re.compile(r"[#/+&~^\\\t]+")
_STRING_LIST = re.compile(rf"(?>(?:(?:{STRING})[\s,]*+)+)")
_DICTIONARY = re.compile(rf"\[?\{{(?:{STRING})\s*:")
_REMEMBERED_CELLS, _LONGEST_REMEMBERED = 4096, 1000


class LabelReader:
    """Reads the cells of one label column.

    `classes` are the names that the file gives to its class numbers. With `others`, a label that is not `known` is
    kept instead of refused.
    """

    def __init__(
        self, known: Vocabulary | None, separator: str | None, classes: list[str] | None, *, others: bool, is_asrs: bool
    ) -> None:
        self._known, self._given, self._others, self._is_asrs = known, separator, others, is_asrs
        # A model without names of its own, such as one with LABEL_0 and LABEL_1, takes the numbers as they are.
        self._classes = classes if not known or any(map(known.find, classes or ())) else None
        self._learned: str | None = None
        self._spellings: dict[str, str] = {}
        self._pairs_are_vectors = self._writes_zeros = False
        # A column repeats its combinations. What a cell means may change once, when the separator is learned.
        self._remembered = lru_cache(_REMEMBERED_CELLS)(
            lambda cell, _separator: self._names(list(cell) if isinstance(cell, tuple) else cell)
        )
        self.has_lists = False
        """Whether a cell so far was a list or an object. A program then wrote the names, and meant each as it is."""

    def start(self, head: Sequence[Any]) -> None:
        """Learns from the first rows whether the cells are 0/1 vectors."""
        self.learn(head)
        numbers: list[list[Any]] = []
        for value in head:
            try:
                entries = self._entries(value)
                if not is_blank(value) and all(
                    CLASS_NUMBER.fullmatch(as_text(entry)) or isinstance(entry, bool) for entry in entries
                ):
                    numbers.append(entries)
            except CellError:
                pass  # `one` reports it, with its row.
        # [0, 1] may give the classes 0 and 1, or mark the second of two. Vectors all have the same length.
        self._pairs_are_vectors = all(len(entries) == 2 and _is_vector(entries) for entries in numbers)
        self._writes_zeros = any(self._is_marks(entries) and 0 in map(int, entries) for entries in numbers)

    def learn(self, values: Sequence[Any]) -> None:
        """Without known labels, a column has one separator: the least ambiguous that its first joined cells hold."""
        if self._learned is None and self._known is None:
            texts = [unwrapped(as_text(value)) for value in values if isinstance(value, str)]
            joined = "".join(text for text in texts if not _is_bracketed(text) and not _DICTIONARY.match(text))
            self._learned = next((separator for separator in _SEPARATORS if separator in joined), None)

    def one(self, value: Any) -> tuple[str, ...] | None:
        """The names in a cell, or None if they are unknown."""
        if isinstance(value, str) and len(value) <= _LONGEST_REMEMBERED:
            return self._remembered(value, self._learned)
        if isinstance(value, list) and len(value) <= _LONGEST_REMEMBERED and set(map(type, value)) <= {str, int}:
            return self._remembered(tuple(value), self._learned)
        return self._names(value)

    def _names(self, value: Any) -> tuple[str, ...] | None:
        entries = self._entries(value)
        if any(map(self._is_unknown, entries)) or (self._writes_zeros and is_blank(value)):
            return None
        if self._is_marks(entries):
            if self._known and len(entries) == len(self._known.names):
                return tuple(compress(self._known.names, map(int, entries)))
            cause = f"there are {len(self._known.names)} labels" if self._known else "nothing names the labels"
            raise CellError(f"holds {len(entries)} zeros and ones, but {cause}")
        names = [name for name in map(as_text, entries) if name]
        if self._known:
            names = [self._known.require(name, others=self._others) for name in names]
        elif isinstance(value, str) and not self.has_lists:
            # People vary the case and the spaces of what they type. A program that wrote a list meant it.
            names = [self._spellings.setdefault(folded(name), " ".join(name.split())) for name in names]
        return tuple(dict.fromkeys(names))

    def _is_unknown(self, entry: Any) -> bool:
        if self._known:
            return is_unknown(entry) and not (isinstance(entry, str | int) and self._known.find(str(entry)))
        # With no names to go by, only the whole column shows whether a word such as NA is a label.
        return is_unknown(entry) and not (isinstance(entry, str) and entry.isalpha())

    def _is_marks(self, entries: list[Any]) -> bool:
        if len(entries) == 1:
            return (
                _is_vector(entries)
                and self._known is not None
                and len(self._known.names) == 1
                and "0" not in self._known.index
            )
        return _is_vector(entries) and (len(entries) > 2 or self._pairs_are_vectors)

    def _entries(self, value: Any) -> list[Any]:
        if isinstance(value, list | dict):
            self.has_lists, entries = True, value
        elif not isinstance(value, str) and is_unknown(value):
            return [value]
        else:
            entries = self._split(unwrapped(as_text(value)))
        flat = flattened(entries, self._known.names if self._known else ())
        return list(map(self._class_name, flat)) if self._classes else flat

    def _class_name(self, entry: Any) -> Any:
        classes = self._classes or []
        if (number := CLASS_NUMBER.fullmatch(str(entry))) and int(number[1]) >= len(classes):
            raise CellError(f"holds the class number {entry}, but the file names {len(classes)} classes")
        return classes[int(number[1])] if number else entry

    def _split(self, text: str) -> list[Any]:
        if not text:
            return []
        if self._known and self._known.find(text):
            return [text]
        if _DICTIONARY.match(text):
            self.has_lists = True
            return _written_objects(text)
        if _is_bracketed(text) or _STRING_LIST.fullmatch(text):
            self.has_lists = True
            return _written_list(text if _is_bracketed(text) else f"[{text}]")
        if text.startswith(("['", '["')):  # A list that gets here was cut short.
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
        for separator in dict.fromkeys(_OTHER_SEPARATOR.findall(text[:_LONGEST_REMEMBERED])):
            if (
                (names := known.parse(text, separator))
                and all(map(known.find, names))
                and not CLASS_NUMBER.fullmatch(names[0])
            ):
                return names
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


def _literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # About backslashes that escape nothing.
        return ast.literal_eval(text)


def _written_objects(text: str) -> list[Any]:
    """Reads an object, or a list of them, as JSON or Python prints it."""
    for parse in json.loads, _literal:
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value if isinstance(value, list) else [value]
    raise unexpected(text, "a whole list of names")


def _written_list(text: str) -> list[Any]:
    """Reads a list as JSON, Python, NumPy or PostgreSQL prints it."""
    inner = text[1:-1].strip()
    try:
        return list(json.loads(f"[{inner}]"))
    except (ValueError, RecursionError):
        pass
    if _STRING_LIST.fullmatch(inner):
        # One by one, as NumPy leaves out the commas and Python would then join the names.
        try:
            return [_literal(string) for string in re.findall(STRING, inner)]
        except (ValueError, SyntaxError):
            raise unexpected(text, "a list of labels") from None
    marks = inner.replace(",", " ").split()
    written = [mark for mark in marks if mark != "None" and not is_unknown(mark)]
    if written and set(written) <= {"0", "1", "0.", "1.", "False", "True"}:
        return [int(mark_of(mark) == ON) for mark in written] + [None] * (len(marks) - len(written))
    if all(map(str.isdecimal, marks)):
        return marks
    entries = re.findall(rf"\s*({STRING}|[^,;]+)", inner)
    return [entry.strip().strip("'\"‘’“”") for entry in entries]
