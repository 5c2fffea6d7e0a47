"""Files as pandas, R, Spark, labelling tools and spreadsheet libraries write them."""

import io
import json
import re
import sqlite3
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from conformal_torch.io import tables
from conformal_torch.io.tables import TableError, open_table
from conformal_torch.io.tables.ids import SeenIds
from tests.tables.saving import as_csv, as_jsonl, as_parquet, as_xlsx, read, save

PETS = ["cat", "dog", "fish"]


def labels(folder, cells, known=PETS):
    return read(save(folder, as_jsonl({"labels": cell} for cell in cells)), "labels", None, known)


@pytest.mark.parametrize(
    "cell",
    [
        *([0, 2], "0,2", "0 2", "0;2", "[0 2]", [0.0, 2.0], "cat|2"),
        {"choices": ["cat", "fish"]},
        {"cat": 1, "dog": 0, "fish": 1},
        {"cat": True, "fish": True},
        {"cats": {"Cat": 1.0, "Dog": 0.0, "Fish": 1.0}},
        [{"id": 7, "name": "cat"}, {"id": 9, "name": "fish"}],
        [{"result": [{"type": "choices", "value": {"choices": ["cat", "fish"]}}]}] * 2,
    ],
    ids=str,
)
def test_class_numbers_and_objects(tmp_path, cell):
    for written in [cell] if isinstance(cell, str) else [cell, json.dumps(cell), str(cell)]:
        assert labels(tmp_path, [written, 1]) == [["cat", "fish"], ["dog"]]


def test_two_class_numbers_are_not_a_vector(tmp_path):
    assert labels(tmp_path, ["0,1", "1"], PETS[:2]) == [["cat", "dog"], ["dog"]]
    assert labels(tmp_path, ["0,1", "1,1"], PETS[:2]) == [["dog"], ["cat", "dog"]]


def test_names_that_carry_numbers_keep_them(tmp_path):
    assert labels(tmp_path, [1, 10], ["class_1", "class_10", "class_2"]) == [["class_1"], ["class_10"]]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ({"cat": 1, "dog": 0}, "labels are unknown"),
        ({"cat": 0.7, "dog": 0.1, "fish": 0.2}, "not a known form of labels"),
        ([{"label": "cat", "score": 0.1}], "not a known form of labels"),
        ([{"result": [{"value": {"choices": [name]}}]} for name in PETS], "3 annotations that disagree"),
    ],
)
def test_objects_that_do_not_settle_the_labels(tmp_path, cell, message):
    with pytest.raises(TableError, match=message):
        labels(tmp_path, [cell])


def test_an_export_from_label_studio(tmp_path):
    done = {"result": [{"value": {"choices": ["dog"]}}]}
    annotations = [[done], [{"result": []}], [], [done | {"was_cancelled": True}]]
    tasks = [{"id": n, "data": {"text": f"t{n}"}, "annotations": each} for n, each in enumerate(annotations)]
    with open_table(save(tmp_path, json.dumps(tasks))) as table:
        (batch,) = table.batches()
        assert batch.texts() == ["t0", "t1", "t2", "t3"]
        assert batch.row_labels(None, PETS, None).names == [("dog",), (), None, None]


