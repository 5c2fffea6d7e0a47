"""Reads a column of times as numbers that sort: plain numbers, or dates as seconds since 1970."""

import datetime as dt
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from conformal_torch.io.tables.cells import as_text, unexpected
from conformal_torch.io.tables.dotted_dates import DottedDates
from conformal_torch.io.tables.errors import CellError, TableError, shown
from conformal_torch.io.tables.numeric import NumberReader
from conformal_torch.io.tables.raw_table import RawTable

# The places of the year, the month and the day among a date's three numbers.
_ORDERS = {"day-first": (2, 1, 0), "month-first": (2, 0, 1), "year-first": (0, 1, 2)}
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_CLOCK = re.compile(
    r"(?:t|\bat )?(?<![\d:])(\d\d?)(?::(\d\d)(?::(\d\d(?:[.,]\d+)?))?|(?= ?[ap]\.?m\b)) ?(?:([ap])\.?m\b\.?)?"
    r" ?(?:z|utc|gmt)? ?(?:([-+])(\d\d):?(\d\d)?)?"
)
_WEEKDAY_OR_ORDINAL = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)\b|\bof\b")
_QUARTER = re.compile(r"(\d{4})\W?q([1-4])|q([1-4])\W?(\d{4})")
_YEAR_LAST = re.compile(r"(?:(?:[0-2]?\d|3[01])(?:[0-2]\d|3[01])|(?:0?[1-9]|1[0-2])\.)(?:19|20)\d\d")
_NUMBER = "number"
_SCANNED_ROWS = 4096
_WAY_OUT = "Write it as 2024-12-31 23:59, or give --date-format"


class Times(NamedTuple):
    """The times of `B` rows."""

    values: np.ndarray
    """float64 `[B]`. Dates are seconds since 1970 in UTC, which is also assumed where they have no zone."""
    are_dates: bool


class TimeReader:
    """Reads one column. Whether 01/02/2024 is in January is decided by the whole column, or else by the user."""

    def __init__(self, table: RawTable, position: int, numbers: NumberReader, date_format: str | None) -> None:
        if date_format is not None and date_format not in (*_ORDERS, _NUMBER) and "%" not in date_format:
            raise TableError(
                f"--date-format must be {', '.join(_ORDERS)}, {_NUMBER} or a pattern such as %d%m%Y, "
                f"but is {date_format!r}"
            )
        self._table, self._position, self._numbers = table, position, numbers
        self._pattern = None if date_format in (*_ORDERS, _NUMBER) else date_format
        self._orders = [date_format] if date_format in _ORDERS else list(_ORDERS)
        self._looked_ahead = False
        cells = table.head.cells([position])
        if self._pattern is None:  # The point in the date 17.01 is no decimal mark.
            numbers.learn(cells)
        # 05012024 and 1.2024 are numbers, but do not sort as the dates that they are.
        year_last = all(
            _YEAR_LAST.fullmatch(str(cell)) and not re.match(r"(19|20)\d\d[01]", str(cell)) for cell in cells
        )
        self.are_dates = date_format != _NUMBER and (
            self._pattern is not None or year_last or not any(map(self._is_number, cells[:1]))
        )
        self._dotted = DottedDates([] if date_format == _NUMBER else self._column())
        self._doubt = self._dotted.doubt()

    def one(self, value: Any) -> float:
        """Reads one cell."""
        if value is None or (isinstance(value, str | float) and not as_text(value)):
            raise CellError("is empty, so the row has no place in time")
        if not self.are_dates:
            if self._doubt:
                raise CellError(f"holds {shown(as_text(value))}, which {self._doubt}")
            number = self._number(value)
            if not math.isfinite(number):
                raise unexpected(value, "a time")
            return number
        if isinstance(value, dt.date):
            return _seconds(value)
        text = as_text(value)
        if self._pattern is not None:
            return _by_pattern(self._dotted.restored(text), self._pattern)
        readings = _readings(text)
        if len(self._possible(readings)) > 1 and not self._looked_ahead:
            self._look_ahead()
        return self._settled(text, readings)

    def _number(self, value: Any) -> float:
        return value.total_seconds() if isinstance(value, dt.timedelta) else self._numbers.one(value)

    def _is_number(self, value: Any) -> bool:
        try:
            self._number(value)
        except CellError as error:
            return "--decimal" in str(error)
        return True

    def _possible(self, readings: dict[str, float]) -> set[float]:
        return {readings[order] for order in self._orders if order in readings}

    def _settled(self, text: str, readings: dict[str, float]) -> float:
        if not readings:
            raise CellError(f"holds {shown(text)}, which is not a date. {_WAY_OUT}")
        orders = [order for order in self._orders if order in readings]
        if not orders:
            raise CellError(f"holds {shown(text)}, but the column's dates are {' or '.join(self._orders)}")
        if len(self._possible(readings)) > 1:
            raise CellError(
                f"holds {shown(text)}, which could be {' or '.join(orders)}. Say which, as in --date-format {orders[0]}"
            )
        self._orders = orders
        return readings[orders[0]]

    def _column(self) -> Iterator[Any]:
        """Yields the first cells, and then, if they are still wanted and the table is no pipe, all cells."""
        yield from self._table.head.cells([self._position])
        for block in self._table.reopen().blocks(_SCANNED_ROWS) if self._table.reopen else ():
            yield from block.cells([self._position])

    def _look_ahead(self) -> None:
        self._looked_ahead, reopen = True, self._table.reopen
        for block in reopen().blocks(_SCANNED_ROWS) if reopen else [self._table.head]:
            self._narrow(block.cells([self._position]))
            if len(self._orders) == 1:
                return

    def _narrow(self, cells: Iterable[Any]) -> None:
        for text in dict.fromkeys(as_text(cell) for cell in cells if isinstance(cell, str)):
            readings = _readings(text)
            self._orders = [order for order in self._orders if order in readings] or self._orders


