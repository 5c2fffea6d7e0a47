"""Numbers as they are stored or typed, with a decimal point or a decimal comma."""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from conformal_torch.io.tables.cells import NOT_AVAILABLE, as_text, unexpected
from conformal_torch.io.tables.errors import CellError, shown
from conformal_torch.io.tables.printed import unwrapped
from conformal_torch.io.tables.raw_table import ABSENT, RawTable

_EMPTY = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "<na>", "\\n"}
_WORDS = {"true": 1.0, "false": 0.0}
_CURRENCY = re.compile("[$£¥€₩₪₹₺₽]")
_CURRENCY_AT_AN_END = re.compile(rf"^([-+(]?){_CURRENCY.pattern} *+|(?<! ) *+{_CURRENCY.pattern}(\)?)$")
_INDIAN_GROUPS = re.compile(r"[-+]?[1-9]\d?(?:,\d\d)+,\d{3}(?:\.\d*)?")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}%?")
_DECIMAL_COMMA = re.compile(r"-?\d+,(?!\d{3}$)\d+")
_ACCOUNTING_NEGATIVE = re.compile(r"\((\d[^()]*)\)|(\d.*)-")
_WORD_OR_DATE = re.compile(r"^\W*[^\W\d]|^\d+[-/.]\d+[-/]\d|^\d+:\d")
_OTHER = {".": ",", ",": "."}
_WRITTEN_WITH = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(?:[1-9]\d{{0,2}}(?:[{other} '’]\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?%?"
    )
    for mark, other in _OTHER.items()
}


def _tidied(text: str) -> str:
    text = unicodedata.normalize("NFKC", unwrapped(as_text(text)))
    text = text.replace("−", "-").replace("–", "-").replace(" %", "%")
    text, symbols = _CURRENCY_AT_AN_END.subn(r"\1\2", text, count=1)
    if symbols and text == "-":  # Zero, in a spreadsheet's accounting format.
        return "0"
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    return text.replace(",", "") if _INDIAN_GROUPS.fullmatch(text) else text


class NumberReader:
    """Keeps one decimal mark for a whole table, learned from the first number that can be read only one way."""

    def __init__(self, decimal: str | None, table: RawTable) -> None:
        self.mark, self._table = decimal, table
        self._currency: str | None = None

    def learn(self, values: Iterable[Any]) -> None:
        for value in values:
            if self.mark is not None:
                return
            if isinstance(value, str) and ("." in value or "," in value):
                text = _tidied(value)
                fitting = [mark for mark, form in _WRITTEN_WITH.items() if form.fullmatch(text)]
                if len(fitting) == 1:
                    self.mark = fitting[0]

    def _doubts_points(self) -> bool:
        """Semicolons, and decimal commas in any column, come from places where 1.234 may be more than a thousand."""
        if self._table.delimiter in (",", ";"):
            return self._table.delimiter == ";"
        cells = self._table.head.cells(range(len(self._table.columns)))
        return any(isinstance(cell, str) and _DECIMAL_COMMA.fullmatch(cell) for cell in cells)

    def at_once(self, values: Sequence[Any]) -> np.ndarray | None:
        """Reads plain numbers in one call, or gives `None` if some value needs `one`."""
        kinds = set(map(type, values))
        if kinds == {str}:
            joined = "\0".join(values)
            if "_" in joined or (self.mark != "." and "." in joined):
                return None
            if self.mark == ",":
                values = [value.replace(",", ".") for value in values]
        elif not kinds <= {float, int}:
            return None
        try:
            return np.fromiter(map(float, values), np.float64, len(values))
        except (ValueError, OverflowError):
            return None

    def one(self, value: Any) -> float:
        """Reads one value, which is NaN if the cell is empty."""
        if value in (None, ABSENT, NOT_AVAILABLE):
            return math.nan
        if isinstance(value, int | float | Decimal):
            return float(Decimal(value))  # Through Decimal, where a huge integer becomes infinite and does not raise.
        if not isinstance(value, str):
            raise unexpected(value, "a number")
        text = _tidied(value)
        if text.lower() in _EMPTY:
            return math.nan
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if text.lower().lstrip("+-") in ("inf", "infinity"):
            return float(text)
        if self.mark is None and _EITHER_WAY.fullmatch(text):
            if "," in text or self._doubts_points():
                raise CellError(
                    f"holds {shown(value)}, whose {'comma' if ',' in text else 'point'} may mark decimals or "
                    "thousands. Give the decimal mark: --decimal , or --decimal ."
                )
            self.mark = "."
        mark = self.mark or "."
        if not _WRITTEN_WITH[mark].fullmatch(text):
            if _WRITTEN_WITH[_OTHER[mark]].fullmatch(text):
                raise CellError(f"holds {shown(value)}, but the table's decimal mark is {mark!r}")
            if text == "...":
                raise CellError("holds '...': the array was shortened when it was printed. Save its .tolist()")
            raise unexpected(value, "a number")
        if currency := _CURRENCY.search(value):
            self._currency = self._currency or currency[0]
            if currency[0] != self._currency:
                raise CellError(f"holds {shown(value)}, but other amounts are in {self._currency}")
        plain = re.sub(f"[{_OTHER[mark]} '’%]", "", text).replace(mark, ".")
        return _hundredth(plain) if text.endswith("%") else float(plain)


def _hundredth(plain: str) -> float:
    """Divides by 100 and rounds once, so that 12.3% is the same number as 0.123."""
    return float(plain) / 100 if "e" in plain.lower() else float(plain + "e-2")


def may_be_numbers(value: Any) -> bool:
    """Whether a cell is meant as one or more numbers, however badly it is written, and not as a word or a date."""
    if isinstance(value, list):
        return not value or may_be_numbers(value[0])
    if not isinstance(value, str):
        return not isinstance(value, datetime.date | datetime.time | dict)
    text = unwrapped(value.strip()).lower()
    return text in _WORDS or "inf" in text[:4] or not _WORD_OR_DATE.search(text[:100]) or text in _EMPTY


def as_list(value: Any, width: int | None) -> list[Any]:
    """The entries of a cell that may hold several numbers: a list, or one that was written out as text."""
    if isinstance(value, list):
        # A model that was run on one row gives a batch of one.
        return value[0] if len(value) == 1 and isinstance(value[0], list) else value
    if not isinstance(value, str):
        return [value]
    text = unwrapped(value.strip())
    bracketed = text[:1] + text[-1:] in ("[]", "{}") or (text[:1] + text[-1:] == "()" and ", " in text)
    if bracketed:
        text = text[1:-1].strip().removeprefix("[").removesuffix("]")
    if ";" in text or "|" in text:
        return text.replace("|", ";").split(";")
    if bracketed or (width or 1) > 1:
        return text.split(",") if "," in text else text.split()
    return [text]
