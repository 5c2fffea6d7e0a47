"""The right value from cells and layouts that are easy to misread."""

import math
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from conformal_torch.io.tables import TableError, open_table, raw_table
from conformal_torch.io.tables.lines import Lines
from tests.tables.saving import as_csv, as_jsonl, as_parquet, as_xlsx, read, save

KNOWN = ["Conflict, Critical", "Conflict", "Bird strike", "NA"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id\ttext\n1\t"Open quote\n2\tplain\n3\tends 12"\n', ['"Open quote', "plain", 'ends 12"']),
        ('id\ttext\n1\t"A" and "B"\n2\t"never closed\n3\tlast\n', ['"A" and "B"', '"never closed', "last"]),
        ('id,text,labels\n1,"Mayday" he said,"a,b"\n2,a 5" gap,c\n', ['"Mayday" he said', 'a 5" gap']),
        ('id,text,labels\n1,"said "GO. Then left",a\n2,"x",b\n', ['said "GO. Then left', "x"]),
        ("text\nOne, two, three\nFour, five\nSix; seven\n", ["One, two, three", "Four, five", "Six; seven"]),
        ('My notes\n\ntext\n"One, two"\ntext\n', ["One, two", "text"]),
        ("id,text,labels\n1,a,target_0;target_1;target_2;target_3\n", ["a"]),
        ("id;text\n1;a, b, c, d\n2;e, f, g, h\n", ["a, b, c, d", "e, f, g, h"]),
        ("Title,Abstract\nOn cats,They purr.\nNo abstract,\n", ["On cats\n\nThey purr.", "No abstract"]),
        ('{"text": "half an emoji \\ud83d"}\n{"text": "a\u2028b"}\n', ["half an emoji \ufffd", "a\u2028b"]),
        ("text\n" + "long " * 100_000 + "end\n", ["long " * 100_000 + "end"]),
        ("id,text\n", []),
        ("", []),
    ],
    ids=range(13),
)
def test_texts(tmp_path, content, expected):
    assert read(save(tmp_path, content), "texts") == expected


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("above", [[], [["Sales"]], [["Site:", "Lyon"], ["Date:", "May"]], [["Site", "Lyon"]]])
@pytest.mark.parametrize("index", [[], [""]])
def test_header_with_unusual_names(tmp_path, delimiter, above, index):
    rows = [[*index, "Nr", "Story", "Cost"], *([*[n] * len(index), n, f"story {n}", f"{n},5"] for n in range(6))]
    path = save(tmp_path, as_csv(above + rows, delimiter=delimiter))
    assert read(path, "texts", "story") == [f"story {n}" for n in range(6)]
    assert read(path, "numbers", "cost") == [[n + 0.5] for n in range(6)]


def test_columns_by_name_and_pattern(tmp_path):
    with open_table(save(tmp_path, 'id,Logit_cs.LG,logit Bird strike,"a,b",a,b,A\n1,1,1,1,1,1,1\n')) as table:
        assert table.select("LOGIT_*") == ["Logit_cs.LG", "logit Bird strike"]
        assert table.suffixes("logit_*") == ["cs.LG", "Bird strike"]
        assert table.select("a,b") == ["a,b"]
        assert table.select("b, A") == ["b", "A"]
        assert not table.has("prob_*")


def test_ids(tmp_path):
    assert read(save(tmp_path, "text\na\n\nb\nc\n"), "ids") == ["1", "2", "3"]
    assert read(save(tmp_path, '{"id": 7}\n{"id": 8.0}\n{"id": 12345678901234567890}'), "ids") == [
        "7",
        "8",
        "12345678901234567890",
    ]

    def show_zeros(workbook):
        workbook["data"]["A2"].number_format = "0000.0000"
        workbook["data"]["A3"].number_format = "000"

    path = save(tmp_path, as_xlsx(show_zeros, data=[["id"], [704.001], [7], [12]]))
    assert read(path, "ids") == ["0704.0010", "007", "12"]


def test_ids_may_be_asked_for_twice(tmp_path):
    with open_table(save(tmp_path, "id\na\nb\n")) as table:
        (batch,) = table.batches()
        assert batch.ids() == batch.ids() == ["a", "b"]


