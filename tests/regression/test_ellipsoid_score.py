import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis

import conformal_torch as ct
from tests.regression.noisy_rows import (
    DEGENERATE,
    assert_rows_are_independent,
    degenerate_rows,
    noisy_rows,
    part,
    predicted,
    region_of,
)

COVARIANCES = [None, ct.LocalCovariance(), ct.LocalCovariance(2, local_weight=1), ct.LocalCovariance("auto")]
with_each_covariance = pytest.mark.parametrize("covariance", COVARIANCES, ids=repr)


def local_score(**options):
    return ct.EllipsoidScore(ct.LocalCovariance(20), **options).fit(**noisy_rows(200))


def test_the_global_score_is_the_mahalanobis_distance():
    fitting, new = noisy_rows(100), noisy_rows(10, seed=1)
    precision = np.linalg.inv(np.cov((fitting["target"] - fitting["preds"]).T))
    expected = [mahalanobis(*pair, precision) for pair in zip(new["preds"].numpy(), new["target"].numpy(), strict=True)]
    np.testing.assert_allclose(ct.EllipsoidScore().fit(**fitting).score(**new), expected, rtol=1e-9)


@with_each_covariance
@pytest.mark.parametrize("density", [False, True])
@pytest.mark.parametrize("kind", DEGENERATE)
def test_degenerate_rows_give_finite_valid_regions(kind, density, covariance):
    score = ct.EllipsoidScore(covariance, density).fit(**degenerate_rows(kind, 150, 0))
    predictor = ct.ConformalPredictor(score).calibrate(**degenerate_rows(kind, 1500, 1))
    new = degenerate_rows(kind, 1500, 2)
    region = predicted(predictor, new)
    assert region.contains(new["target"]).double().mean() > 0.87
    region = region[~region.empty]
    assert all(values.isfinite().all() for values in (region.log_size(), *region.bounds(), *region[:5].axes()))


@with_each_covariance
@pytest.mark.parametrize("fitting_rows", [2, 10, 200])
def test_mean_coverage_is_exact_with_30_calibration_rows_and_16_targets(covariance, fitting_rows):
    score, rows = ct.EllipsoidScore(covariance).fit(**noisy_rows(fitting_rows, m=16)), noisy_rows(31, m=16, seed=1)
    covered = 0
    for row in range(31):
        predictor = ct.ConformalPredictor(score).calibrate(**part(rows, torch.arange(31) != row))
        region = predicted(predictor, part(rows, [row]))
        assert region.log_size().isfinite().all()
        covered += region.contains(rows["target"][[row]]).item()
    assert covered == math.ceil(31 * 0.9)


@with_each_covariance
def test_the_targets_units_change_no_score(covariance):
    def scores(rows):
        return ct.EllipsoidScore(covariance).fit(**part(rows, slice(200))).score(**part(rows, slice(200, None)))

    torch.testing.assert_close(scores(degenerate_rows("scales", 300, 0)), scores(noisy_rows(300)), rtol=1e-4, atol=0)


def test_a_fixed_offset_in_one_target_leaves_the_others_narrow():
    preds, noise = torch.randn(2, 600, 2, generator=torch.Generator().manual_seed(0))
    target = preds + torch.stack([noise[:, 0], torch.full((600,), 0.3)], dim=1)  # float32 rounds the offset unevenly.
    score = ct.EllipsoidScore().fit(preds=preds[:300], target=target[:300])
    lower, upper = ct.ConformalPredictor(score).calibrate(preds[300:], target[300:]).predict(preds[:1]).bounds()
    assert (upper - lower).max() < 5


def test_a_model_without_error_gets_tiny_regions_that_hold_its_targets():
    rows = noisy_rows(60)
    rows["target"] = rows["preds"]
    score = ct.EllipsoidScore(ct.LocalCovariance()).fit(**part(rows, slice(30)))
    region = predicted(ct.ConformalPredictor(score).calibrate(**part(rows, slice(30, None))), rows)
    assert region.contains(rows["target"]).all()
    assert not region.contains(rows["target"] + 1e-9).any()


@pytest.mark.parametrize("density", [False, True])
def test_a_row_depends_on_neither_its_batch_nor_the_budget(density):
    rows = noisy_rows(400, seed=1)
    assert_rows_are_independent(local_score(density=density), rows)
    assert torch.equal(*(local_score(density=density, memory_budget=size).score(**rows) for size in (1, 1 << 30)))


