"""Time and memory of local ellipsoids as the rows grow, on Linux: `python -m benchmarks.ellipsoid_scaling`."""

import ctypes
import re
import time
from pathlib import Path

import torch

import conformal_torch as ct
from benchmarks.local_loop import Residuals
from benchmarks.printing import print_header

FITTING_ROWS, FEATURES, TARGETS = 200_000, 14, 4
CASES = ((100, 256, (1_000, 10_000, 100_000)), (10_000, 256, (1_000, 10_000)), (10_000, 16, (1_000, 10_000)))
"""Neighbours, the budget in MiB, and numbers of new rows."""


def peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(score: ct.Score, new: Residuals) -> tuple[float, float]:
    """CPU seconds, and how far the call raises the resident memory, in MiB."""
    ctypes.CDLL(None).malloc_trim(0)  # Memory that was freed earlier would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    before, start = peak_mib(), time.process_time()
    score.score(**vars(new))
    return time.process_time() - start, peak_mib() - before


def main() -> None:
    torch.set_num_threads(1)
    fitting = Residuals.generate(FITTING_ROWS, FEATURES, TARGETS, seed=0)
    new = Residuals.generate(100_000, FEATURES, TARGETS, seed=1)
    print_header("k", "New rows", "Seconds", "µs a row", "Peak working memory, MiB", "Budget, MiB")
    for k, budget, sizes in CASES:
        score = ct.EllipsoidScore(ct.LocalCovariance(k), memory_budget=budget << 20).fit(**vars(fitting))
        score.score(**vars(new.first(1)))  # The first call builds the index.
        for rows in sizes:
            seconds, peak = measure(score, new.first(rows))
            print(
                f"| {k:,} | {rows:,} | {seconds:.2f} | {1e6 * seconds / rows:.0f} | {peak:.0f} | {budget} |", flush=True
            )


if __name__ == "__main__":
    main()
