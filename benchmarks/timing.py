"""Times a job by its fastest run, which other programs disturbed least."""

import time
import timeit
from collections.abc import Callable


def seconds(job: Callable[[], object], repeat: int = 7) -> float:
    """Wall time."""
    return min(timeit.repeat(job, number=1, repeat=repeat))


def cpu_seconds(job: Callable[[], object], repeat: int = 7) -> float:
    """CPU time of all threads."""
    return min(timeit.repeat(job, timer=time.process_time, number=1, repeat=repeat))