def test_chunks_stay_within_the_budget_however_many_rows_come():
    def largest_allocation(rows):
        with torch.profiler.profile(profile_memory=True) as profile:
            score.score(**rows)
        return max(event.cpu_memory_usage for event in profile.events())

    score = ct.EllipsoidScore(ct.LocalCovariance(1000), memory_budget=1 << 20).fit(**noisy_rows(1000))
    assert 0 < largest_allocation(noisy_rows(200)) == largest_allocation(noisy_rows(2000)) <= 1 << 20


def test_missing_targets_are_counted_or_left_out():
    rows, complete = noisy_rows(200), ~torch.isin(torch.arange(200), torch.tensor([5, 9]))
    rows["target"][~complete, 1] = math.nan
    strict = local_score()
    for call in (strict.fit, strict.score, lambda target, **_: region_of(strict, rows, 2.0).contains(target)):
        with pytest.raises(ValueError, match=r"missing \(NaN\) in 2 of 200 rows, first in row 5.*drop_missing=True"):
            call(**rows)
    lenient = ct.EllipsoidScore(ct.LocalCovariance(20), drop_missing=True).fit(**rows)
    scores = lenient.score(**rows)
    assert torch.equal(scores.isnan(), ~complete)
    assert torch.equal(scores[complete], strict.fit(**part(rows, complete)).score(**part(rows, complete)))
    assert torch.equal(region_of(lenient, rows, math.inf).contains(rows["target"]), complete)


def spoiled(values, value):
    return values.index_fill(0, torch.tensor([7]), value)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("features", lambda values: spoiled(values, math.nan), "features is NaN in 1 of 10 rows, first in row 7"),
        ("features", lambda values: spoiled(values, -math.inf), "features is infinite in 1 of 10 rows"),
        ("features", lambda values: None, "pass features="),
        ("features", lambda values: values[:, :3], r"shape \(10, 3\), but the score was fitted on 4 features"),
        ("features", lambda values: values[:9], "each of the 10 rows"),
        ("features", lambda values: values.to_sparse(), "to_dense"),
        ("preds", lambda values: spoiled(values, math.nan), "preds is NaN in 1 of 10 rows, first in row 7"),
        ("preds", lambda values: values[:, :2], "fitted on 3 targets"),
        ("preds", lambda values: values[0, 0], r"must be \[rows, targets\]"),
        ("preds", lambda values: values[None], r"shape \(1, 30\), but the score was fitted on 3 targets"),
        ("target", lambda values: spoiled(values, 1e200), "target exceeds 1e.150.*rescale"),
        ("target", lambda values: values[:, 0], r"target has shape \(10,\), but must have the shape of preds"),
    ],
)
def test_bad_rows_are_refused_with_their_cause(name, change, message):
    rows = noisy_rows(10, seed=1)
    with pytest.raises(ValueError, match=message):
        local_score().score(**rows | {name: change(rows[name])})


def test_a_fit_that_is_refused_keeps_the_old_one():
    score, rows = local_score(), noisy_rows(10, seed=1)
    before = score.score(**rows)
    for bad, message in ((part(rows, slice(1)), "at least 2 rows"), (rows | {"preds": None}, "pass preds=")):
        with pytest.raises(ValueError, match=message):
            score.fit(**bad)
    assert torch.equal(score.score(**rows), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ct.EllipsoidScore(ct.LocalCovariance), "covariance must be"),
        (lambda: ct.EllipsoidScore(density="false"), "density must be True or False"),
        (lambda: ct.EllipsoidScore(memory_budget="1GB"), "memory_budget must be"),
        (lambda: ct.EllipsoidScore().fit(**noisy_rows(3, m=50_000)), r"at most 4096.*\[rows, targets\]"),
        (lambda: ct.EllipsoidScore().score([0], [0]), r"not fitted: call fit\(preds=, target=\)"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("score", [ct.EllipsoidScore(ct.LocalCovariance(5)), ct.CopulaScore()], ids=repr)
def test_empty_lists_are_an_empty_batch_and_sparse_rows_are_refused(score):
    rows = noisy_rows(30)
    score.fit(**rows)
    region = score.region([], 1.0, features=[])
    assert region.contains([]).shape == region.log_size().shape == score.score([], [], features=[]).shape == (0,)
    for name in ("preds", "target"):
        with pytest.raises(ValueError, match=f"{name} is sparse"):
            score.score(**rows | {name: rows[name].to_sparse()})