def _seconds(date: dt.date) -> float:
    moment = date if isinstance(date, dt.datetime) else dt.datetime(date.year, date.month, date.day)
    return (moment if moment.tzinfo else moment.replace(tzinfo=dt.UTC)).timestamp()


def _by_pattern(text: str, pattern: str) -> float:
    # A spreadsheet drops the first zero of 05012024.
    padded = text.zfill(len(text) + len(text) % 2) if text.isdecimal() and "%j" not in pattern else text
    # Dates without a year get one that has a 29 February.
    year, year_pattern = ("", "") if re.search("%[YyGcx]", pattern) else (" 2000", " %Y")
    try:
        return _seconds(dt.datetime.strptime(padded + year, pattern + year_pattern))
    except (ValueError, re.error):
        raise CellError(f"holds {shown(text)}, which does not fit --date-format {pattern}") from None


def _readings(text: str) -> dict[str, float]:
    """The seconds that a text stands for under each order that makes it a date."""
    with suppress(ValueError):
        return dict.fromkeys(_ORDERS, _seconds(dt.datetime.fromisoformat(text)))
    if len(text) > 100:
        return {}
    text, seconds = " ".join(text.lower().split()), 0.0
    if clock := _CLOCK.search(text):
        hour, minute, second, half, sign, zone_hours, zone_minutes = clock.groups("0")
        hours, second = int(hour) if half == "0" else int(hour) % 12 + 12 * (half == "p"), second.replace(",", ".")
        if int(hour) > (24 if half == "0" else 12) or int(minute) > 59 or float(second) >= 61:
            return {}
        zone = (-1 if sign == "-" else 1) * (60 * int(zone_hours) + int(zone_minutes))
        seconds = 3600 * hours + 60 * (int(minute) - zone) + float(second)
        text = f"{text[: clock.start()]} {text[clock.end() :]}"
    readings = {}
    for order, (year, month, day) in _dates(_WEEKDAY_OR_ORDINAL.sub("", text).strip(" ,")).items():
        with suppress(ValueError):
            # Two digits are read as strptime reads them: from 1969 to 2068.
            full_year = int(year) if len(year) == 4 else dt.datetime.strptime(year, "%y").year
            readings[order] = _seconds(dt.date(full_year, int(month), int(day))) + seconds
    return readings


def _dates(text: str) -> dict[str, tuple[str, ...]]:
    """The year, month and day under each order."""
    if quarter := _QUARTER.fullmatch(text):
        first_month = 3 * int(quarter[2] or quarter[3]) - 2
        return dict.fromkeys(_ORDERS, (quarter[1] or quarter[4], str(first_month), "1"))
    numbers, words = re.findall(r"[0-9]+", text), re.findall(r"[^\W0-9年月日]+", text)
    years = [number for number in numbers if len(number) == 4]
    short = [number for number in numbers if len(number) <= 2]
    if len(years) > 1 or len(years) + len(short) != len(numbers) or len(words) > 1:
        return {}
    if words and not re.fullmatch(r"\d{4}m\d\d?", text):
        months = [str(at + 1) for at, month in enumerate(_MONTHS) if len(words[0]) > 2 and month.startswith(words[0])]
        if months and years and len(short) < 2:
            return dict.fromkeys(_ORDERS, (years[0], months[0], *(short or ["1"])))
        return (
            dict.fromkeys(_ORDERS, (short[1], months[0], short[0]))
            if months and len(short) == len(numbers) == 2
            else {}
        )
    if years and len(numbers) == 2:
        return dict.fromkeys(_ORDERS, (years[0], short[0], "1"))
    if len(numbers) != 3 or numbers[1] in years:
        return {}
    if numbers[0] in years:
        return dict.fromkeys(_ORDERS, tuple(numbers))
    return {
        order: tuple(numbers[place] for place in places)
        for order, places in _ORDERS.items()
        # With slashes or points, a short year comes last. Elsewhere a pattern must say so.
        if order != "year-first" or (not years and "-" in text)
    }
