"""Numbers as they are stored or typed, with a decimal point or a decimal comma."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from conformal_torch.tables.cells import unexpected
from conformal_torch.tables.errors import CellError, shown

_EMPTY = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?"}
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}%?")
_ACCOUNTING_NEGATIVE = re.compile(r"\((\d[^()]*)\)|(\d.*)-")
_OTHER = {".": ",", ",": "."}
_WRITTEN_WITH = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(?:[1-9]\d{{0,2}}(?:[{other} '’]\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?%?"
    )
    for mark, other in _OTHER.items()
}


def _tidied(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-").replace(" %", "%")
    negative = _ACCOUNTING_NEGATIVE.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text


class NumberReader:
    """Keeps one decimal mark for a whole table, learned from the first number that can be read only one way."""

    def __init__(self, decimal: str | None, delimiter: str | None) -> None:
        self._mark = decimal
        # Semicolons come from places where 1.234 may be more than a thousand.
        self._doubts_points = delimiter == ";"

    @property
    def settled(self) -> bool:
        return self._mark is not None

    def learn(self, values: Iterable[Any]) -> None:
        for value in values:
            if self._mark is not None:
                return
            if isinstance(value, str) and ("." in value or "," in value):
                text = _tidied(value)
                fitting = [mark for mark, form in _WRITTEN_WITH.items() if form.fullmatch(text)]
                if len(fitting) == 1:
                    self._mark = fitting[0]

    def at_once(self, values: Sequence[Any]) -> np.ndarray | None:
        """Plain numbers in one call, or `None` if some value needs `one`."""
        kinds = set(map(type, values))
        if kinds == {str}:
            joined = "\0".join(values)
            if "_" in joined or (self._mark != "." and "." in joined):
                return None
            if self._mark == ",":
                values = [value.replace(",", ".") for value in values]
        elif not kinds <= {float, int}:
            return None
        try:
            return np.fromiter(map(float, values), np.float64, len(values))
        except (ValueError, OverflowError):
            return None

    def one(self, value: Any) -> float:
        """NaN for an empty cell."""
        if value is None:
            return math.nan
        if isinstance(value, int | float | Decimal):
            return float(Decimal(value))  # Through Decimal, where a huge integer becomes infinite and does not raise.
        if not isinstance(value, str):
            raise unexpected(value, "a number")
        text = _tidied(value)
        if text.lower() in _EMPTY:
            return math.nan
        if text.lower().lstrip("+-") in ("inf", "infinity"):
            return float(text)
        if self._mark is None and _EITHER_WAY.fullmatch(text):
            if "," in text or self._doubts_points:
                raise CellError(
                    f"holds {shown(text)}, whose {'comma' if ',' in text else 'point'} may mark decimals or "
                    "thousands. Give the decimal mark: --decimal , or --decimal ."
                )
            self._mark = "."
        mark = self._mark or "."
        if not _WRITTEN_WITH[mark].fullmatch(text):
            if _WRITTEN_WITH[_OTHER[mark]].fullmatch(text):
                raise CellError(f"holds {shown(text)}, but the table's decimal mark is {mark!r}")
            raise unexpected(value, "a number")
        plain = re.sub(f"[{_OTHER[mark]} '’%]", "", text).replace(mark, ".")
        return float(plain) / 100 if text.endswith("%") else float(plain)


def as_list(value: Any, width: int | None) -> list[Any]:
    """The entries of a cell that may hold several numbers: a list, or one that was written out as text."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        return [value]
    text = value.strip()
    bracketed = text[:1] + text[-1:] in ("[]", "{}")
    if bracketed:
        text = text[1:-1].strip()
    if ";" in text or "|" in text:
        return text.replace("|", ";").split(";")
    if bracketed or (width or 1) > 1:
        return text.split(",") if "," in text else text.split()
    return [text]
