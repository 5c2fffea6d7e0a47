"""How far a correct predictor's measured coverage strays by chance."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import NamedTuple

import torch

from conformal_torch.core.level import conformal_rank, exact_alpha

_QUANTILES = (0.01, 0.025, 0.975)
_Z_95 = 1.959963984540054
_MOST_POINTS = 20_001
_DEVIATIONS = 12


class Chance(NamedTuple):
    """The coverages that a correct predictor gives by chance."""

    alarm: float
    """A lower coverage than this happens less than once in 100 times."""
    low: float
    high: float
    """From `low` to `high` lie at least 95% of coverages."""


def range_of_chance(rows: int, calibration_rows: float | None, alpha: float) -> Chance:
    """Gives the range of the coverage on `rows` held-out rows, for scores without ties.

    The threshold is itself a draw from the calibration rows, so the covered rows are beta-binomial. A binomial range,
    which None gives, would blame a large test file for the luck of a small calibration.
    """
    mean, ranks = 1 - float(alpha), math.inf
    if calibration_rows is not None:
        if not isinstance(calibration_rows, Real) or calibration_rows < 0:
            raise ValueError(f"n_calibration must be a number of rows, got {calibration_rows!r}")
        ranks = calibration_rows + 1
        if isinstance(calibration_rows, Integral):  # An effective number of rows has no rank to round up.
            mean = conformal_rank(int(calibration_rows), exact_alpha(alpha)) / ranks
    if mean >= 1:
        return Chance(1.0, 1.0, 1.0)
    reach = _DEVIATIONS * (1 + math.sqrt(rows * mean * (1 - mean) * (1 + (rows - 1) / (ranks + 1))))
    first, last = max(0, int(rows * mean - reach)), min(rows, int(rows * mean + reach))
    hits = torch.arange(first, last + 1, (last - first) // _MOST_POINTS + 1, dtype=torch.float64, device="cpu")
    misses = rows - hits
    log_mass = -(hits + 1).lgamma() - (misses + 1).lgamma()
    if math.isinf(ranks):
        log_mass += hits * math.log(mean) + misses * math.log1p(-mean)
    else:
        log_mass += (hits + ranks * mean).lgamma() + (misses + ranks * (1 - mean)).lgamma()
    cumulative = log_mass.softmax(dim=0).cumsum(dim=0)
    return Chance(*(float(hits[cumulative >= quantile][0]) / rows for quantile in _QUANTILES))


def effective_calibration_rows(test_rows: Mapping[str, float], calibration_rows: Mapping[str, int]) -> float:
    """Gives the rows of one calibration that would be as noisy as these groups' own, mixed as the test rows are."""
    total = sum(test_rows.values())
    noise = sum((rows / total) ** 2 / (calibration_rows.get(group, 0) + 2) for group, rows in test_rows.items())
    return max(1 / noise - 2, 0.0)


def coverage_interval(covered: float, rows: float) -> tuple[float, float]:
    """Gives Wilson's 95% interval. It errs on the wide side for recalls, which vary less than hits and misses do.

    >>> [round(end, 4) for end in coverage_interval(81, 263)]
    [0.2553, 0.3662]
    """
    centre = (covered + _Z_95**2 / 2) / (rows + _Z_95**2)
    half = _Z_95 * math.sqrt(max(covered * (rows - covered), 0) / rows + _Z_95**2 / 4) / (rows + _Z_95**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)
