"""Testing ever looser cutoffs in a fixed order, so that all that pass hold at once with the stated confidence."""

from collections.abc import Mapping

import numpy as np


def passed_runs(p_values: np.ndarray, starts: Mapping[int, float]) -> list[tuple[int, int]]:
    """Gives the first and the last place of each run of tests that pass.

    `starts` maps a place to the chance of error that it may spend. A run goes on from there until a test fails, and
    takes over the allowance of each start that it reaches (Wiens's fallback procedure). Later starts save a model whose
    strictest cutoffs have too few rows or an unlucky mistake.

    >>> passed_runs(np.array([0.04, 0.01, 0.08, 0.2, 0.01]), {0: 0.05, 2: 0.04, 4: 0.01})
    [(0, 2), (4, 4)]
    """
    places = sorted(starts)
    runs, first, allowed = [], None, 0.0
    for start, stop in zip(places, [*places[1:], len(p_values)], strict=True):
        first, allowed = (start, starts[start]) if first is None else (first, allowed + starts[start])
        failed = np.flatnonzero(~(p_values[start:stop] <= allowed))
        if len(failed) or stop == len(p_values):
            end = start + int(failed[0]) if len(failed) else stop
            if end > first:
                runs.append((first, end - 1))
            first = None
    return runs
