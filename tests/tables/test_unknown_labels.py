"""A label that nobody judged is never read as a label that is off."""

import io
import math
import sys

import pytest

from conformal_torch.io.tables import TableError, open_table
from tests.tables.saving import as_csv, as_jsonl, as_parquet, as_xlsx, read, save


def labels(path, known=("a", "b"), size=2):
    """Each row's names joined into one string, or None where they are unknown."""
    with open_table(path) as table:
        rows = [row for batch in table.batches(size) for row in batch.row_labels(None, known, None).names]
    return [None if row is None else "".join(row) for row in rows]


def in_every_format(table):
    keyed = [dict(zip(table[0], row, strict=True)) for row in table[1:]]
    return as_csv(table), as_xlsx(data=table), as_jsonl(keyed), as_parquet(keyed)


@pytest.mark.parametrize("unknown", [None, -1, -100, -1.0, "NA", "nan", "null", "?", "#N/A", ""])
def test_an_unknown_cell_in_a_column_with_zeros(tmp_path, unknown):
    on, off = ("1", "0") if isinstance(unknown, str) else (1, 0)
    for content in in_every_format([["id", "a", "b"], [1, on, unknown], [2, off, on], [3, off, off]]):
        path = save(tmp_path, content)
        assert labels(path) == [None, "b", ""]
        with pytest.raises(TableError, match=r"column 'b' .*, so the row's labels are unknown"):
            read(path, "indicators", ["a", "b"])


@pytest.mark.parametrize("size", [1, 7, 1024])
def test_a_zero_far_below_the_gaps_makes_them_unknown(tmp_path, size):
    rows = "id,a,b\n" + "".join(f"{n},1,\n" for n in range(150)) + "x,,1\n"
    assert labels(save(tmp_path, rows), size=size) == ["a"] * 150 + ["b"]
    assert labels(save(tmp_path, rows + "y,1,0\n"), size=size) == [None] * 150 + ["b", "a"]


def test_a_late_zero_in_a_pipe_is_refused(monkeypatch):
    rows = "id,a,b\n0,1,1\n" + "".join(f"{n},1,\n" for n in range(150)) + "y,1,0\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(rows.encode())))
    with pytest.raises(TableError, match="line 153: column 'b' holds a zero, so its earlier gaps are unknown"):
        labels("-")


def test_an_empty_column_follows_the_others(tmp_path):
    assert labels(save(tmp_path, "id,a,b\n1,1,\n2,0,\n")) == [None, None]
    assert labels(save(tmp_path, "id,a,b\n1,x,\n2,,\n")) == ["a", ""]


def test_a_null_is_unknown_also_where_no_zero_is_written(tmp_path):
    assert labels(save(tmp_path, as_jsonl([{"a": 1, "b": None}, {"a": 1, "b": 1}, {"a": 1}]))) == [None, "ab", None]


@pytest.mark.parametrize(
    "cell",
    [None, math.nan, "NA", "N/A", -1, "-100", [-1], [1, None], [1, -100], "[1, -1]", "[1. nan]", "[1, None]", "1;NA"],
)
def test_an_unknown_cell_of_names(tmp_path, cell):
    rows = [{"labels": "a"}, {"labels": cell}, {"labels": ""}, {"labels": []}, {"id": 5}]
    assert labels(save(tmp_path, as_jsonl(rows))) == ["a", None, "", "", None]


def test_a_gap_among_vectors_is_unknown(tmp_path):
    assert labels(save(tmp_path, "id;labels\n1;[0, 1]\n2;\n3;[0, 0]\n")) == ["b", None, ""]
    assert labels(save(tmp_path, "id;label\n1;1\n2;\n3;0\n"), ["a"]) == ["a", None, ""]


def test_an_empty_cell_of_names_is_a_row_without_labels(tmp_path):
    for content in in_every_format([["id", "labels"], [1, "a;b"], [2, ""]]):
        assert labels(save(tmp_path, content)) == ["ab", ""]


def test_a_model_may_have_a_label_that_looks_unknown(tmp_path):
    assert labels(save(tmp_path, "id,label\n1,NA\n2,-1\n3,1\n"), ["NA", "-1", "1"]) == ["NA", "-1", "1"]


def test_numbered_columns_may_be_filled_up_with_na(tmp_path):
    assert labels(save(tmp_path, "Label 1,Label 2\na,b\nb,NA\nb,a\nNA,NA\n")) == ["ab", "b", "ba", None]
