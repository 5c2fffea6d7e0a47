"""How far a correct predictor's measured coverage strays by chance."""

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real

import torch

from conformal_torch.level import conformal_rank

CENTRAL_95 = (0.025, 0.975)
_MOST_POINTS = 20_001
_DEVIATIONS = 12


def coverage_quantiles(levels: Sequence[float], rows: int, mean: float, ranks: float) -> list[float]:
    """Of the coverage on `rows` held-out rows, whose expectation is `mean`.

    The threshold is itself a draw, one of `ranks` (the calibration rows plus one), so the covered rows are
    beta-binomial. With infinite `ranks` they are binomial.
    """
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
    return [float(hits[cumulative >= level][0]) / rows for level in levels]


def sampling_band(alpha: Fraction, rows: int, n_calibration: int | None) -> tuple[float, float]:
    """The central 95% range of the coverage on `rows` held-out rows, for scores without ties."""
    mean, ranks = float(1 - alpha), math.inf
    if n_calibration is not None:
        if not isinstance(n_calibration, Real) or n_calibration < 0:
            raise ValueError(f"n_calibration must be a number of rows, got {n_calibration!r}")
        ranks = n_calibration + 1
        mean = conformal_rank(n_calibration, alpha) / ranks
    if mean >= 1:
        return 1.0, 1.0
    low, high = coverage_quantiles(CENTRAL_95, rows, mean, ranks)
    return low, high
