"""Every refusal names the file, the place and the cause."""

import gzip
import re
from datetime import date

import pyarrow as pa
import pytest

from conformal_torch.io.tables import TableError, delimited, limits, lines, parquet, workbook
from tests.tables.saving import as_jsonl, as_parquet, as_xlsx, read, save

MANY = "id,text\n" + "".join(f"{n},row {n}\n" for n in range(2000))
IDS, TEXTS, LABELS, X = ("ids",), ("texts",), ("labels",), ("numbers", "x")
KNOWN = ("labels", None, ["cat", "dog"])

CASES = [
    ('id,text\n1,"two\nlines"\n\n2, \n', TEXTS, ", line 5: the text in 'text' is empty"),
    ("id,text\n1,a\n2,b\n3,c\n1,d\n", IDS, ", line 5: the id '1' is a duplicate of line 2"),
    ("id,text\n1,a\n,b\n", IDS, ", line 3: column 'id' is empty"),
    ("id,txt\n1,a\n", TEXTS, ": has no column 'text' (did you mean 'txt'?). Its columns are 'id', 'txt'. Name the"),
    ("text,Text ,TEXT\na,b,c\n", ("texts", "tExt"), ": columns 1 and 2 and 3 are each called 'tExt'"),
    ("id,text\n1,a\n2,b, c\n", TEXTS, ", line 3: has 3 cells, but the header on line 1 has 2. Put double quotes"),
    ("id,text,labels\n1,a,b\n2,b\n", TEXTS, ", line 3: has 2 cells, but the header on line 1 has 3"),
    ("id,x\n1,0,5\n2,1,5\n", X, ", line 2: has 3 cells, but the header on line 1 has 2"),
    ('id,text\n1,"open\n2,b\n3,"c"\n', TEXTS, ", line 2: a double quote opens a cell and does not close it"),
    ('id,text\n1,a\n2,"cut sho', TEXTS, ", line 3: a double quote opens a cell"),
    ((MANY + "x,café\n").encode("cp1252"), TEXTS, ", line 2002: is not utf-8 text. Name the file's encoding"),
    (MANY.encode("utf-16"), TEXTS, ", line 1: is not utf-8 text"),
    (MANY.encode("utf-16-le"), TEXTS, ", line 1: is not utf-8 text"),
    (gzip.compress(MANY.encode())[:-20], TEXTS, ": the gzip file is damaged or cut short"),
    (as_parquet([{"text": "a"}])[:-20], TEXTS, ": the Parquet file is damaged or cut short"),
    (as_xlsx(data=[["text"], ["a"]])[:-30], TEXTS, ": is a zip file, but not a whole xlsx workbook"),
    (b"\xd0\xcf\x11\xe0\xa1\xb1", TEXTS, ", line 1: is not utf-8 text"),
    (as_xlsx(May=[["text"], ["a"]], June=[["text"], ["b"]]), TEXTS, ": has tables on the sheets 'May', 'June'"),
    (as_xlsx(data=[["id", "labels"], [], [1, "#N/A"]]), LABELS, ", row 3: column 'labels' holds the spreadsheet error"),
    ('{"text": "a"}\n\n{"text": "b"\n', TEXTS, ", line 3: is not valid JSON: Expecting ',' delimiter"),
    ('{"text": "a"}\n[1]\n', TEXTS, ", line 2: holds [1], not an object"),
    ('{"text": ' + "[" * 100_000, TEXTS, ", line 1: has a number too long or lists nested too deeply"),
    ('{"text": {"en": "a"}}\n', TEXTS, ", line 1: column 'text' holds {'en': 'a'}, which is not text"),
    ('{"labels": []}\n{"id": 1}\n', LABELS, ", line 2: column 'labels' is missing from this row"),
    (
        "id,labels\n1,cat;dogs\n",
        KNOWN,
        ", line 2: column 'labels' holds the unknown label 'dogs' (did you mean 'dog'?)",
    ),
    ("id,cat,dog\n1,1,0\n2,0,2\n", KNOWN, ", line 3: column 'dog' holds '2', which is not 0 or 1"),
    ("id,cat\n1,1\n", KNOWN, ": has no column 'dog'"),
    ("label_cat,label_cow\n1,1\n", KNOWN, ": column 'label_cow' is for the unknown label 'cow'"),
    ('{"labels": [0, 1, 1]}', KNOWN, ", line 1: column 'labels' holds 3 zeros and ones, but there are 2 labels"),
    ('{"labels": [0, 1, 1]}', LABELS, ", line 1: column 'labels' holds 3 zeros and ones, but nothing names the labels"),
    (as_jsonl([{"labels": "a,b"}] * 200 + [{"labels": "a,b;c"}]), LABELS, ", line 201: column 'labels' holds 'a,b;c'"),
    ("id;x\n1;1,234\n", X, ", line 2: column 'x' holds '1,234', whose comma may mark decimals or thousands"),
    ("id;x\n1;1.234\n2;56\n", X, ", line 2: column 'x' holds '1.234', whose point may mark decimals or thousands"),
    ("id;x\n1;0,5\n2;0.5\n", X, ", line 3: column 'x' holds '0.5', but the table's decimal mark is ','"),
    ("id,x\n1,1_000\n", X, ", line 2: column 'x' holds '1_000', which is not a number"),
    ("a,b\n1,2\n3,\n", ("numbers", "*"), ", line 3: column 'b' is empty"),
    ("a,b\n1,2\n3,-inf\n", ("numbers", "*", 2, True), ", line 3: column 'b' holds '-inf', which is not a finite"),
    ("a,b\n1,2\n", ("numbers", "*", 3), ": has 2 columns for '*', but 3 are needed"),
    ('{"x": [1, 2]}\n{"x": [1, NaN]}', X, ", line 2: column 'x' holds nan as entry 2"),
    ('{"x": [1, 2]}\n{"x": [1, "a"]}', X, ", line 2: column 'x' holds 'a', which is not a number"),
    ('{"x": [1, 2]}\n{"x": [1, 2]}\n{"x": [1]}', X, ", line 3: column 'x' holds 1 number, but each row needs 2"),
    (as_parquet([{"x": [1.0]}] * 2 + [{"x": [1.0, 2.0]}]), X, ", row 3: column 'x' holds 2 numbers, but each row"),
    (as_parquet([{"x": [1.0, 2.0]}, {"x": None}]), X, ", row 2: column 'x' is empty"),
    (
        as_parquet([{"id": pa.scalar(time, pa.timestamp("us"))} for time in (1, 2**62)]),
        IDS,
        ", row 2: column 'id' holds a timestamp[us] value that cannot be read",
    ),
    ("id,x\n1,$5\n2,5 €\n", X, ", line 3: column 'x' holds '5 €', but other amounts are in $"),
    ("id,x\n1,-\n", X, ", line 2: column 'x' holds '-', which is not a number"),
    ("id,x\n1,[0.5 ... 1.5]\n", X, ", line 2: column 'x' holds '...': the array was shortened"),
    ("site,x\na,1\nb,2\nTotal,3\n", X, ", line 4: 'Total' looks like a summary of the rows above it"),
    (as_xlsx(data=[["id", "x"], [1, 2], [], ["Average:", 2]]), X, ", row 4: 'Average:' looks like a summary"),
    ("text,labels\na,b\nLabels,Text\nc,d\n", TEXTS, ", line 3: is a second header, whose columns differ"),
    ("id,labels,\n1,cat,\n2,cat,dog\n", KNOWN, ", line 3: has 'dog' in column 3, which has no name"),
    (as_xlsx(data=[["id", "labels"], [1, "cat", "dog"]]), KNOWN, ", row 2: has 'dog' in column 3, which has no name"),
    ("id,labels\n1,None\n", KNOWN, ", line 2: column 'labels' holds the unknown label 'None'. For no labels, leave"),
    ('{"labels": [3]}', KNOWN, ", line 1: column 'labels' holds the unknown label '3'. Class numbers run from 0 to 1"),
    ('{"labels": [0, 1]}\n{"labels": [1, 1]}', LABELS, ", line 1: column 'labels' holds 2 zeros and ones, but nothing"),
    ("label_1,label_2\n1,0\n0,maybe\n", LABELS, ", line 3: column 'label_2' holds 'maybe', which is not 0 or 1"),
    (
        "id^text\n1^a\n",
        TEXTS,
        ": has no column 'text' (did you mean 'id^text'?). Its columns are 'id^text'. If that is",
    ),
    ("<html><table><tr><td>text", TEXTS, ": is a web page or XML"),
    (b"ARROW1\0\0", TEXTS, ", line 1: is not utf-8 text"),
    (b"\x80\x05\x95\x05", TEXTS, ", line 1: is not utf-8 text"),
    ("x\ty\n1.234\t0,5\n", X, ", line 2: column 'x' holds '1.234', whose point may mark decimals or thousands"),
    (as_xlsx(data=[["x"], [date(2024, 5, 1)]]), X, ", row 2: column 'x' holds the date 2024-05-01, which is not a"),
    ("id;labels\n1;{'a': 2}\n", LABELS, ", line 2: column 'labels' holds {'a': 2}, which is not a known form"),
    ("id;labels\n1;[{'a': 1\n", LABELS, ", line 2: column 'labels' holds \"[{'a': 1\", which is not a whole"),
    ("id;labels\n1;['a', 'b\n", LABELS, ", line 2: column 'labels' holds \"['a', 'b\", which is not a whole list"),
    ("{'text': 'a'}\n", TEXTS, ", line 1: is not valid JSON: Expecting property name enclosed in double quotes"),
    ("id,cat\n1,1\n", ("labels", None, ["cat", "dog, big"]), ": has no column 'dog, big'"),
    ("," * limits.MAX_COLUMNS + "text\n", TEXTS, ", line 1: has 250,001 columns, and the limit is 250,000"),
]


