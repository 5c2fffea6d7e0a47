"""One small table, and ways to save it and to read it back."""

import csv
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from conformal_torch.io.tables import open_table

HEADER = ["id", "text", "labels", "group", "logit_a", "logit_b"]
ROWS = [
    ("0704.0010", 'The café crew said "stop", twice', ["NA", "cs.LG"], "north", [0.5, -1234.25]),
    ("0704.0020", "Engine fire; diverted\nto Lyon", ["math.CO"], "7", [-2.125, 3.0]),
    ("007", "NA", [], "north", [1.5, 12000.5]),
    ("1e5", "=1+1 is\ttext 🛩", ["cs.LG", "math.CO"], "null", [7.75, -0.001]),
    ("12", "Runway incursion", ["NA"], "7", [0.25, 4.5]),
]


def cells(separator=";", number=float):
    return [[i, text, separator.join(labels), group, *map(number, logits)] for i, text, labels, group, logits in ROWS]


def objects():
    return [dict(zip(["id", "text", "labels", "group", "logits"], row, strict=True)) for row in ROWS]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def as_jsonl(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def as_parquet(rows, **options):
    file = io.BytesIO()
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def as_xlsx(edit=None, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for row in sheet.iter_rows():
            for cell in row:
                if cell.data_type == "f":
                    cell.data_type = "s"
    if edit:
        edit(workbook)
    file = io.BytesIO()
    workbook.save(file)
    return file.getvalue()


def save(folder, content, name="table"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, method, *arguments, size=2, keywords=None, **options):
    """One `Batch` method over the whole table."""
    with open_table(path, **options) as table:
        parts = (getattr(batch, method)(*arguments, **keywords or {}) for batch in table.batches(size))
        return [row for part in parts for row in (part.tolist() if hasattr(part, "tolist") else part)]


def read_rows(path, size=2, **options):
    rows = []
    with open_table(path, **options) as table:
        for batch in table.batches(size):
            logits = batch.numbers("logits" if table.has("logits") else ["logit_a", "logit_b"]).tolist()
            rows += zip(batch.ids(), batch.texts(), batch.labels(), batch.groups("group"), logits, strict=True)
    return rows
