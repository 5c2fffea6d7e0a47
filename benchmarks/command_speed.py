"""The command's CPU time against that of the work which it wraps, on one thread, with the arXiv logits.

python -m benchmarks.command_speed [--rows 15000]
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch

import conformal_torch as ct
from benchmarks.data import data_folder
from benchmarks.printing import print_table, rounded
from benchmarks.timing import cpu_seconds
from conformal_torch import cli

_REPEAT = 7
_LISTED = 100


def table_of(names: np.ndarray, labels: np.ndarray, logits: np.ndarray | None = None) -> pa.Table:
    columns = {
        "id": [f"row-{row}" for row in range(len(labels))],
        "labels": [";".join(names[row > 0]) for row in labels],
    }
    outputs = {} if logits is None else {f"logit_{name}": each for name, each in zip(names, logits.T, strict=True)}
    return pa.table(columns | outputs)


def command(line: str) -> None:
    """Runs the command in this process, so that starting Python and importing torch are not counted."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as messages:
        if cli.main([*line.split(), "--device", "cpu"]):
            raise RuntimeError(messages.getvalue())


def prepare(rows: int) -> np.ndarray:
    """Writes the tables and a calibration into the current folder, and gives the logits of the new rows."""
    data = np.load(data_folder() / "logits" / "arxiv.npz")
    names, repeated = data["label_names"], np.arange(rows) % len(data["test_logits"])
    logits = data["test_logits"][repeated]
    pyarrow.parquet.write_table(table_of(names, data["train_labels"]), "train.parquet")
    pyarrow.parquet.write_table(table_of(names, data["calibration_labels"], data["calibration_logits"]), "held.parquet")
    table = table_of(names, data["test_labels"][repeated], logits)
    pyarrow.parquet.write_table(table, "new.parquet")
    pyarrow.csv.write_csv(table, "new.csv")
    command("calibrate --train train.parquet --data held.parquet --score interaction")
    return logits


def measure(rows: int) -> None:
    logits = prepare(rows)
    predictor = ct.load("conformal.safetensors")

    def answers() -> None:
        sets = predictor.predict(logits)
        sets.members(limit=_LISTED), sets.size(), sets.bounds()

    def read_and_size() -> None:
        pyarrow.csv.read_csv("new.csv", pyarrow.csv.ReadOptions(use_threads=False))
        predictor.predict(logits).size()

    def line(title: str, words: str, wrapped: str, work: Callable[[], None]) -> list[str]:
        # In turns, so that a busy spell of the machine slows both.
        runs = [(cpu_seconds(lambda: command(words), 1), cpu_seconds(work, 1)) for _ in range(_REPEAT)]
        whole, part = np.min(runs, axis=0)
        return [title, rounded(1e6 * whole / rows), wrapped, rounded(1e6 * part / rows), f"{whole / part:.1f}"]

    predict = f"predict --data new.parquet --output sets.parquet --limit {_LISTED}"
    lines = [
        line(f"`predict --limit {_LISTED}`, Parquet to Parquet", predict, "`members`, `size` and `bounds`", answers),
        line("`evaluate` on CSV", "evaluate --data new.csv --json", "pyarrow's `read_csv`, and `size`", read_and_size),
    ]
    print_table(f"{rows:,} rows", ["Command", "µs a row", "What it wraps", "µs a row", "Ratio"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=15_000)
    rows = parser.parse_args().rows
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        measure(rows)


if __name__ == "__main__":
    main()