@pytest.mark.parametrize(
    "cell",
    [
        "Conflict, Critical; NA",
        "Conflict, Critical, NA",
        "conflict, critical|na|NA",
        "Conflict, Critical NA",
        "['Conflict, Critical', \"NA\"]",
        "('Conflict, Critical', 'NA')",
        "[1, 0, 0, 1]",
        "[1. 0. 0. 1.]",
        "1;0;0;1",
        "[ True False False  True]",
        "tensor([1., 0., 0., 1.])",
        [True, False, False, True],
        [" Conflict, Critical", "NA", ""],
    ],
)
def test_known_labels(tmp_path, cell):
    path = save(tmp_path, as_jsonl([{"labels": cell}, {"labels": []}]))
    assert read(path, "labels", None, KNOWN) == [["Conflict, Critical", "NA"], []]
    assert read(path, "indicators", KNOWN) == [[True, False, False, True], [False] * 4]


def test_one_separator_for_a_column(tmp_path):
    path = save(tmp_path, as_csv([["labels"], ["Conflict, Critical"], ["a b"], ["[x];(y)"]]))
    assert read(path, "labels", size=1) == [["Conflict, Critical"], ["a b"], ["[x]", "(y)"]]
    assert read(path, "labels", None, None, " ")[1] == ["a", "b"]


