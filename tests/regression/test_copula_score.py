import math

import numpy as np
import pytest
import torch

import conformal_torch as ct
from tests.regression.noisy_rows import (
    DEGENERATE,
    assert_rows_are_independent,
    degenerate_rows,
    noisy_rows,
    on,
    part,
    predicted,
    region_of,
)

BOTH = pytest.mark.parametrize("normalized", [False, True], ids=["SEC", "NEC"])


@pytest.fixture(scope="module")
def scores():
    return {normalized: ct.CopulaScore(normalized).fit(**noisy_rows(1500)) for normalized in (False, True)}


@pytest.mark.parametrize("n", [300, 20_000])
def test_score_is_the_highest_interpolated_rank(n):
    fitting, rows = noisy_rows(n), noisy_rows(500, seed=1)
    seen, sizes = ((each["target"] - each["preds"]).abs().numpy() for each in (fitting, rows))
    levels = [np.interp(sizes[:, j], [0, *np.sort(seen[:, j])], np.arange(n + 1) / (n + 1)) for j in range(3)]
    in_range = (sizes <= seen.max(axis=0)).all(axis=1)
    found = ct.CopulaScore().fit(**fitting).score(**rows).numpy()
    expected = np.max(levels, axis=0)
    # Of many rows, 2,048 ranks are kept as knots, in geometric steps from the top. The error is at most one step.
    step = 1e-12 if n <= 2048 else (1 - expected) * math.log(n) / 2047 + 1 / n
    assert (abs(found - expected) <= step)[in_range].all()
    assert (found[~in_range] > n / (n + 1)).all()


def test_score_keeps_rising_beyond_the_fitting_residuals():
    score = ct.CopulaScore().fit(preds=[0, 0, 0], target=[1, -2, 4])
    assert score.score([0, 0, 0, 0], [0, 4, 8, -400]).tolist() == [0, 0.75, 1.5, 75]
    assert [bound.tolist() for bound in score.region([1.0], 1.5).bounds()] == [pytest.approx([-7]), pytest.approx([9])]


