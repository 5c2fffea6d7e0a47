"""A column of times sorts rightly, or is refused."""

import datetime as dt

import pytest

from conformal_torch.io.tables import TableError, open_table
from tests.tables.saving import as_csv, as_parquet, as_xlsx, save


def times(folder, cells, date_format=None, content=None):
    with open_table(save(folder, content or as_csv([["id", "t"], *enumerate(cells)]))) as table:
        return [time for batch in table.batches(7) for time in batch.times("t", date_format).values.tolist()]


def seconds(*parts):
    return dt.datetime(*parts, tzinfo=dt.UTC).timestamp()


@pytest.mark.parametrize(
    ("texts", "moment"),
    [
        (
            "2024-03-25|2024/3/25|25.03.2024|3/25/24|25-Mar-24|March 25th, 2024|Mon, 25 Mar 2024|2024年3月25日",
            (2024, 3, 25),
        ),
        ("2024-03-25T14:00|2024-03-25 15:00:00+01:00|25/03/2024 14:00|3/25/2024 2:00:00 PM", (2024, 3, 25, 14)),
        (
            "Mon Mar 25 14:00:00 2024|25 March 2024 at 2 pm|2024-03-25 14:00:00 UTC|25.3.2024 9:00 -0500",
            (2024, 3, 25, 14),
        ),
        ("3/25/2024 12:30 AM|2024-03-25 0:30:00.000", (2024, 3, 25, 0, 30)),
        ("2024-04|04/2024|4.2024|Apr 2024|2024Q2|Q2 2024|2024M04|2024-W14-1", (2024, 4, 1)),
    ],
)
def test_dates_as_people_and_programs_write_them(tmp_path, texts, moment):
    for text in texts.split("|"):
        assert times(tmp_path, [text]) == [seconds(*moment)], text


def test_stored_dates_and_numbers(tmp_path):
    moment, zoned = dt.datetime(2024, 3, 25, 14), dt.datetime.fromisoformat("2024-03-25T15:00+01:00")
    for content in as_xlsx(data=[["t"], [moment]]), as_parquet([{"t": moment}]), as_parquet([{"t": zoned}]):
        assert times(tmp_path, None, content=content) == [seconds(2024, 3, 25, 14)]
    assert times(tmp_path, [9, 10, 2.5, 20240105, 202012]) == [9, 10, 2.5, 20240105, 202012]


def test_the_whole_column_says_whether_the_day_comes_first(tmp_path):
    doubtful = ["01/01/2024", *["01/02/2024"] * 200]
    assert times(tmp_path, [*doubtful, "13/02/2024"])[1] == seconds(2024, 2, 1)
    assert times(tmp_path, [*doubtful, "02/13/2024"])[1] == seconds(2024, 1, 2)
    assert times(tmp_path, doubtful, "day-first")[1] == seconds(2024, 2, 1)
    assert times(tmp_path, ["05012024", 5012024], "%d%m%Y") == [seconds(2024, 1, 5)] * 2


@pytest.mark.parametrize(
    ("cells", "date_format", "message"),
    [
        (["01/01/2024", "01/02/2024"], None, "line 3: .* could be day-first or month-first. Say which"),
        (["24-01-25"], None, "could be day-first or year-first"),
        (["13/02/2024", "02/13/2024"], None, "line 3: .* but the column's dates are day-first"),
        (["02/13/2024"], "day-first", "the column's dates are day-first"),
        (["2024-01-01", "soon"], None, "line 3: column 't' holds 'soon', which is not a date"),
        (["2024-02-30"], None, "not a date"),
        (["2024-01-01 25:00"], None, "not a date"),
        (["Jan-24"], None, "not a date"),
        (["05012024", "04022024"], None, "give --date-format"),
        (["2024-01-01", "45000"], None, "not a date"),
        ([1, "2024-01-01"], None, "not a number"),
        ([1, "nan"], None, "not a time"),
        ([1, ""], None, "line 3: column 't' is empty"),
        (["2024"], "%d%m%Y", "does not fit --date-format"),
        (["2024"], "european", "--date-format must be"),
    ],
)
def test_times_that_leave_a_doubt(tmp_path, cells, date_format, message):
    with pytest.raises(TableError, match=message):
        times(tmp_path, cells, date_format)


DAYS = [dt.date(2024, 1, 1) + dt.timedelta(day) for day in range(366)]
MONTHS = [dt.date(1990 + month // 12, month % 12 + 1, 1) for month in range(150)]


@pytest.mark.parametrize(
    ("cells", "pattern"),
    [
        ([f"{day:%d.%m}" for day in DAYS], "%d.%m"),
        ([f"{day:%d.%m}" for day in DAYS for _ in range(4)], "%d.%m"),  # The first rows are all in January.
        ([float(f"{day:%d.%m}") for day in DAYS], "%d.%m"),
        ([f"{day.month}.{day.day}" for day in DAYS], "%m.%d"),
        ([f"{month.year}.{month.month}" for month in MONTHS], "%Y.%m"),
        ([f"{month:%m.%y}" for month in MONTHS[120:]], "%m.%y"),
    ],
)
def test_dates_that_look_like_decimals_need_a_format(tmp_path, cells, pattern):
    with pytest.raises(TableError, match=f"--date-format {pattern} or --date-format number"):
        times(tmp_path, cells)
    found = times(tmp_path, cells, pattern)
    assert found == sorted(found) and len(set(found)) == len(set(cells))
    assert times(tmp_path, cells, "number") == list(map(float, cells))


def test_a_month_that_may_have_lost_its_zero_is_refused(tmp_path):
    content = as_parquet([{"t": float(f"{month.year}.{month.month}")} for month in MONTHS])
    for date_format, message in (None, "could be year.month"), ("%Y.%m", "may have been 1990.10"):
        with pytest.raises(TableError, match=message):
            times(tmp_path, None, date_format, content)


@pytest.mark.parametrize(
    "cells",
    [
        [round(1.1 + step / 10, 1) for step in range(200)],
        [f"{1.01 + step / 100:.2f}" for step in range(1100)],
        [round(1990 + month / 12, 2) for month in range(1, 150)],
        [1990.25, 1990.5, 1990.75, 1991.25],
        [1990.1, 1990.2, 1990.3, 1990.4, 1991.1],
        [1.5, 2.5, 3.5, 3.25],
        [float(f"{month:%Y.%m}") for month in MONTHS],
    ],
)
def test_decimal_times_are_numbers(tmp_path, cells):
    assert times(tmp_path, cells) == list(map(float, cells))
