import pytest
import torch

import conformal_torch as ct
from conformal_torch.regression.checks import FittingRows
from conformal_torch.regression.wild_rows import without_wild_rows
from tests.regression.noisy_rows import noisy_rows, part


def kept(residuals):
    return len(without_wild_rows(FittingRows(torch.ones_like(residuals), residuals, None)).residuals)


@pytest.mark.parametrize(
    "make", [ct.EllipsoidScore, ct.CopulaScore, lambda: ct.EllipsoidScore(ct.LocalCovariance(neighbors=30))]
)
def test_placeholders_give_the_fit_of_the_other_rows_but_still_count_in_calibration(make):
    rows, new = noisy_rows(400), noisy_rows(50, seed=1)
    expected = make().fit(**part(rows, slice(9, None))).score(**new)
    rows["target"][:6, 0], rows["target"][6:8, 0], rows["target"][8, 2] = 9999, -999, 1e30
    score = make().fit(**rows)
    assert torch.equal(score.score(**new), expected)
    new["target"][:6, 0] = 9999
    predictor = ct.ConformalPredictor(score).calibrate(**new)
    assert predictor.n_calibration == 50
    assert predictor.threshold(0.1) > 100


@pytest.mark.parametrize("power", [1, 3])
def test_light_and_heavy_tails_keep_every_row(power):
    residuals = torch.randn(2000, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64) ** power
    assert kept(residuals) == 2000


def test_rare_errors_of_an_exact_model_and_frequent_large_ones_are_not_wild():
    noise = torch.randn(1000, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    rare, frequent = 1e-8 * noise, noise.clone()
    rare[:10], frequent[:100] = 1.0, 9999.0
    assert kept(rare) == kept(frequent) == 1000
