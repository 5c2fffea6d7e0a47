"""Ellipsoids on a CUDA GPU, on generated data: `python -m benchmarks.gpu`."""

import time
import timeit
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median

import torch
from threadpoolctl import threadpool_limits

import conformal_torch as ct
from benchmarks.local_loop import SHAPES, Residuals, batched_scores, loop_scores
from benchmarks.printing import print_header
from conformal_torch.regression.chunks import MEMORY_BUDGET

LOOP_ROWS, GPU_ROWS = 2_000, 100_000
MEMBERSHIP_BYTES = 4 << 30  # Far more than the cache holds.


def seconds(job: Callable[[], object], repeats: int = 3) -> float:
    """The median wall-clock time until the device has finished, after one call to warm up."""
    times = []
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        job()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def local_ellipsoids() -> None:
    print_header("Fitting rows, features, targets, k", "Loop, µs a row", "GPU, µs a row", "Speed-up", "2,000 rows only")
    ratios = []
    for n, d, m, k in SHAPES:
        fitting, new = Residuals.generate(n, d, m, seed=0), Residuals.generate(GPU_ROWS, d, m, seed=1)
        looping = partial(loop_scores, fitting, new.first(LOOP_ROWS), k)
        job = partial(batched_scores, fitting.to("cuda"), new.to("cuda"), k)
        with threadpool_limits(1):
            loop = min(timeit.repeat(looping, number=1, repeat=2)) / LOOP_ROWS
        torch.testing.assert_close(job()[:100].cpu(), loop_scores(fitting, new.first(100), k), rtol=1e-9, atol=0)
        gpu = seconds(job) / GPU_ROWS
        few = seconds(partial(batched_scores, fitting.to("cuda"), new.first(LOOP_ROWS).to("cuda"), k)) / LOOP_ROWS
        ratios.append(loop / gpu)
        times = f"{1e6 * loop:,.0f} | {1e6 * gpu:.2f}"
        print(f"| {n:,}, {d}, {m}, {k} | {times} | {loop / gpu:,.0f}× | {loop / few:,.0f}× |", flush=True)
    print(f"\nGeometric mean: {geometric_mean(ratios):,.0f}×.")


def scaling() -> None:
    fitting, new = (Residuals.generate(200_000, 14, 4, seed).to("cuda") for seed in (0, 1))
    print_header("k", "New rows", "Seconds", "Peak working memory, MiB", "Budget, MiB")
    for k in (100, 10_000):
        score = ct.EllipsoidScore(ct.LocalCovariance(k)).fit(**vars(fitting))
        for rows in (10_000, 100_000):
            job = partial(score.score, **vars(new.first(rows)))
            taken, before = seconds(job, repeats=1), torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            job()
            peak = (torch.cuda.max_memory_allocated() - before) >> 20
            print(f"| {k:,} | {rows:,} | {taken:.2f} | {peak} | {MEMORY_BUDGET >> 20} |", flush=True)


def copy_bandwidth() -> float:
    """Bytes read plus bytes written, in a second."""
    source = torch.rand(MEMBERSHIP_BYTES // 8, device="cuda")
    return 2 * source.nbytes / seconds(partial(torch.empty_like(source).copy_, source))


def membership_job(m: int, candidates: int, dtype: torch.dtype) -> tuple[Callable[[], object], int]:
    """A call of `contains` on local ellipsoids, and the fewest bytes that it has to move."""
    # A row has a triangular factor, a centre and a radius. A candidate has its values and one byte of answer.
    row_bytes = 8 * (m * (m + 1) // 2 + m + 1) + candidates * (m * dtype.itemsize + 1)
    rows = MEMBERSHIP_BYTES // row_bytes
    score = ct.EllipsoidScore(ct.LocalCovariance(32)).fit(**vars(Residuals.generate(64, 1, m, seed=0).to("cuda")))
    region = score.region(
        torch.randn(rows, m, device="cuda"), (2 * m) ** 0.5, features=torch.randn(rows, device="cuda")
    )
    return partial(region.contains, torch.randn(rows, candidates, m, dtype=dtype, device="cuda")), rows * row_bytes


def membership() -> None:
    copying = copy_bandwidth()
    print(f"\nA copy moves {copying / 1e9:,.0f} GB/s.")
    print_header("Targets", "Candidates a row", "Their dtype", "GB/s", "Share of a copy's")
    for m in (2, 4, 8, 16):
        for candidates, dtype in (
            (1, torch.float32),
            (64, torch.float32),
            (1024, torch.float32),
            (1024, torch.float64),
        ):
            job, moved = membership_job(m, candidates, dtype)
            rate = moved / seconds(job)
            rates = f"{rate / 1e9:,.0f} | {rate / copying:.0%}"
            print(f"| {m} | {candidates:,} | {str(dtype).removeprefix('torch.')} | {rates} |", flush=True)
            del job


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU, and torch finds none.")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    local_ellipsoids()
    scaling()
    membership()


if __name__ == "__main__":
    main()
