"""Time and memory of `conformal-torch predict` on 100,000 and 1,000,000 rows of saved logits.

python -m benchmarks.command_streaming [--format csv] [--labels 16]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

_CHUNK = 10_000
_LISTED = 3


def write_table(path: Path, rows: int, labels: int, seed: int) -> None:
    """Logits that are honest about their labels, in chunks: a child's peak memory starts from this process's."""
    random, writer = np.random.default_rng(seed), None
    for start in range(0, rows, _CHUNK):
        count = min(_CHUNK, rows - start)
        logits = random.normal(-5, 3, (count, labels)).round(4)
        truth = random.random(logits.shape) < 1 / (1 + np.exp(-logits))
        chunk = pa.table(
            {
                "id": [f"row-{start + row}" for row in range(count)],
                "labels": [";".join(f"L{label}" for label in np.flatnonzero(marks)) for marks in truth],
                **{f"logit_L{label}": logits[:, label] for label in range(labels)},
            }
        )
        opener = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
        writer = writer or opener(str(path), chunk.schema)
        writer.write_table(chunk)
    if writer is not None:
        writer.close()


def measure(*words: object) -> tuple[int, float, float]:
    """The command's lines of output, CPU seconds on one thread, and peak memory in MiB."""
    command = [sys.executable, "-m", "conformal_torch.cli", *map(str, words), "--device", "cpu"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
    assert process.stdout is not None
    lines = sum(1 for _ in process.stdout)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return lines, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=("csv", "parquet"), default="csv")
    parser.add_argument("--labels", type=int, default=16)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the largest table")
    arguments = parser.parse_args()

    found = {}
    with tempfile.TemporaryDirectory() as folder:
        table, calibration = Path(folder, f"rows.{arguments.format}"), Path(folder, "conformal.safetensors")
        write_table(table, 2000, arguments.labels, seed=0)
        measure("calibrate", "--data", table, "--calibration", calibration)
        for rows in (1, arguments.rows // 10, arguments.rows):
            write_table(table, rows, arguments.labels, seed=1)
            found[rows] = measure("predict", "--data", table, "--calibration", calibration, "--limit", _LISTED)

    start_up, tenth = found[1][1], found[arguments.rows // 10][1]
    print("| Rows | Answers | CPU seconds | Without start-up, relative | Peak memory, MiB |")
    print("| ---: | ---: | ---: | ---: | ---: |")
    for rows, (answers, seconds, memory) in found.items():
        relative = (seconds - start_up) / (tenth - start_up)
        print(f"| {rows:,} | {answers:,} | {seconds:.1f} | {relative:.1f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
