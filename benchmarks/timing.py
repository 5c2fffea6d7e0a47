"""The one way in which the benchmarks time a job."""

import timeit
from collections.abc import Callable


def seconds(job: Callable[[], object], repeat: int = 7) -> float:
    """Wall time of the fastest of `repeat` runs, which other programs disturbed least."""
    return min(timeit.repeat(job, number=1, repeat=repeat))
