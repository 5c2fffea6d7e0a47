import numpy as np
import pytest
from scipy import stats

from conformal_torch.core.chance import coverage_interval, effective_calibration_rows, range_of_chance


@pytest.mark.parametrize(("covered", "rows"), [(0, 7), (90, 100), (137, 137)])
def test_the_interval_is_wilsons(covered, rows):
    assert coverage_interval(covered, rows) == pytest.approx(
        stats.binomtest(covered, rows).proportion_ci(method="wilson")
    )


@pytest.mark.parametrize(("rows", "calibration_rows"), [(137, 999), (5000, 99), (20, 19), (100, 25)])
def test_chance_is_beta_binomial(rows, calibration_rows):
    rank = -(-(calibration_rows + 1) * 9 // 10)
    expected = stats.betabinom(rows, rank, calibration_rows + 1 - rank).ppf([0.025, 0.975]) / rows
    assert range_of_chance(rows, calibration_rows, 0.1)[1:] == pytest.approx(expected)


def test_a_valid_calibration_with_groups_is_rarely_accused():
    random, test_rows, calibration_rows = np.random.default_rng(0), {"a": 1500, "b": 500}, {"a": 49, "b": 499}
    covered = 0
    for group, n in calibration_rows.items():
        thresholds = np.sort(random.random((4000, n)))[:, round((n + 1) * 0.9) - 1]
        covered = covered + random.binomial(test_rows[group], thresholds)
    chance = range_of_chance(2000, effective_calibration_rows(test_rows, calibration_rows), 0.1)
    assert 0.003 < np.mean([hits / 2000 < chance.alarm for hits in covered]) < 0.02
