"""Batches that pyarrow splits give the same rows and the same errors as those that are read row by row."""

import math
import random

import pytest

from conformal_torch.io.tables import TableError, line_table, lines, open_table, raw_table
from conformal_torch.io.tables.regular_csv import RegularBlock
from conformal_torch.io.tables.regular_json import JsonBlock
from tests.tables.saving import save

ODD_CELLS = [
    *("", " ", " 1.5", "1.5 ", "+1", "1e400", "nan", "nan(1)", "inf", "0x10", "1_0", "-0", "1.", ".5", "1,5", "1.234"),
    *("NA", "-1", "5%", "Total", "id", "```", "é", "\ufeffx", "\0", "r5", "a;c", " a", "\n", "\r", "\n\n", "\udcff"),
    *('"', '""', '"1"', ' "1"', '"1" ', '"a""b"', '"a\nb"', 'a"b', '"a"b', '="007"', '" a"', '"a,b"', '"\\""', "\t"),
]


def table(rng, delimiter, rows=130):
    header = ["id", "x", "y", "labels", "label_a", "label_b"]
    number = rng.choice(
        [lambda: repr(rng.gauss(0, 1e3)), lambda: str(rng.randrange(9)), lambda: f"{rng.random() + 1:.3f}"]
    )
    cells = [header] + [
        [f"r{row}", number(), number(), rng.choice(["a", '"a;b"', ""]), rng.choice("01"), rng.choice("01")]
        for row in range(rows)
    ]
    for _ in range(rng.randrange(3)):
        rng.choice(cells[1:])[rng.choice([0, *range(6)])] = rng.choice(ODD_CELLS)
    if rng.random() < 0.3:
        odd = rng.choice([header, header[::-1], [], [""] * 6, ["Total", *"11111"], ["short"]])
        cells.insert(rng.choice([rng.randrange(1, rows), rows + 1]), odd)
    return rng.choice(["\n", "\r\n", "\r"]).join(map(delimiter.join, cells)).encode(errors="surrogateescape")


ODD_VALUES = [
    *(
        "null",
        "true",
        '"1.5"',
        '"NA"',
        "-1",
        "1e400",
        "NaN",
        "-NaN",
        "Inf",
        '"\\udc00"',
        "12345678901234567891",
        "01",
        "1.",
        "[]",
    ),
    *(
        "[1]",
        "[null]",
        '["a", 1]',
        '{"a": 1}',
        '"\\ud800"',
        '"\\u0000"',
        '"\t"',
        '1, "x": 2',
        "1}{",
        "1}\n{",
        "",
        '"r5"',
    ),
]


def json_lines(rng, rows=130):
    keys = ["id", "x", "y", "labels", "label_a", "label_b", "note"]
    labels = rng.choice([['"a"', '"a;b"', '""'], ['["a"]', '["a", "b"]', "[]"]])
    vector = rng.choice(["{}", "[{}, 1]"]).format
    cells = [
        dict(
            zip(keys, [f'"r{row}"', rng.random(), vector(rng.random()), rng.choice(labels), 0, row % 2, 5], strict=True)
        )
        for row in range(rows)
    ]
    for row in rng.choices(cells[rng.choice([0, 100]) :], k=rng.randrange(3)):
        key = rng.choice(list(row))
        row[key] = rng.choice(ODD_VALUES)
        if rng.random() < 0.2:
            row[rng.choice([key.upper(), "other"])] = row.pop(key)
    text = ["{" + ", ".join(f'"{key}": {value}' for key, value in row.items()) + "}" for row in cells]
    if rng.random() < 0.2:
        text.insert(rng.randrange(rows), rng.choice(["", "[]", "{}", "{"]))
    return rng.choice(["\n", "\r\n"]).join(text)


def outcome(path, size):
    """Everything that reading gives, with each method's error in place of its result."""
    calls = [
        ("ids",),
        ("numbers", "x,y"),
        ("numbers", "y", None, True),
        ("labels",),
        ("labels", "label_*"),
        ("texts", "x"),
    ]
    calls, results, regular = calls[: None if size % 2 else -1], [], 0
    try:
        with open_table(path) as opened:
            for batch in opened.batches(size):
                regular += isinstance(batch._block, RegularBlock | JsonBlock)
                results.append([batch.place(row) for row in range(len(batch))])
                for method, *arguments in calls:
                    try:
                        result = getattr(batch, method)(*arguments)
                    except TableError as error:
                        result = str(error)
                    results.append(result if isinstance(result, list | str) else (result.shape, result.tobytes()))
    except TableError as error:
        results.append(str(error))
    return results, regular


def compare(folder, monkeypatch, seed):
    rng = random.Random(seed)
    path, size = (
        save(folder, table(rng, rng.choice(",;\t")) if seed % 2 else json_lines(rng)),
        rng.choice([5, 40, 110, 1024]),
    )
    for module in line_table, raw_table, lines:
        monkeypatch.setattr(module, "BATCH_CHARACTERS", 3000 if seed % 5 == 0 else 10**6)
    monkeypatch.setattr(line_table, "_LEAST_FOR_PYARROW", math.inf)
    expected, _ = outcome(path, size)
    monkeypatch.setattr(line_table, "_LEAST_FOR_PYARROW", 1)
    found, regular = outcome(path, size)
    assert found == expected, f"seed {seed}"
    return regular


def test_both_ways_agree(tmp_path, monkeypatch):
    assert sum(compare(tmp_path, monkeypatch, seed) > 0 for seed in range(80)) > 40


@pytest.mark.parametrize("quote", ["", '"'])
def test_numbers_of_a_large_regular_file_never_become_python_objects(tmp_path, monkeypatch, quote):
    rows = "".join(f"{quote}row {n}{quote},{n / 7!r},{-n / 3!r}\n" for n in range(4096))
    asked, cells = set(), RegularBlock.cells
    monkeypatch.setattr(RegularBlock, "cells", lambda self, columns: asked.update(columns) or cells(self, columns))
    with open_table(save(tmp_path, "id,x,y\n" + rows)) as opened:
        batches = list(opened.batches(2048))
        assert all(isinstance(batch._block, RegularBlock) for batch in batches)
        assert [row for batch in batches for row in batch.numbers("x,y").tolist()] == [
            [n / 7, -n / 3] for n in range(4096)
        ]
    assert asked == {0}
