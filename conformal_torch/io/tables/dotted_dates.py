"""Tells times such as 17.01 and 1990.10, which may be dates, from decimal numbers."""

import re
from collections.abc import Iterable
from typing import Any

from conformal_torch.io.tables.cells import as_text
from conformal_torch.io.tables.errors import CellError, shown

_DOTTED = re.compile(r"([0-9]{1,4})\.([0-9]{1,2})")
_DAYS, _MONTHS, _WEEKS, _YEARS = range(1, 32), range(1, 13), range(1, 54), range(1000, 3000)
# For each reading: its flag, what may stand before and after the point, and whether the larger unit comes last.
_READINGS = {
    "day.month": ("--date-format %d.%m", _DAYS, _MONTHS, True),
    "year.month": ("--date-format %Y.%m", _YEARS, _MONTHS, False),
    "month.day": ("--date-format %m.%d", _MONTHS, _DAYS, False),
    "month.year": ("--date-format %m.%y", _MONTHS, range(100), True),
    "year.week": ("dates such as 2024-W05", _YEARS, _WEEKS, False),
}
_MOST_SHORT_YEARS, _MOST_TWENTIETHS = 50, 20


class DottedDates:
    """A column's distinct cells, if all are two short numbers around a point. It stops reading at any other."""

    def __init__(self, cells: Iterable[Any]) -> None:
        self._parts: dict[str, tuple[int, str]] = {}
        self._are_numbers = False
        for cell in cells:
            text = as_text(cell) if isinstance(cell, str | float) else ""
            match = _DOTTED.fullmatch(text)
            if not match or not (int(match[1]) in _DAYS or (int(match[1]) in _YEARS and int(match[2]) in _WEEKS)):
                self._parts = {}
                break
            self._parts[text], self._are_numbers = (int(match[1]), match[2]), type(cell) is float
        self._lasts = {last for _, last in self._parts.values()}
        # Beside 17.01, the cell 17.1 is 17.10 after it was stored as a number.
        self._is_padded = any(last.startswith("0") for last in self._lasts)

    def restored(self, text: str) -> str:
        """Gives a date the last zero that it lost as a number, or raises if nothing says whether it had one."""
        if text not in self._parts or len(last := self._parts[text][1]) == 2:
            return text
        if self._is_padded:
            return f"{text}0"
        if last == "1" and "10" not in self._lasts and (self._are_numbers or {"9", "11"} <= self._lasts):
            raise CellError(f"holds {shown(text)}, which may have been {text}0: write the dates as 2024-10-31")
        return text

    def doubt(self) -> str | None:
        """Words a reading as dates that fits all cells and sorts them otherwise than as numbers, if there is one."""
        if not self._parts:
            return None
        digits = 2 if self._is_padded else 1
        dates = {text: (first, int(last.ljust(digits, "0"))) for text, (first, last) in self._parts.items()}
        for name, (way_out, firsts, lasts, reverse) in _READINGS.items():
            fits = all(first in firsts and last in lasts for first, last in dates.values())
            if fits and _is_likely(name, {last for _, last in dates.values()}):
                numbers = [float(text) for text in sorted(dates, key=lambda text: dates[text][:: -1 if reverse else 1])]
                if numbers != sorted(set(numbers)):
                    return f"could be {name} or a decimal number. Say which, with {way_out} or --date-format number"
        return None


def _is_likely(reading: str, lasts: set[int]) -> bool:
    """Rules out a reading that ordinary decimals fit too, unless the parts after the point are those of a count."""
    counts_up = max(lasts) - min(lasts) == len(lasts) - 1
    if reading == "month.year":
        return counts_up and len(lasts) <= _MOST_SHORT_YEARS
    return reading.endswith(".month") or counts_up or len(lasts) > _MOST_TWENTIETHS