def test_parquet_structs_maps_and_class_names(tmp_path):
    marks = pa.array([[("dog", 1)], []], pa.map_(pa.string(), pa.int8()))
    assert read(save(tmp_path, as_parquet(pa.table({"labels": marks}))), "labels") == [["dog"], []]
    assert read(save(tmp_path, as_parquet([{"labels": {"cat": 0, "dog": 1}}])), "labels") == [["dog"]]
    features = {"labels": {"feature": {"names": PETS, "_type": "ClassLabel"}, "_type": "List"}}
    table = pa.table({"labels": [[0, 1], [2]]}, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    path = save(tmp_path, as_parquet(table))
    assert read(path, "labels") == read(path, "labels", None, PETS[::-1]) == [["cat", "dog"], ["fish"]]
    assert read(path, "labels", None, ["LABEL_0", "LABEL_1", "LABEL_2"])[1] == ["LABEL_2"]


@pytest.mark.parametrize("content", ["labels\ncat;cow\ndog\n", "label_cat,label_dog,label_cow\n1,0,1\n0,1,0\n"])
def test_labels_that_the_model_lacks_on_request(tmp_path, content):
    with open_table(save(tmp_path, content)) as table:
        truth = next(table.batches()).truth(PETS[:2], others=True)
    assert (truth.indicators.tolist(), truth.others) == ([[True, False], [False, True]], {0: ["cow"]})


def test_a_class_number_beyond_the_last_is_never_another_label(tmp_path):
    with open_table(save(tmp_path, "labels\n3\n")) as table, pytest.raises(TableError, match="run from 0 to 2"):
        next(table.batches()).truth(PETS, others=True)


def test_empty_texts_on_request(tmp_path):
    path = save(tmp_path, as_jsonl([{"text": "a"}, {"text": " "}, {"text": None}, {"id": 1}]))
    assert read(path, "texts", None, True) == ["a", "", "", ""]


def test_rows_named_by_several_columns(tmp_path):
    path = save(tmp_path, "shop,day,x\na,1,5\na,2,5\nb,1,6\n")
    assert read(path, "ids", "shop,day") == ["a / 1", "a / 2", "b / 1"]
    with pytest.raises(TableError, match="the id 'a / 5' is a duplicate of line 2"):
        read(path, "ids", "shop,x")


@pytest.mark.parametrize(
    ("index", "ids"),
    [
        (pd.RangeIndex(3, name="id"), ["0", "1", "2"]),
        (pd.RangeIndex(10, 40, 10), ["10", "20", "30"]),
        (pd.Index([7, 3, 5]), ["7", "3", "5"]),
        (pd.Index(["a", "b", "c"]), ["a", "b", "c"]),
        (pd.RangeIndex(3), ["1", "2", "3"]),
        (pd.Index([0, 1, 0]), ["1", "2", "3"]),
    ],
)
def test_the_index_of_a_data_frame_gives_the_ids(tmp_path, index, ids):
    frame = pd.DataFrame({"pred": [0.5, 1.5, 2.5], "target": 1.0}, index=index)
    workbook = io.BytesIO()
    frame.to_excel(workbook, engine="openpyxl")
    for content in frame.to_parquet(), frame.to_csv(), workbook.getvalue():
        assert read(save(tmp_path, content), "ids") == ids


def test_a_named_index_in_parquet(tmp_path):
    frame = pd.DataFrame({"shop": ["a", "a"], "day": [1, 2], "x": 0.5})
    assert read(save(tmp_path, frame.set_index(["shop", "day"]).to_parquet()), "ids") == ["a / 1", "a / 2"]
    filtered = pa.Table.from_pandas(frame.rename_axis("id")).slice(1)
    assert read(save(tmp_path, as_parquet(filtered)), "ids") == ["1"]


@pytest.mark.parametrize(
    "content",
    [
        '"","mpg","fit"\n"Fiat",21.5,20\n"Volvo",18,19.5\n',
        '"mpg" "fit"\n"Fiat" 21.5 20\n"Volvo" 18 19.5\n',
        '"mpg","fit"\n"Fiat",21.5,20\n"Volvo",18,19.5\n',
        '"mpg";"fit"\n"Fiat";21,5;20\n"Volvo";18;19,5\n',
        "mpg\tfit\nFiat\t21.5\t20\nVolvo\t18\t19.5\n",
    ],
)
def test_row_names_from_r(tmp_path, content):
    path = save(tmp_path, content)
    assert read(path, "ids") == ["Fiat", "Volvo"]
    assert read(path, "numbers", "mpg,fit") == [[21.5, 20], [18, 19.5]]


def test_a_file_without_a_header(tmp_path):
    rows = [["It broke, twice; sadly", "cat", 0.5], ["text", "dog", 1.5]]
    for content in as_csv(rows), as_csv(rows, delimiter="\t"), as_xlsx(data=rows):
        path = save(tmp_path, content)
        assert read(path, "texts", columns="text,labels,x") == [row[0] for row in rows]
        with pytest.raises(TableError, match="name its columns with --columns"):
            read(path, "numbers", "x")


def test_columns_do_not_turn_a_header_into_a_row(tmp_path):
    path = save(tmp_path, "id,text\n1,a\n")
    assert read(path, "texts", columns="ID,Text") == read(path, "texts", columns="n,text", header_row=1) == ["a"]
    with pytest.raises(TableError, match="line 1: is a header"):
        read(path, "texts", columns="n,text")
    with pytest.raises(TableError, match="line 1: has 2 cells, but --columns has 3"):
        read(save(tmp_path, "1,a\n"), "texts", columns="id,text,labels")
    with pytest.raises(TableError, match="names its own columns"):
        read(save(tmp_path, '{"text": "a"}'), "texts", columns="text")


def test_a_folder_of_parquet_parts(tmp_path):
    for site, part, columns in ("a b", 10, "x,id"), ("a b", 2, "id,x"), ("c", 0, "id,x"):
        folder = tmp_path / f"site={site.replace(' ', '%20')}"
        folder.mkdir(exist_ok=True)
        pq.write_table(
            pa.table({"id": [part], "x": [part / 2]}).select(columns.split(",")), folder / f"p{part}.parquet"
        )
    save(tmp_path, "", "_SUCCESS")
    save(tmp_path, "half written", ".p3.parquet")
    assert read(tmp_path, "ids") == ["2", "10", "0"]
    assert read(tmp_path, "numbers", "x") == [[1], [5], [0]]
    assert read(tmp_path, "groups", "site") == ["a b", "a b", "c"]
    save(folder, as_parquet([{"id": 5, "y": 1.0}]), "p1.parquet")
    with pytest.raises(TableError, match=r"p1.parquet: differs from .* in the columns 'x', 'y'"):
        read(tmp_path, "ids")
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(TableError, match="Delta"):
        read(tmp_path, "ids")


def rewritten(workbook, change):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(workbook)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name).decode()))
    return result.getvalue()


