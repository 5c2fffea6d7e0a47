"""What the command writes, and what it leaves behind when it fails."""

import csv
import gzip
import io
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import openpyxl
import pyarrow.parquet as pq
import pytest
import tqdm

from conformal_torch.core.console import show
from conformal_torch.core.request import Request
from tests.cli.support import labelled_logits, logit_rows, regression, regression_rows, write_csv, write_jsonl

ROOT = Path(__file__).parents[2]
FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", "＝1+1"]


def read_csv(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("method", ["--group-column site", "--rule recall", "--rule binary-relevance"])
def test_files_hold_what_standard_output_gets(run, logits, method):
    run(f"calibrate --data calibration.csv {method}")
    predict = f"predict --data test.csv --limit 4 --shard-rows 64 {'--explain' * ('site' in method)}"
    expected = run(predict)
    for name in ("out.jsonl", "out.jsonl.gz", "out.parquet", "out.csv"):
        assert run(f"{predict} --output {name}").out == ""
    assert Path("out.jsonl").read_text() == gzip.decompress(Path("out.jsonl.gz").read_bytes()).decode() == expected.out
    assert pq.read_table("out.parquet").to_pylist() == expected.rows
    for line, row in zip(read_csv("out.csv"), expected.rows, strict=True):
        listed = "labels" if "recall" in method else "possible"
        assert (line["id"], int(line["size"]), line[listed]) == (row["id"], row["size"], "; ".join(row[listed]))
        assert json.loads(line.get("sets", "null")) == row.get("sets")


def test_regions_as_tables(run, tmp_path):
    write_csv(tmp_path / "all.csv", regression_rows(*regression(60, 0)))
    run("calibrate --data all.csv")
    rows = run("predict --data all.csv").rows
    run("predict --data all.csv -o out.parquet")
    run("predict --data all.csv -o out.csv")
    assert pq.read_table("out.parquet").to_pylist() == rows
    # Negative numbers stay numbers.
    assert [float(line["lower_cool"]) for line in read_csv("out.csv")] == [row["lower"]["cool"] for row in rows]


def test_formulas_stay_text_in_csv_and_unchanged_elsewhere(run, tmp_path):
    ids = [*FORMULAS, "-5", "0704.0010", "a;=1", "b", "c"]
    rows = [{"id": name, "logit_=evil()": 9, "logit_été": -9, "labels": ["=evil()"]} for name in ids]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    run("calibrate --data rows.jsonl")
    run("predict --data rows.jsonl -o out.csv")
    lines = read_csv("out.csv")
    assert [line["id"] for line in lines] == [f"'{name}" if name in FORMULAS else name for name in ids]
    assert lines[0]["certain"] == "'=evil()"
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")  # Or Excel garbles "été".
    assert [row["id"] for row in run("predict --data rows.jsonl").rows] == ids


def test_text_cannot_control_the_terminal(run, logits, tmp_path):
    run("calibrate --data calibration.csv")
    write_jsonl(tmp_path / "rows.jsonl", [{"id": "a\x1b[2Jb", "logits": [0] * 5}])
    assert run("predict --data rows.jsonl --format text").out.startswith("a\\x1b[2Jb\n")


@pytest.mark.parametrize("on_terminal", [True, False])
def test_progress_goes_to_stderr_and_never_runs_into_a_message(run, logits, monkeypatch, on_terminal):
    run("calibrate --data calibration.csv")
    monkeypatch.setattr(tqdm.std, "time", itertools.count(step=100).__next__)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    result = run("predict --data test.csv --shard-rows 100")
    assert len(result.rows) == 300
    assert "predicting: 200 rows" in result.err
    assert result.err.splitlines()[-1] == "answered 300 rows at alpha 0.1"
    assert ("predicting: 0 rows" in result.err) == on_terminal  # A log stays empty until the work takes long.


def test_no_rows_give_no_answers(run, logits):
    run("calibrate --data calibration.csv")
    Path("none.csv").write_text(Path("test.csv").read_text().splitlines()[0])
    assert run("predict --data none.csv").out == ""
    run("predict --data none.csv -o out.parquet")
    assert pq.read_table("out.parquet").num_rows == 0
    run("predict --data none.csv -o out.xlsx")
    assert len(list(openpyxl.load_workbook("out.xlsx").active.values)) == 1
    for command in ("evaluate", "calibrate"):
        assert "has no rows" in run(f"{command} --data none.csv", status=1).err


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.xlsx", "out.parquet"])
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_run_leaves_the_old_file_and_nothing_else(run, logits, monkeypatch, name, stop, status):
    run("calibrate --data calibration.csv")
    run(f"predict --data train.csv -o {name}")
    old = Path(name).read_bytes()
    before, columns = set(os.listdir()), Request.columns

    def interrupted(self, rows, region):
        if (rows.keys > 100).any():
            signal.raise_signal(stop)
        return columns(self, rows, region)

    monkeypatch.setattr(Request, "columns", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        run(f"predict --data test.csv --shard-rows 50 -o {name}", status=status)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (Path(name).read_bytes(), set(os.listdir())) == (old, before)


def test_a_late_bad_row_leaves_no_output(run, logits):
    run("calibrate --data calibration.csv")
    with open("test.csv", "a") as file:
        print("last,north,,1,2,nan,4,5", file=file)
    assert "test.csv, line 302" in run("predict --data test.csv --shard-rows 50 -o out.csv", status=1).err
    assert not Path("out.csv").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("predict --data test.csv -o test.csv", "also an input"),
        ("evaluate --data test.csv --report conformal.safetensors", "also an input"),
        ("calibrate --data test.csv --calibration calibration.csv", "not a calibration file"),
        ("predict --data test.csv -o nowhere/out.csv", "does not exist"),
        ("predict --data test.csv -o out.ods", "cannot tell the format"),
        ("predict --data test.csv --format xlsx", "needs a file"),
        ("predict --data test.csv -o out.xlsx --limit 3", "neither --limit"),
        ("predict --data test.csv -o out.txt --keep site", "a format with columns"),
        ("predict --data test.csv -o out.csv --keep sight", "has no column 'sight'"),
        ("predict --text hello --keep site", "--text has none"),
        ("predict --data test.csv --format parquet", "needs a file"),
        ("predict --data absent.csv", "no file absent.csv"),
        ("predict --text hello", "needs --model"),
        ("predict --data test.csv --group-column site", "calibrated without groups"),
        ("predict --data test.csv --calibration absent.safetensors", "calibrate first"),
    ],
)
def test_slips_are_refused_and_cost_no_file(run, logits, tmp_path, line, cause):
    run("calibrate --data calibration.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cause in run(line, status=1).err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("alpha", ["0", "1", "90", "-0.1", "nan", "10%"])
def test_alpha_must_be_a_share(run, alpha):
    assert "strictly between 0 and 1" in run(f"predict --data test.csv --alpha={alpha}", status=2).err


def test_a_closed_pipe_ends_quietly(run, logits, tmp_path):
    run("calibrate --data calibration.csv")
    write_csv(tmp_path / "many.csv", logit_rows(*labelled_logits(3000, seed=0)))
    command = [sys.executable, "-m", "conformal_torch.cli", "predict", "--data", "many.csv"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as process:
        assert json.loads(process.stdout.readline())["id"] == "r0"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "conformal_torch.cli", "predict", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--alpha" in result.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "pyarrow", "transformers"}


def test_a_summary_spells_out_what_the_terminal_cannot_show(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr("sys.stdout", terminal)
    show("Grüße 火")
    assert terminal.buffer.getvalue().decode("cp1252").strip() == "Grüße \\u706b"
