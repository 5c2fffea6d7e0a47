"""Fuzzes the table reader, from the bytes of a file to the rows that a predictor takes.

python -m tests.fuzz.tables [--seconds 600] [--seed 0]
"""

import datetime
import gzip
import io
import json
import zipfile

import pandas as pd

from conformal_torch.io.layout import Layout
from conformal_torch.io.missing_targets import MissingTargets
from conformal_torch.io.options import TableOptions
from conformal_torch.io.row_reader import open_rows, table_at
from conformal_torch.io.tables import line_table
from tests.fuzz.fuzzing import fuzz, mutated
from tests.tables.saving import as_csv, as_jsonl, as_parquet, as_xlsx

WORDS = (
    '" "" \' , ; | \\ \\u0000 \\ud800 \\udc00 [ ] { } ( ) : * # - . e % $ = 0 1 -1 -100 1e999 1,234 '
    "99999999999999999999 NA nan NaN -inf null true x Total ² ٣ é \ufeff \u200b tensor([1]) c(1,2) [[ ]] {'a':1} "
    "13/01/24 0000-00-00 9999-12-31 "
    "24:00+99 pm Q5 labels label_a target pred_ logit_ prob_max _lower id text annotations result choices sep=;"
)
TOKENS = [*(word.encode() for word in WORDS.split()), b"\n", b"\r", b"\t", b" ", b"\0", b"\xff", b"\xff\xff\xff\x7f"]
VALUES = [None, True, -1, 0, 1, 2, 1.5, 1e308, 10**400, "", [], [[]], [None], [0, 1], [1.0, "a"], {}, {"a": None}]
VALUES += [{"choices": ["a"]}, [{"result": [{"value": 1}]}], [{"name": 1}], {"value": {"value": []}}, *WORDS.split()]
COLUMNS = [
    lambda n: {"logit_a": n / 7, "logit_b": -n / 3, "labels": ["a", "b"][: n % 3]},
    lambda n: {"logits": [n / 7, -1.5], "labels": [n % 2, 1]},
    lambda n: {"prob_a": 0.25, "prob_b": 0.5, "prob_max": 0.5, "label_a": n % 2, "label_b": 1},
    lambda n: {"logit_a": 1.5, "logit_b": 2, "Label 1": "a", "Label 2": "b", "target": "a;b"},
    lambda n: {"logit_a": 1.5, "logit_b": 2, "annotations": [{"result": [{"value": {"choices": ["a"]}}]}]},
    lambda n: {"pred_a": n / 7, "pred_b": 2, "pred_a_std": 1, "target_a": 0.5, "target_b": n, "feature_x": 1.25},
    lambda n: {"y_pred": n / 7, "y_test": n, "lower_a": 0.5, "upper_a": 1.5, "features": [1, 2.5]},
]
DAYS = ["2024-03-25 14:00", "25/03/2024", "Mar 5, 2024 2 pm", 20240325, "2024Q1"]
FLAGS = {
    "time_column": "day", "split_by": "site,day", "group_column": "site", "date_format": "day-first",
    "id_column": "id,site", "header_row": 2, "decimal": ",", "label_separator": ";", "label_names": "a,b",
    "columns": "id,text,site,day,logit_a,logit_b,labels", "inputs": "quantiles", "empty_labels": "unknown",
    "drop_missing_targets": True, "shard_rows": 8, "label_column": "label*", "targets": "t*", "encoding": "cp1252",
}  # fmt: skip


def records(rng):
    more, day = rng.choice(COLUMNS), rng.choice(DAYS)
    rows = [
        {"id": f"r{n}", "text": 'Smoke, "fire"', "site": "north", "day": day} | more(n)
        for n in range(rng.choice([1, 3, 3, 12, 120]))
    ]
    for row in rng.choices(rows, k=rng.choice([0, 0, 1, 3])):
        row[rng.choice(list(row))] = rng.choice(VALUES)
    return rows


def workbook(rng, cells):
    plain = [[each if type(each) in (int, float) and abs(each) < 1e9 else str(each) for each in row] for row in cells]
    plain[-1][3] = datetime.datetime(2024, 3, 25)
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(as_xlsx(data=plain[:13]))) as old, zipfile.ZipFile(result, "w") as new:
        chosen = rng.choice([*old.namelist(), *["xl/worksheets/sheet1.xml"] * 10])
        for name in old.namelist():
            new.writestr(name, mutated(rng, old.read(name), TOKENS) if name == chosen else old.read(name))
    return result.getvalue()


def parquet(rng, rows):
    try:
        if rng.random() < 0.3:
            return pd.DataFrame(rows).set_index(rng.choice(list(rows[0]))).to_parquet(compression=None)
        return as_parquet(rows, compression=rng.choice(["none", "snappy"]))
    except (TypeError, ValueError, OverflowError, NotImplementedError):  # A column of mixed types.
        return as_jsonl(rows).encode()


def content(rng):
    rows = records(rng)
    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    form = rng.choice(["csv", "csv", "csv", "jsonl", "jsonl", "json", "parquet", "parquet", "xlsx"])
    if form == "xlsx":
        return workbook(rng, cells)
    if form == "parquet":
        data = bytearray(parquet(rng, rows))
        for _ in range(rng.choice([0, 1, 3])):  # In place, since any shift only breaks the footer.
            data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        return bytes(data)
    if form == "csv":
        data = as_csv(cells, delimiter=rng.choice(",;\t"), lineterminator=rng.choice(["\n", "\r\n"])).encode()
    else:
        data = (as_jsonl(rows) if form == "jsonl" else json.dumps(rows)).encode()
    data = gzip.compress(data, mtime=0) if rng.random() < 0.05 else data
    return mutated(rng, data, TOKENS) if rng.random() < 0.5 else data


def trial(rng, path):
    path.write_bytes(content(rng))
    line_table._LEAST_FOR_PYARROW = rng.choice([1, 10**9])
    options = TableOptions(**{flag: value for flag, value in FLAGS.items() if rng.random() < 0.06})
    if rng.random() < 0.2:  # As training reads, with no model to name the labels.
        with table_at(str(path), options) as table:
            for batch in table.batches():
                batch.written("*"), batch.row_labels(None, None, None), batch.times("day"), batch.texts()
        return
    known = rng.choice([Layout()] * 10 + [Layout(kind="logits", names=["a", "b"]), Layout(kind="predictions")])
    with open_rows(str(path), options, known, None, with_truth=True, other_labels=rng.random() < 0.5) as reader:
        missing = MissingTargets()
        for shard in reader.shards() if reader else ():
            rows = reader.read(shard, None, missing)
            assert rows.preds.shape[:2] == rows.target.shape == (len(rows), len(reader.layout.names))
            assert rows.preds.isfinite().all() and rows.target.isfinite().all()
        missing.settle(options)


if __name__ == "__main__":
    fuzz(trial, __doc__)
