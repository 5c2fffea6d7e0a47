"""The same rows come back from every format and every way of saving."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformal_torch.cli import main
from tests.tables.saving import (
    HEADER,
    ROWS,
    as_csv,
    as_jsonl,
    as_parquet,
    as_xlsx,
    cells,
    objects,
    read,
    read_rows,
    save,
)

TABLE = [HEADER, *cells()]
CLEAN = as_csv(TABLE)
TITLES = [["Safety reports, March; all sites"], [], ["Exported:", "2024-03-01"], []]


def german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


def with_labels(write):
    return as_csv([HEADER, *([*row[:2], write(full[2]), *row[3:]] for row, full in zip(cells(), ROWS, strict=True))])


def padded(rows):
    return "".join(" , ".join('"' + str(cell).replace('"', '""') + '"' for cell in row) + " \n" for row in rows)


WAYS = {
    "csv": lambda: CLEAN,
    "tsv": lambda: as_csv(TABLE, delimiter="\t"),
    "semicolons": lambda: as_csv(TABLE, delimiter=";"),
    "pipes": lambda: as_csv(TABLE, delimiter="|"),
    "excel sep line": lambda: "sep=;\r\n" + as_csv(TABLE, delimiter=";"),
    "byte-order mark": lambda: "\ufeff" + CLEAN,
    "crlf": lambda: CLEAN.replace("\n", "\r\n"),
    "old mac line ends": lambda: CLEAN.replace("\n", "\r"),
    "no final newline": lambda: CLEAN.rstrip(),
    "all quoted": lambda: as_csv(TABLE, quoting=csv.QUOTE_ALL),
    "spaces in cells": lambda: as_csv([[f" {cell}\xa0" for cell in row] for row in TABLE]),
    "spaces around quotes": lambda: padded(TABLE),
    "decomposed accents": lambda: unicodedata.normalize("NFD", CLEAN),
    "header case": lambda: as_csv([["ID", " Text", "LABELS ", "Group", "Logit A", "LOGIT_B"], *cells()]),
    "column order": lambda: as_csv([row[::-1] for row in TABLE]),
    "pandas index": lambda: as_csv([[index or "", *row] for index, row in enumerate(TABLE)]),
    "trailing delimiters": lambda: as_csv([[*row, "", ""] for row in TABLE]),
    "empty rows": lambda: as_csv([[], *(line for row in TABLE for line in (row, [], [""] * 6, ["  "]))]),
    "titles": lambda: as_csv(TITLES + TABLE),
    "title with a stray quote": lambda: '"Final" export, 12" screens\n' + CLEAN,
    "titles as excel pads them": lambda: as_csv([row + [""] * (6 - len(row)) for row in TITLES] + TABLE, delimiter=";"),
    "title that is a column's name": lambda: as_csv([["Labels"], *TABLE]),
    "two header rows": lambda: as_csv([["Report", "", "", "", "Model", ""], *TABLE]),
    "two files joined": lambda: "\ufeff" + as_csv(TABLE[:3]) + "\ufeff" + as_csv([HEADER, *TABLE[3:]]),
    "two quoted files joined": lambda: "".join(
        "\ufeff" + as_csv([HEADER, *part], quoting=csv.QUOTE_ALL) for part in (TABLE[1:3], TABLE[3:])
    ),
    "joined with another header case": lambda: as_csv([*TABLE[:3], [name.upper() for name in HEADER], *TABLE[3:]]),
    "numpy header": lambda: "# " + CLEAN,
    "commented header": lambda: "#" + CLEAN,
    "colons after the names": lambda: as_csv([[f"{name}:" for name in HEADER], *cells()]),
    "labels in quotes": lambda: with_labels(lambda names: str(names)[1:-1]),
    "labels with chinese commas": lambda: with_labels("，".join),
    "code fence": lambda: f"```csv\n{CLEAN}```\n",
    "markdown table": lambda: as_csv([["", *row, ""] for row in [HEADER, [":--"] * 6, *cells()]], delimiter="|"),
    "dashes under the header": lambda: as_csv([HEADER, ["----"] * 6, *cells()]),
    "invisible marks": lambda: as_csv([[f"\u200b{cell} \u200e" for cell in row] for row in TABLE]),
    "ids kept as text for excel": lambda: as_csv([HEADER, *([f'="{row[0]}"', *row[1:]] for row in cells())]),
    "backslashes before quotes": lambda: CLEAN.replace('""', '\\"'),
    "notes away from the table": lambda: as_csv([[*HEADER, "", ""], *([*row, "", "check"] for row in cells())]),
    "dollars": lambda: as_csv([HEADER, *cells(number=lambda x: f"${x:,}".replace("$-", "-$"))]),
    "euros": lambda: as_csv([HEADER, *cells(number=lambda x: german(x) + "\xa0€")], delimiter=";"),
    "accounting dollars": lambda: as_csv([HEADER, *cells(number=lambda x: f" $ ({-x})" if x < 0 else f" $ {x} ")]),
    "en dash": lambda: as_csv([HEADER, *cells(number=lambda x: str(x).replace("-", "–"))]),
    "printed tensors": lambda: as_csv([HEADER, *cells(number="tensor({}, grad_fn=<SelectBackward0>)".format)]),
    "labels as numpy strings": lambda: with_labels(lambda names: repr(list(np.array(names)))),
    "labels as an array's repr": lambda: with_labels(lambda names: repr(np.array(names, dtype=object))),
    "labels as r prints them": lambda: with_labels(lambda n: f"c({json.dumps(n)[1:-1]})" if n else "character(0)"),
    "labels in numbered columns": lambda: as_csv(
        [["Label", "Label 2", "id", "text", "group", "logit_a", "logit_b"]]
        + [[*[*labels, "", ""][:2], i, text, group, *logits] for i, text, labels, group, logits in ROWS]
    ),
    "decimal commas": lambda: as_csv([HEADER, *cells(number=lambda x: str(x).replace(".", ","))], delimiter=";"),
    "quoted decimal commas": lambda: as_csv([HEADER, *cells(number=german)]),
    "thousands points": lambda: as_csv([HEADER, *cells(number=german)], delimiter=";"),
    "thousands commas": lambda: as_csv([HEADER, *cells(number="{:,}".format)]),
    "thousands spaces": lambda: as_csv([HEADER, *cells(number=lambda x: german(x).replace(".", "\u202f"))]),
    "typographic minus": lambda: as_csv([HEADER, *cells(number=lambda x: str(x).replace("-", "−"))]),
    "accounting": lambda: as_csv([HEADER, *cells(number=lambda x: f"({-x})" if x < 0 else x)]),
    "exponents": lambda: as_csv([HEADER, *cells(number="{:.8E}".format)]),
    "labels with commas": lambda: with_labels(", ".join),
    "labels with bars": lambda: with_labels(" | ".join),
    "labels on lines": lambda: with_labels("\n".join),
    "labels with a last separator": lambda: with_labels(lambda names: "".join(f"{name}; " for name in names)),
    "labels as json": lambda: with_labels(json.dumps),
    "labels as python prints them": lambda: with_labels(str),
    "labels as numpy prints them": lambda: with_labels(lambda names: str(names).replace(",", "")),
    "labels as postgres prints them": lambda: with_labels(lambda names: "{" + ",".join(names) + "}"),
    "list of logits in a cell": lambda: as_csv([list(objects()[0]), *(row.values() for row in objects())]),
    "csv gzip": lambda: gzip.compress(CLEAN.encode()),
    "jsonl": lambda: as_jsonl(objects()),
    "jsonl gzip": lambda: gzip.compress(as_jsonl(objects()).encode()),
    "jsonl from windows": lambda: "\ufeff\r\n" + as_jsonl(objects(), ensure_ascii=False).replace("\n", "\r\n \r\n"),
    "jsonl flat": lambda: as_jsonl(dict(zip(HEADER, row, strict=True)) for row in cells()),
    "jsonl keys vary": lambda: as_jsonl(
        {key.upper() if index % 2 else key: value for key, value in reversed(row.items())}
        for index, row in enumerate(objects())
    ),
    "json array": lambda: json.dumps(objects(), indent=2),
    "parquet": lambda: as_parquet(objects(), row_group_size=3),
    "parquet flat": lambda: as_parquet([dict(zip(HEADER, row, strict=True)) for row in cells()]),
    "xlsx": lambda: as_xlsx(data=TABLE),
    "xlsx numbers as text": lambda: as_xlsx(data=[HEADER, *cells(number=german)]),
    "xlsx with titles and a margin": lambda: as_xlsx(data=[[None, *row] for row in TITLES + TABLE]),
    "xlsx after a cover": lambda: as_xlsx(cover=TITLES, data=TABLE, notes=[["who", "what"], ["me", "checked"]]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 1024])
def test_from_a_file(tmp_path, way, size):
    assert read_rows(save(tmp_path, WAYS[way]()), size) == ROWS


def test_the_command_predicts_the_same_from_every_way(tmp_path, capsys):
    header = ["labels", "logit_a", "logit_b"]
    rows = [["ab"[n % 2], (n % 5 - 2) * 1.5, n % 3 - 0.5] for n in range(30)]
    calibration = ["--calibration", str(tmp_path / "calibration")]
    assert main(["calibrate", "--data", str(save(tmp_path, as_csv([header, *rows]))), *calibration]) == 0
    answers = {}
    for way, content in WAYS.items():
        assert main(["predict", "--alpha", "0.5", "--data", str(save(tmp_path, content())), *calibration]) == 0, way
        answers[way] = capsys.readouterr().out
    assert len({str(json.loads(line)["sets"]) for line in answers["csv"].splitlines()}) > 2
    assert [way for way in WAYS if answers[way] != answers["csv"]] == []


@pytest.mark.parametrize("way", ["csv", "csv gzip", "jsonl", "jsonl gzip", "parquet", "xlsx"])
def test_from_a_pipe(monkeypatch, way):
    content = WAYS[way]()
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write(content.encode() if isinstance(content, str) else content)
    with open(reading, "rb") as pipe:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(pipe))
        assert read_rows("-") == ROWS
        assert not sys.stdin.closed


@pytest.mark.parametrize("way", ["tsv", "jsonl", "json array"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "gb18030"])
def test_another_encoding_is_one_option(tmp_path, way, encoding):
    assert read_rows(save(tmp_path, WAYS[way]().encode(encoding)), encoding=encoding) == ROWS


def test_options_override_what_is_found(tmp_path):
    summary = [["id", "text", "labels"], ["all", "five rows", ""]]
    assert read_rows(save(tmp_path, as_csv(summary + TABLE, delimiter="^")), header_row=3, delimiter="^") == ROWS
    assert read_rows(save(tmp_path, as_xlsx(May=summary, June=summary + TABLE)), sheet="june", header_row=3) == ROWS


texts = st.text(" \",;|\t\n'ab1", min_size=1, max_size=12).map(str.strip).filter(bool)


@settings(max_examples=80)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=5), st.sampled_from(",;\t"), st.booleans())
def test_any_text_survives_quoting(tmp_path, rows, delimiter, quote_all):
    table = [["id", "text", "group"], *([index, *row] for index, row in enumerate(rows))]
    path = save(tmp_path, as_csv(table, delimiter=delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL))
    assert list(zip(read(path, "texts"), read(path, "groups", "group"), strict=True)) == rows


def test_reading_imports_no_torch(tmp_path):
    script = "import sys, conformal_torch.io.tables as t\nwith t.open_table(sys.argv[1]): print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, save(tmp_path, CLEAN)], text=True).split()
    assert "conformal_torch.io.tables" in modules
    assert not {"torch", "pyarrow", "openpyxl"} & set(modules)
