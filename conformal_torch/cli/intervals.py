"""How far a measured coverage may stray by chance."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

_Z_95 = 1.959963984540054
_FALSE_ALARMS = 0.01
_WIDEST = 100_000


def coverage_interval(covered: float, rows: int) -> tuple[float, float]:
    """Wilson's 95% interval. It errs on the wide side for recalls, which vary less than hits and misses do.

    >>> [round(end, 4) for end in coverage_interval(81, 263)]
    [0.2553, 0.3662]
    """
    centre = (covered + _Z_95**2 / 2) / (rows + _Z_95**2)
    half = _Z_95 * math.sqrt(max(covered * (rows - covered), 0) / rows + _Z_95**2 / 4) / (rows + _Z_95**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def effective_calibration_rows(test_rows: Mapping[str, int], calibration_rows: Mapping[str, int]) -> float:
    """The rows of one calibration that would be as noisy as these groups' calibrations, mixed as the test rows are."""
    total = sum(test_rows.values())
    return 1 / sum((rows / total) ** 2 / (calibration_rows.get(group, 0) + 2) for group, rows in test_rows.items()) - 2


class CoverageByChance:
    """The coverage of `rows` test rows when the guarantee holds with nothing to spare.

    The calibration rows are a sample too, so this is beta-binomial. A binomial test would blame a large test file for
    the luck of a small calibration.
    """

    def __init__(self, rows: int, calibration_rows: float, alpha: float) -> None:
        self._rows = min(rows, _WIDEST)  # More rows narrow it by less than 0.2 points, and would cost memory.
        hits = torch.arange(self._rows + 1, dtype=torch.float64)
        misses = self._rows - hits
        prior = max(calibration_rows, 0) + 1
        log_weights = _log_rising(hits, prior * (1 - alpha)) + _log_rising(misses, prior * alpha)
        self._cumulative = log_weights.softmax(0).cumsum(0)

    def range(self) -> tuple[float, float]:
        """Holds at least 95% of such coverages."""
        return self._quantile(0.025), self._quantile(0.975)

    def rules_out(self, coverage: float) -> bool:
        """Whether so low a coverage happens less than once in 100 times."""
        return coverage < self._quantile(_FALSE_ALARMS)

    def _quantile(self, share: float) -> float:
        return int(torch.searchsorted(self._cumulative, share)) / self._rows


def _log_rising(count: Tensor, shape: float) -> Tensor:
    return torch.lgamma(count + shape) - torch.lgamma(count + 1)