def test_independent_gaussian_errors_give_the_closed_form_box():
    errors = torch.randn(2, 40_000, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([1.0, 10.0, 0.1])
    preds = torch.zeros(40_000, 3)
    predictor = ct.ConformalPredictor(ct.CopulaScore().fit(preds=preds, target=errors[0])).calibrate(preds, errors[1])
    quantile = math.sqrt(2) * torch.erfinv(torch.tensor(0.9 ** (1 / 3))).item()
    expected = [quantile, 10 * quantile, 0.1 * quantile]
    assert predictor.predict(preds[:1]).half_widths[0].tolist() == pytest.approx(expected, rel=0.02)


def test_normalized_boxes_follow_the_noise(scores):
    calibration, test = noisy_rows(2000, seed=1), noisy_rows(2000, seed=2)
    plain, normalized = (predicted(ct.ConformalPredictor(s).calibrate(**calibration), test) for s in scores.values())
    noisy = test["features"][:, 0] > 0.8
    assert np.corrcoef(normalized.half_widths[:, 0], test["features"][:, 0])[0, 1] > 0.85
    assert normalized.log_size().median() < plain.log_size().median() - 0.3
    assert plain.contains(test["target"])[noisy].double().mean() < 0.75
    assert normalized.contains(test["target"])[noisy].double().mean() > 0.82


@pytest.mark.parametrize("method", ["SEC", "NEC", "SGE", "NLE"])
def test_thirty_calibration_rows_cover_sixteen_targets(method):
    score = {
        "SEC": ct.CopulaScore(),
        "NEC": ct.CopulaScore(normalized=True),
        "SGE": ct.EllipsoidScore(),
        "NLE": ct.EllipsoidScore(ct.LocalCovariance()),
    }[method].fit(**noisy_rows(100, m=16))
    repeats = 400
    calibration, test = noisy_rows(30 * repeats, m=16, seed=1), noisy_rows(10 * repeats, m=16, seed=2)
    # Each group is one repeat of the experiment.
    predictor = ct.ConformalPredictor(score).calibrate(**calibration, groups=torch.arange(30 * repeats) % repeats)
    region = predictor.predict(test["preds"], features=test["features"], groups=torch.arange(10 * repeats) % repeats)
    assert region.log_size().isfinite().all()
    assert region.contains(test["target"]).double().mean() == pytest.approx(28 / 31, abs=0.016)  # Three errors.


@BOTH
@pytest.mark.parametrize("kind", DEGENERATE)
def test_degenerate_rows_give_finite_valid_boxes(kind, normalized):
    fitting, calibration, test = (degenerate_rows(kind, n, seed) for seed, n in enumerate([60, 2000, 2000]))
    boxes = predicted(ct.ConformalPredictor(ct.CopulaScore(normalized).fit(**fitting)).calibrate(**calibration), test)
    assert boxes.log_size().isfinite().all()
    assert boxes.contains(test["target"]).double().mean() > 0.87


@BOTH
def test_one_wild_fitting_value_leaves_the_boxes_their_size(scores, normalized):
    fitting, rows = noisy_rows(1500), noisy_rows(500, seed=1)
    fitting["target"][3, 0] = 1e20
    clean, wild = (
        predicted(ct.ConformalPredictor(score).calibrate(**rows), rows).half_widths.mean(dim=0)
        for score in (scores[normalized], ct.CopulaScore(normalized).fit(**fitting))
    )
    torch.testing.assert_close(wild, clean, rtol=0.3, atol=0)


@BOTH
def test_more_targets_than_rows(normalized):
    score = ct.CopulaScore(normalized).fit(**noisy_rows(2, m=40))
    predictor = ct.ConformalPredictor(score).calibrate(**noisy_rows(30, m=40, seed=1))
    assert predicted(predictor, noisy_rows(5, m=40, seed=2)).log_size().isfinite().all()


@BOTH
def test_units_do_not_matter(normalized):
    def found(unit):
        fitting, rows = ({name: unit * values for name, values in noisy_rows(100, seed=s).items()} for s in (0, 1))
        return ct.CopulaScore(normalized).fit(**fitting).score(**rows)

    torch.testing.assert_close(found(2.0**-30), found(1.0))


@BOTH
def test_rows_do_not_depend_on_their_batch(scores, normalized):
    assert_rows_are_independent(scores[normalized], noisy_rows(3001, seed=1))


@BOTH
def test_saved_score_gives_the_same_boxes(scores, normalized, tmp_path):
    rows = noisy_rows(50, seed=1)
    predictor = ct.ConformalPredictor(scores[normalized]).calibrate(**rows)
    predictor.save(tmp_path / "boxes.safetensors")
    loaded = ct.load(tmp_path / "boxes.safetensors")
    assert repr(loaded.score) == repr(predictor.score)
    assert torch.equal(loaded.score.score(**rows), predictor.score.score(**rows))
    assert torch.equal(predicted(loaded, rows).half_widths, predicted(predictor, rows).half_widths)


def test_missing_targets_are_counted_or_left_out():
    rows = noisy_rows(40)
    rows["target"][[3, 9], 1] = math.nan
    with pytest.raises(ValueError, match=r"2 of 40 rows.*drop_missing=True"):
        ct.CopulaScore().fit(**rows)
    score = ct.CopulaScore(drop_missing=True).fit(**rows)
    missing = rows["target"].isnan().any(dim=1)
    assert torch.equal(score.score(**rows).isnan(), missing)
    assert torch.equal(region_of(score, rows, math.inf).contains(rows["target"]), ~missing)
    complete = part(rows, ~missing)
    assert torch.equal(score.score(**complete), ct.CopulaScore().fit(**complete).score(**complete))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": None}, "pass features="),
        ({"features": torch.zeros(5, 3)}, r"\(5, 3\).*fitted on 4 features"),
        ({"features": torch.full((5, 4), math.nan)}, "features is NaN"),
        ({"preds": torch.full((5, 3), math.nan)}, "preds is NaN"),
        ({"preds": torch.zeros(5, 2)}, "fitted on 3 targets"),
        ({"target": torch.zeros(4, 3)}, r"target has shape \(4, 3\)"),
    ],
)
def test_bad_rows_are_named(scores, change, message):
    with pytest.raises(ValueError, match=message):
        scores[True].score(**noisy_rows(5) | change)


@pytest.mark.parametrize("settings", [{"normalized": "no"}, {"offset": -1}, {"seed": 0.5}, {"memory_budget": 0}])
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ct.CopulaScore(**settings)


def test_unfitted_score_names_the_missing_step():
    with pytest.raises(ValueError, match="call fit"):
        ct.CopulaScore().score([0.0], [0.0])


@BOTH
def test_work_stays_on_the_device_of_the_inputs(scores, normalized):
    rows = on(noisy_rows(5), "meta")
    assert scores[normalized].score(**rows).is_meta


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@BOTH
def test_gpu_agrees_with_the_cpu(scores, normalized):
    score, rows = scores[normalized], noisy_rows(3001, seed=1)
    there = on(rows, "cuda")
    with torch.autocast("cuda"):
        found = score.score(**there)
    torch.testing.assert_close(found, score.score(**rows).cuda())
    assert_rows_are_independent(score, there)
    assert region_of(score, there, found).contains(there["target"]).all()
    assert not region_of(score, there, found.nextafter(-found)).contains(there["target"]).any()
    fitted_there = ct.CopulaScore(normalized).fit(**on(noisy_rows(1500), "cuda"))
    torch.testing.assert_close(fitted_there.score(**rows), found.cpu(), atol=0.05, rtol=0)