def zipped():
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w") as archive:
        archive.writestr("content", "x")
    return result.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("t.xls", b"\xd0\xcf\x11\xe0", "old .xls workbook"),
        ("t.feather", b"ARROW1\0\0", "Feather"),
        ("t.npy", b"\x93NUMPY", "NumPy"),
        ("t.csv.zst", b"\x28\xb5\x2f\xfd", "zstd"),
        ("t.npz", zipped(), "NumPy"),
        ("t.ods", zipped(), "OpenDocument"),
        ("t.txt", "__label__a __label__b Some text\n", "fastText"),
        ("t.txt", "% Yeast\n\n@RELATION yeast\n", "ARFF"),
        ("t.txt", "0,3 1:0.5 7:-2\n", "LIBSVM"),
        ("t.csv", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
    ids=range(10),
)
def test_an_unread_format_is_named(tmp_path, name, content, named):
    with pytest.raises(TableError, match=named):
        read(save(tmp_path, content, name), "texts")


def with_formulas(results, change=str):
    book = as_xlsx(lambda book: [book["data"].append([n, "=A2"]) for n in range(len(results))], data=[["id", "x"]])
    stored = iter(results)
    return rewritten(
        book, lambda xml: change(re.sub("</f><v ?(/>|></v>)", lambda _: f"</f><v>{next(stored)}</v>", xml))
    )


def prefixed(xml):
    return re.sub(r"<(/?)(?=\w)", r"<\1x:", xml).replace("xmlns=", "xmlns:x=") if "<sheetData" in xml else xml


@pytest.mark.parametrize("change", [str, prefixed, lambda xml: re.sub(r' r="\w+"', "", xml)])
@pytest.mark.parametrize("stored", [0, ""])
def test_a_formula_that_was_never_computed_is_not_zero(tmp_path, change, stored):
    with pytest.raises(TableError, match="row 2: column 'x' holds a formula with no saved result"):
        read(save(tmp_path, with_formulas([stored] * 2, change)), "numbers", "x", 1, True)


def test_a_computed_zero_is_zero(tmp_path):
    assert read(save(tmp_path, with_formulas([0, 2])), "numbers", "x") == [[0], [2]]
    computed = with_formulas([0, 0], lambda xml: xml.replace('fullCalcOnLoad="1"', ""))
    assert read(save(tmp_path, computed), "numbers", "x") == [[0], [0]]


def test_a_strict_workbook(tmp_path):
    def strict(xml):
        return re.sub(r"schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006", r"purl.oclc.org/ooxml/\1", xml)

    assert read(save(tmp_path, rewritten(as_xlsx(data=[["text"], ["a"]]), strict)), "texts") == ["a"]


def test_escapes_in_shared_strings_are_undone_once(tmp_path):
    main = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"

    def shared(xml):
        xml = re.sub(r'<c r="A2".*?</c>', '<c r="A2" t="s"><v>0</v></c>', xml)
        return xml.replace("<Override", f'<Override PartName="/s.xml" ContentType="{kind}"/><Override', 1)

    book = io.BytesIO(rewritten(as_xlsx(data=[["text"], [1]]), shared))
    with zipfile.ZipFile(book, "a") as archive:
        archive.writestr("s.xml", f'<sst xmlns="{main}"><si><t>a_x005F_x0020_b_x0020_c</t></si></sst>')
    assert read(save(tmp_path, book.getvalue()), "texts") == ["a_x0020_b c"]


def test_a_full_disk_while_checking_ids(monkeypatch):
    database = sqlite3.connect("")
    database.execute("PRAGMA max_page_count = 3")
    monkeypatch.setattr(sqlite3, "connect", lambda *_, **__: database)
    with pytest.raises(OSError, match=r"disk is full.*TMPDIR"):
        SeenIds().add([f"id {n}" for n in range(5000)], range(5000))
    database.close()


def test_no_pattern_has_a_possessive_group():
    """Python before 3.11.5 matches them wrongly, and Debian 12 has 3.11.2."""
    sources = Path(tables.__file__).parent.glob("*.py")
    assert [path.name for path in sources if re.search(r"(?<!\\)\)[*+?]\+", path.read_text())] == []