@pytest.mark.parametrize(("content", "call", "message"), CASES, ids=[case[2][2:50] for case in CASES])
def test_refusal(tmp_path, content, call, message):
    path = save(tmp_path, content)
    with pytest.raises(TableError, match="^" + re.escape(f"{path}{message}")):
        read(path, *call)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "klingon"}, "'klingon' is not an encoding"),
        ({"delimiter": ";;"}, "--delimiter must be one character"),
        ({"decimal": ";"}, "--decimal must be"),
        ({"header_row": 9}, "line 9: is empty, but --header-row names it"),
    ],
)
def test_bad_option(tmp_path, options, message):
    with pytest.raises(TableError, match=message):
        read(save(tmp_path, "text\na\n"), "texts", **options)


def test_damage_to_any_byte_of_a_parquet_file_is_read_or_refused(tmp_path):
    whole, refused = as_parquet([{"id": "a"}, {"id": "b"}]), 0
    for place in range(len(whole)):
        try:
            read(save(tmp_path, whole[:place] + b"\0" + whole[place + 1 :]), "ids")
        except TableError:
            refused += 1
    assert refused > 20


def test_missing_file_folder_and_sheet(tmp_path):
    for path in tmp_path / "absent.csv", tmp_path:
        with pytest.raises(TableError, match="cannot be read"):
            read(path, "texts")
    with pytest.raises(TableError, match=r"has no sheet 'June'. Its sheets are 'May'"):
        read(save(tmp_path, as_xlsx(May=[["text"]])), "texts", sheet="June")


@pytest.mark.parametrize(
    "content",
    [
        "text\na\n" + "x" * 2000,
        'text\na\n"' + "x\n" * 1000 + '"',
        as_jsonl([{"text": "a"}] * 2 + [{"text": "x" * 2000}]),
        as_parquet([{"text": "a"}] * 2 + [{"text": "x" * 2000}]),
    ],
    ids=["csv", "quoted", "jsonl", "parquet"],
)
def test_row_limit(tmp_path, monkeypatch, content):
    for module in lines, delimited, parquet, limits:
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(TableError, match=r"(line|row) 3: the row is longer than the limit of 1,000 characters"):
        read(save(tmp_path, content), "texts", size=10)


def test_workbook_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_SHEET_ROWS", 2)
    with pytest.raises(TableError, match="goes beyond row 2"):
        read(save(tmp_path, as_xlsx(data=[["text"], ["a"], ["b"]])), "texts")
    monkeypatch.setattr(workbook, "MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(TableError, match=r"bytes, and the limit is 1,000. Save it as CSV"):
        read(save(tmp_path, as_xlsx(data=[["text"]])), "texts")
