"""The range in which a correct predictor's measured coverage falls."""

import math
from fractions import Fraction
from numbers import Real

import torch

from conformal_torch.level import conformal_rank

_MOST_POINTS = 4001
_DEVIATIONS = 12


def sampling_band(alpha: Fraction, rows: int, n_calibration: int | None) -> tuple[float, float]:
    """The central 95% range of the coverage on `rows` held-out rows, for scores without ties.

    The threshold is itself a draw, so the covered rows are beta-binomial; without `n_calibration`, binomial.
    """
    share, widening = float(1 - alpha), 1.0
    if n_calibration is not None:
        if not isinstance(n_calibration, Real) or n_calibration < 0:
            raise ValueError(f"n_calibration must be a number of rows, got {n_calibration!r}")
        rank = conformal_rank(n_calibration, alpha)
        if rank > n_calibration:
            return 1.0, 1.0
        share, widening = rank / (n_calibration + 1), (n_calibration + 1 + rows) / (n_calibration + 2)
    reach = _DEVIATIONS * (1 + math.sqrt(rows * share * (1 - share) * widening))
    first, last = max(0, int(rows * share - reach)), min(rows, int(rows * share + reach))
    hits = torch.arange(first, last + 1, (last - first) // _MOST_POINTS + 1, dtype=torch.float64, device="cpu")
    misses = rows - hits
    log_mass = -(hits + 1).lgamma() - (misses + 1).lgamma()
    if n_calibration is None:
        log_mass += hits * math.log(share) + misses * math.log(alpha)
    else:
        log_mass += (hits + rank).lgamma() + (misses + n_calibration + 1 - rank).lgamma()
    cumulative = log_mass.softmax(dim=0).cumsum(dim=0)
    return float(hits[cumulative >= 0.025][0]) / rows, float(hits[cumulative >= 0.975][0]) / rows
