"""Local ellipsoids on one CPU thread, against a scikit-learn loop: `python -m benchmarks.ellipsoid_speed`."""

from functools import partial
from statistics import geometric_mean

import torch
from threadpoolctl import threadpool_limits

from benchmarks.local_loop import SHAPES, Residuals, batched_scores, loop_scores
from benchmarks.printing import print_header
from benchmarks.timing import cpu_seconds

ROWS = 2_000


def main() -> None:
    torch.set_num_threads(1)
    print_header(
        "Fitting rows, features, targets, k", "Loop, µs a row", "`LocalCovariance`, µs a row", "Speed-up", "Error"
    )
    ratios = []
    for n, d, m, k in SHAPES:
        fitting, new = Residuals.generate(n, d, m, seed=0), Residuals.generate(ROWS, d, m, seed=1)
        jobs = [partial(scores, fitting, new, k) for scores in (loop_scores, batched_scores)]
        with threadpool_limits(1):
            error = (jobs[1]() / jobs[0]() - 1).abs().max()
            loop, batched = (1e6 / ROWS * cpu_seconds(job, 3) for job in jobs)
        ratios.append(loop / batched)
        print(f"| {n:,}, {d}, {m}, {k} | {loop:,.0f} | {batched:.1f} | {ratios[-1]:.1f}× | {error:.0e} |", flush=True)
    print(f"\nGeometric mean: {geometric_mean(ratios):.1f}×.")


if __name__ == "__main__":
    main()
