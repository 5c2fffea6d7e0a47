"""Whether rows depend on their neighbours, and how much information that costs."""

import math

import numpy as np
import torch

from conformal_torch.core.inputs import Array, as_tensor

_FALSE_FINDINGS = 2e-5  # A fifth of the stated rate, because the tails below are approximations.
_STRETCHES, _STRETCH_ROWS = 20, 1024
_MOST_COLUMNS, _MOST_SERIES = 256, 12
_BLOCK = 32
_FEWEST_ROWS = 24  # Fewer could not reach the bar in any order.
# In a large table, a dependence too weak to matter would be significant.
_LEAST_CORRELATION, _LEAST_BLOCK_VARIANCE = 0.15, 2.5

_WINDOWS_PER_RUN, _FEWEST_WINDOWS = 5, 12


def depends_on_neighbors(values: Array) -> bool:
    """Says whether the rows of `[n]` or `[n, m]` errors, scores or targets clearly resemble the rows next to them.

    For exchangeable rows of any distribution it says so less than once in 10,000 times. It looks at the level of each
    column and at the spread of all, in adjacent rows and in blocks of 32. A sorted table counts as dependent.

    >>> noise = np.random.default_rng(0).normal(size=(500, 3))
    >>> depends_on_neighbors(noise), depends_on_neighbors(noise.cumsum(axis=0))
    (False, True)
    """
    table = as_tensor(values, "values").cpu()
    if len(table) < _FEWEST_ROWS or not table.numel():
        return False
    ranks = _watched_ranks(_sample(table.reshape(len(table), -1).numpy()))
    (series, n), blocks = ranks.shape, ranks.shape[1] // _BLOCK
    chance = _FALSE_FINDINGS / (2 * series)
    correlation = float((ranks[:, 1:] * ranks[:, :-1]).sum(axis=1).max()) / n
    if correlation >= _LEAST_CORRELATION and math.erfc((correlation + 1 / n) * math.sqrt(n / 2)) / 2 < chance:
        return True
    if blocks < 2:
        return False
    # Kruskal and Wallis's test, which also sees several series that take turns in one table.
    variance = float(ranks[:, : blocks * _BLOCK].reshape(series, blocks, _BLOCK).sum(axis=2).var(axis=1, ddof=1).max())
    half_degrees = torch.tensor((blocks - 1) / 2, dtype=torch.float64, device="cpu")
    tail = float(torch.special.gammaincc(half_degrees, half_degrees * variance / _BLOCK))
    return variance / _BLOCK >= _LEAST_BLOCK_VARIANCE and tail < chance


def rows_per_independent_row(sums: np.ndarray, variance: float) -> float:
    """Estimates how many consecutive rows tell as much about their mean as one independent row. It is at least 1.

    `sums` are the centred values of the rows, or their sums over equal blocks, in order. `variance` is what the
    variance of one entry would be if the rows were independent. Adjacent windows are compared with each other, and not
    with the mean of all, so that one lasting shift is not mistaken for dependence.

    >>> noise = np.random.default_rng(0).normal(size=20_000)
    >>> round(rows_per_independent_row(noise, 1.0)), round(rows_per_independent_row(noise.repeat(4), 1.0))
    (1, 4)
    """
    total, window, factor = np.concatenate([[0], sums.cumsum()]), 1, 1.0
    longest = len(sums) // _FEWEST_WINDOWS
    while variance > 0 and window <= longest:
        differences = total[2 * window :] - 2 * total[window:-window] + total[: -2 * window]
        factor = float((differences**2).mean()) / (2 * window * variance)
        # A window sees the whole dependence only once it is several times as long.
        if window >= min(_WINDOWS_PER_RUN * factor, longest) and window >= min(4 * _WINDOWS_PER_RUN, longest):
            # What neighbouring windows share is missing from their difference. For AR(1) it is this much.
            factor /= 1 - min(0.75 * max(factor - 1 / max(factor, 1), 0) / window, 0.5)
            break
        window = min(math.ceil(window * 1.4), longest)
    return max(factor, 1.0)


def _sample(table: np.ndarray) -> np.ndarray:
    """Picks stretches of rows, and columns, without looking at the values."""
    if len(table) > _STRETCHES * _STRETCH_ROWS:
        starts = np.linspace(0, len(table) - _STRETCH_ROWS, _STRETCHES).astype(int)
        table = table[(starts[:, None] + np.arange(_STRETCH_ROWS)).ravel()]
    return table[:, :: math.ceil(table.shape[1] / _MOST_COLUMNS)]


def _watched_ranks(table: np.ndarray) -> np.ndarray:
    """`[series, n]`: standardised ranks. Ties are broken at random, so each series has one law for all data."""
    levels = np.stack([_levels(column) for column in table.T])
    spread = (levels**2).sum(axis=0)
    if len(levels) > _MOST_SERIES:
        levels = np.stack([levels[first::_MOST_SERIES].sum(axis=0) for first in range(_MOST_SERIES)])
    n = len(table)
    order = np.random.default_rng(0xDE9E).permutation(n)
    series = np.vstack([levels, spread])[:, order]
    ranks = np.empty(series.shape)
    np.put_along_axis(ranks, order[series.argsort(axis=1, kind="stable")], np.arange(n) - (n - 1) / 2, axis=1)
    return ranks / math.sqrt((n * n - 1) / 12)


def _levels(column: np.ndarray) -> np.ndarray:
    """Gives each value its middle rank, from −0.5 to 0.5."""
    _, place, counts = np.unique(column, return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / len(column) - 0.5)[place]
