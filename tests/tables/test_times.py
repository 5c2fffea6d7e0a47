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