@pytest.mark.parametrize(
    "marks",
    [
        (1, 0),
        (1.0, 0.0),
        (True, False),
        ("TRUE", "f"),
        ("x", None),
        ("Yes", "no"),
        ("✓", "-"),
        ("1.00e+00", "0.00e+00"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "label_"])
def test_indicator_columns(tmp_path, marks, prefix):
    on, off = marks
    table = [["id", f"{prefix}NA", f"{prefix}Bird strike"], ["a", on, on], ["b", off, on], ["c", off, off]]
    keyed = [dict(zip(table[0], row, strict=True)) for row in table[1:]]
    for content in as_csv(table), as_xlsx(data=table), as_jsonl(keyed), as_parquet(keyed):
        path = save(tmp_path, content)
        assert read(path, "indicators", ["bird strike", "NA"]) == [[True, True], [True, False], [False, False]]
        assert read(path, "labels", None if prefix else "na,bird strike") == [
            ["NA", "Bird strike"],
            ["Bird strike"],
            [],
        ]


@pytest.mark.parametrize(
    "cell",
    [
        *("[0.5, -2]", "[ 0.5\n -2. ]", "0.5;-2", "0,5; -2", "0.5 -2", "0.5,-2", "50%|−2", "(0.5, -2)", "c(0.5, -2)"),
        "[np.float32(0.5), np.int64(-2)]",
        "array([ 0.5, -2. ], dtype=float32)",
        "tensor([[ 0.5000, -2.0000]], device='cuda:0',\n       grad_fn=<AddmmBackward0>)",
    ],
)
def test_several_numbers_in_a_cell(tmp_path, cell):
    assert read(save(tmp_path, as_csv([["id", "preds"], [1, cell]])), "numbers", "preds", 2) == [[0.5, -2.0]]


@pytest.mark.parametrize(
    ("cell", "number"),
    [("5.6%", 0.056), ("1,23,456.5", 123456.5), (" $ -   ", 0), ("($5.50)", -5.5), ("TRUE", 1), ("False", 0)],
)
def test_one_number(tmp_path, cell, number):
    assert read(save(tmp_path, as_csv([["id", "x"], [1, cell]])), "numbers", "x") == [[number]]


@pytest.mark.parametrize("delimiter", ", \t")
def test_file_from_numpy(tmp_path, delimiter):
    header = delimiter.join(["pred_a", "pred_b"])
    np.savetxt(tmp_path / "table", [[1.5, 2], [3, -4]], delimiter=delimiter, header=header)
    options = {"delimiter": "space"} if delimiter == " " else {}
    assert read(tmp_path / "table", "numbers", "pred_*", **options) == [[1.5, 2], [3, -4]]


def test_a_value_is_not_taken_for_a_summary(tmp_path):
    for last in "average,3", "total,all of it":
        assert len(read(save(tmp_path, f"rating,x\naverage,1\ngood,2\n{last}\n"), "groups", "rating")) == 3


def test_labels_that_are_numbers(tmp_path):
    def labels(cells, known):
        return read(save(tmp_path, as_jsonl({"labels": cell} for cell in cells)), "labels", None, known)

    assert labels([[0, 1], [1]], ["0", "1"]) == labels([[1, 1], [0, 1]], ["0", "1"]) == [["0", "1"], ["1"]]
    assert labels(["0;1", "1"], None) == [["0", "1"], ["1"]]
    assert labels([1, 0], ["spam"]) == [["spam"], []]


def test_typed_labels_keep_their_first_spelling(tmp_path):
    typed = save(tmp_path, "labels\nBird\xa0strike\nbird  strike; BIRD STRIKE\n")
    assert read(typed, "labels", size=1) == [["Bird strike"], ["Bird strike"]]
    assert read(save(tmp_path, as_jsonl([{"labels": ["CO", "Co"]}])), "labels") == [["CO", "Co"]]


def test_autocorrected_label(tmp_path):
    known = ["Pilot's error", "Go-around"]
    assert read(save(tmp_path, "labels\nPilot’s error; Go–around\n"), "labels", None, known) == [known]


def test_merged_cells_count_in_each_of_their_rows(tmp_path):
    def merge(workbook):
        for cells in "A1:A2", "B1:B2", "C1:D1", "B3:B4", "A5:A6", "B5:B6":
            workbook["data"].merge_cells(cells)

    rows = [
        ["id", "labels", "Model"],
        [None, None, "logit_a", "logit_b"],
        [1, "a", 0, 1],
        [2, None, 2, 3],
        [3, "b", 4, 5],
    ]
    path = save(tmp_path, as_xlsx(merge, data=[*rows, [], [4, None, 6, 7]]))
    assert read(path, "ids") == ["1", "2", "3", "4"]
    assert read(path, "labels") == [["a"], ["a"], ["b"], []]
    assert read(path, "numbers", "logit_*") == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_marks_are_taken_from_the_chosen_sheet(tmp_path):
    path = save(tmp_path, as_xlsx(lambda book: book["May"].append(["=B2"]), June=[["text"], ["a"]], May=[["text"]]))
    assert read(path, "texts", sheet="June") == ["a"]
    with pytest.raises(TableError, match="no saved result"):
        read(path, "texts", sheet="May")


def test_formula_without_a_result_is_not_an_empty_cell(tmp_path):
    def formula(workbook):
        workbook["data"]["B2"] = '=IF(A2<2,"cat","")'

    path = save(tmp_path, as_xlsx(formula, data=[["id", "labels"], [1]]))
    assert read(path, "ids") == ["1"]
    with pytest.raises(TableError, match="row 2: column 'labels' holds a formula with no saved result"):
        read(path, "labels")


def test_quotes_that_never_pair_up_are_read_once(tmp_path, monkeypatch):
    read_again = []
    put_back = Lines.put_back
    monkeypatch.setattr(Lines, "put_back", lambda self, lines: (read_again.extend(lines), put_back(self, lines)))
    assert read(save(tmp_path, "group\ttext\n" + '5"\t"b\n' * 300), "texts") == ['"b'] * 300
    assert len(read_again) < 300


def test_decimal_mark_is_learned_from_other_rows_or_given(tmp_path):
    assert read(save(tmp_path, "id;x\n1;1,234\n2;0,5\n"), "numbers", "x", size=1) == [[1.234], [0.5]]
    assert read(save(tmp_path, "id;x\n1;1.234\n2;0,5\n"), "numbers", "x", size=1) == [[1234], [0.5]]
    assert read(save(tmp_path, "id,x\n1,1.234\n"), "numbers", "x") == [[1.234]]
    assert read(save(tmp_path, "id;x\n1;1,234\n"), "numbers", "x", decimal=",") == [[1.234]]
    assert read(save(tmp_path, "id;x\n1;1,234\n"), "numbers", "x", decimal=".") == [[1234]]


def test_missing_numbers_on_request(tmp_path):
    for content in "a,b,c\n1,,NA\n", as_parquet(pa.table({"a": [1], "b": pa.array([None], "int8"), "c": [math.nan]})):
        ((a, b, c),) = read(save(tmp_path, content), "numbers", "*", None, True)
        assert a == 1 and math.isnan(b) and math.isnan(c)


@pytest.mark.parametrize("kind", [pa.list_(pa.float32()), pa.large_list(pa.float64()), pa.list_(pa.float32(), 2)])
def test_parquet_lists(tmp_path, kind):
    rows = [[n, n + 0.5] for n in range(5)]
    assert read(save(tmp_path, as_parquet(pa.table({"logits": pa.array(rows, kind)}))), "numbers", "logits") == rows


def test_long_rows_make_smaller_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(raw_table, "BATCH_CHARACTERS", 250)
    with open_table(save(tmp_path, "text\n" + ("x" * 99 + "\n") * 7)) as table:
        assert [len(batch) for batch in table.batches(1000)] == [3, 3, 1]


def test_memory_does_not_grow_with_rows(tmp_path):
    def peak(rows):
        path = save(tmp_path, "id,x\n" + "".join(f"row {n},{n}.5\n" for n in range(rows)))
        tracemalloc.start()
        try:
            with open_table(path) as table:
                assert sum(len(batch.ids()) + len(batch.numbers("x")) for batch in table.batches(200)) == 2 * rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10_000) < 1.5 * peak(1_000)
