"""The label-set search against PBECP in NumPy, and on two threads. Run: python -m benchmarks.search_speed"""

from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

import torch

import conformal_torch as ct
from benchmarks.baseline_pbecp import pbecp
from benchmarks.label_data import load_task
from benchmarks.printing import print_header
from benchmarks.timing import cpu_seconds, seconds

LIMIT = 1_000_000


def gain_of_two_threads(job: Callable[[int], object]) -> float:
    """The runs alternate, because a shared machine's speed drifts."""
    one, two = zip(*([seconds(partial(job, workers), 1) for workers in (1, 2)] for _ in range(30)), strict=True)
    return min(one) / min(two)


def compare(name: str, threshold: float, rows: int) -> list[float]:
    """Prints one line, and returns its four ratios. Our times include making the region from the logits."""
    task = load_task(name)
    score = ct.InteractionScore(phi=2.0, weight=1.0).fit(target=task.train_labels)

    def listing(logits: torch.Tensor, workers: int) -> ct.Members:
        return score.region(logits, threshold).members(LIMIT, workers=workers)

    def counting(logits: torch.Tensor, workers: int) -> object:
        return score.region(logits, threshold).count(LIMIT, workers=workers)

    logits, mu = task.test.logits[:rows], score.mu.numpy()
    expected: list[set[frozenset[int]]] = []
    baseline = cpu_seconds(
        lambda: expected.extend(pbecp(row, mu, threshold)[0] for row in logits.double().sigmoid().numpy()), 1
    )
    members = listing(logits, 1)
    assert [set(map(frozenset, members.indices(row))) for row in range(rows)] == expected
    times = [cpu_seconds(partial(job, logits, 1), 15) for job in (listing, counting)]
    # The threads get every test row, ten times where the sets are small, so that a run lasts tens of milliseconds.
    many = task.test.logits.repeat(10 if rows > 100 else 1, 1)
    threads = [gain_of_two_threads(partial(job, many)) for job in (listing, counting)]
    cells = [f"{time / rows * 1e6:.1f} µs, {baseline / time:,.0f}×" for time in times]
    print(
        f"| {name}, {rows} rows | {members.counts.double().mean():,.0f} | {baseline / rows * 1e3:.1f} ms "
        f"| {cells[0]} | {cells[1]} | {threads[0]:.2f}×, {threads[1]:.2f}× |"
    )
    return [baseline / time for time in times] + threads


def main() -> None:
    torch.set_num_threads(1)
    print_header("Set", "Members a row", "NumPy PBECP", "Listing", "Counting", "Two threads: listing, counting")
    means = [geometric_mean(pair) for pair in zip(compare("arxiv", 1.98, 300), compare("asrs", 3.06, 100), strict=True)]
    print("| geometric mean | | | {:,.0f}× | {:,.0f}× | {:.2f}×, {:.2f}× |".format(*means))


if __name__ == "__main__":
    main()
