"""The intervals and the test behind `evaluate`'s verdict."""

import math
from collections.abc import Mapping

from conformal_torch.core.chance import CENTRAL_95, coverage_quantiles

_Z_95 = 1.959963984540054
_FALSE_ALARMS = 0.01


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
        self._alarm, self._low, self._high = coverage_quantiles(
            (_FALSE_ALARMS, *CENTRAL_95), rows, 1 - alpha, max(calibration_rows, 0) + 1
        )

    def range(self) -> tuple[float, float]:
        """Holds at least 95% of such coverages."""
        return self._low, self._high

    def rules_out(self, coverage: float) -> bool:
        """Whether so low a coverage happens less than once in 100 times."""
        return coverage < self._alarm
