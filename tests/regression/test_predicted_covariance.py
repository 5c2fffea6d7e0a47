import math

import pytest
import torch
from torch.distributions import MultivariateNormal

import conformal_torch as ct
from tests.regression.noisy_rows import assert_rows_are_independent, noisy_rows, on, part, predicted


def gaussian_rows(n, form="covariance", m=3, seed=0):
    """Rows drawn from the Gaussian that `features` describes in `form`, and that Gaussian."""
    generator = torch.Generator().manual_seed(seed)
    preds, noise, log_std = torch.randn(3, n, m, generator=generator, dtype=torch.float64)
    factor = log_std.exp().diag_embed()
    if form in ("covariance", "scale_tril"):
        factor = factor + 0.3 * factor @ torch.randn(n, m, m, generator=generator, dtype=torch.float64).tril(-1)
    features = {
        "covariance": factor @ factor.mT,
        "scale_tril": factor * torch.tensor([1, -1]).repeat(m)[:m],
        "std": log_std.exp(),
        "variance": (2 * log_std).exp(),
        "log_variance": 2 * log_std,
    }[form]
    rows = {"preds": preds, "target": preds + (factor @ noise[:, :, None])[:, :, 0], "features": features}
    return rows, MultivariateNormal(preds, scale_tril=factor)


@pytest.mark.parametrize("form", ["covariance", "scale_tril", "std", "variance", "log_variance"])
def test_each_form_gives_the_density_of_torch_in_any_batch(form):
    rows, law = gaussian_rows(500, form)
    score = ct.EllipsoidScore(ct.PredictedCovariance(form), density=True)
    torch.testing.assert_close(score.score(**rows), -law.log_prob(rows["target"]))
    assert torch.equal(score.score(**rows | {"features": rows["features"].flatten(1)}), score.score(**rows))
    assert score.score(**on(rows, "meta")).is_meta
    assert_rows_are_independent(score, rows)


def test_calibration_corrects_an_overconfident_model(tmp_path):
    (calibration, _), (test, _) = gaussian_rows(5000), gaussian_rows(5000, seed=1)
    for rows in (calibration, test):
        rows["features"] /= 100
    ct.ConformalPredictor(ct.EllipsoidScore(ct.PredictedCovariance())).calibrate(**calibration).save(tmp_path / "file")
    predictor = ct.load(tmp_path / "file")
    assert predictor.threshold(0.1) == pytest.approx(10 * math.sqrt(6.251), rel=0.03)  # χ² with 3 degrees of freedom.
    assert predicted(predictor, test).contains(test["target"]).double().mean() == pytest.approx(0.9, abs=0.02)


def test_one_target_gives_an_interval():
    lower, upper = ct.EllipsoidScore(ct.PredictedCovariance("variance")).region([1.0], 2.0, features=[9.0]).bounds()
    assert (lower.tolist(), upper.tolist()) == (pytest.approx([-5]), pytest.approx([7]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_singular_covariances_on_any_scale_give_finite_regions_of_the_right_width(dtype):
    scales = torch.logspace(-8, 8, 12, dtype=dtype)
    low_rank = torch.randn(50, 12, 2, generator=torch.Generator().manual_seed(0)).to(dtype) * scales[:, None]
    covariance = low_rank @ low_rank.mT
    region = ct.EllipsoidScore(ct.PredictedCovariance()).region(torch.zeros(50, 12), 1.0, features=covariance)
    assert region.log_size().isfinite().all()
    torch.testing.assert_close(
        region.bounds()[1], covariance.double().diagonal(dim1=1, dim2=2).sqrt(), rtol=0.02, atol=0
    )


def ensemble_rows(members, m, correlation, n=2000):
    """The mean and the float32 covariance of an ensemble whose members and truth share one law."""
    generator = torch.Generator().manual_seed(0)
    own, shared = (
        torch.randn(n, members + 1, m, generator=generator),
        torch.randn(n, members + 1, 1, generator=generator),
    )
    draws = (1 - correlation) ** 0.5 * own + correlation**0.5 * shared
    preds = draws[:, 1:].mean(dim=1)
    centred = draws[:, 1:] - preds[:, None]
    return {"preds": preds, "target": draws[:, 0], "features": centred.mT @ centred / (members - 1)}


@pytest.mark.parametrize(("members", "m"), [(2, 2), (3, 8), (5, 5), (5, 12)])
@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_a_small_ensemble_is_about_as_wide_as_its_diagonal(members, m, correlation):
    rows = ensemble_rows(members, m, correlation)
    diagonal = rows | {"features": rows["features"].diagonal(dim1=1, dim2=2)}
    full, plain = (
        predicted(ct.ConformalPredictor(ct.EllipsoidScore(ct.PredictedCovariance(form))).calibrate(**given), given)
        for form, given in (("covariance", rows), ("variance", diagonal))
    )
    assert full.radius[0] < 1.3 * plain.radius[0]
    torch.testing.assert_close(full.covariance.diagonal(dim1=1, dim2=2), diagonal["features"].double())
    assert_rows_are_independent(ct.EllipsoidScore(ct.PredictedCovariance()), part(rows, slice(40)))


def test_a_fit_shrinks_a_nearly_singular_ensemble_and_leaves_true_covariances_alone(tmp_path):
    rows = ensemble_rows(members=6, m=5, correlation=0.0, n=1000)
    fit, calibration = part(rows, slice(500)), part(rows, slice(500, None))
    unfitted, diagonal, fitted = (ct.EllipsoidScore(ct.PredictedCovariance(shrinkage=each)) for each in (None, 1, None))
    ct.ConformalPredictor(fitted.fit(**fit)).calibrate(**calibration).save(tmp_path / "file")
    unfitted, diagonal = (ct.ConformalPredictor(each).calibrate(**calibration) for each in (unfitted, diagonal))
    assert ct.load(tmp_path / "file").score.score(**fit).equal(fitted.score(**fit))
    assert ct.load(tmp_path / "file").threshold() < 1.1 * diagonal.threshold() < 0.3 * unfitted.threshold()

    true = torch.tensor([[1, 0.9999], [0.9999, 1]], dtype=torch.float64).expand(500, 2, 2)
    errors = fit["preds"][:, :2].double() @ torch.linalg.cholesky(true[0]).T
    fitted.fit(preds=torch.zeros(500, 2), target=errors, features=true)
    torch.testing.assert_close(fitted.region(torch.zeros(500, 2), 1.0, features=true).covariance, true)


@pytest.mark.parametrize(("shrinkage", "kept"), [(None, 1 / 3), (0.25, 0.75), (1, 0.0)])
def test_shrinkage_weakens_the_correlations(shrinkage, kept):
    score = ct.EllipsoidScore(ct.PredictedCovariance(shrinkage=shrinkage))
    found = score.region([[0.0, 0.0]], 1.0, features=[[[1.0, 2.0], [2.0, 4.0]]]).covariance
    assert found.flatten().tolist() == pytest.approx([1, 2 * kept, 2 * kept, 4])


def test_a_calibration_that_was_stored_before_shrinkage_has_none():
    assert ct.PredictedCovariance.from_state({"form": "covariance", "degrees_of_freedom": math.inf}).shrinkage == 0


@pytest.mark.parametrize(
    ("form", "features", "message"),
    [
        ("covariance", [1.0, 1.0], r"2 values a row.*shape \(1, 2, 2\)"),
        ("covariance", [[1.0, 0.0], [0.5, 1.0]], "not symmetric in 1 of 1 rows"),
        ("covariance", [[1.0, 2.0], [2.0, 1.0]], "not positive semi-definite"),
        ("covariance", [[1.0, 0.0], [0.0, 0.0]], "variance that is not positive"),
        ("scale_tril", [[1.0, 0.5], [0.5, 1.0]], "not lower triangular"),
        ("scale_tril", [[1.0, 0.0], [0.5, 0.0]], "zero on its diagonal"),
        ("variance", [1.0, -1.0], "not positive.*log_variance"),
        ("std", [1.0, 0.0], "not positive"),
        ("std", [1.0, math.nan], "NaN"),
        ("log_variance", [1.0, 1e4], "not positive and finite"),
    ],
)
def test_bad_covariances_are_named(form, features, message):
    with pytest.raises(ValueError, match=message):
        ct.EllipsoidScore(ct.PredictedCovariance(form)).score([[0.0, 0.0]], [[1.0, 1.0]], features=[features])


def test_misuse_is_named():
    with pytest.raises(ValueError, match="form must be one of"):
        ct.PredictedCovariance("precision")
    with pytest.raises(ValueError, match="shrinkage must be from 0 to 1"):
        ct.PredictedCovariance(shrinkage=2)
    with pytest.raises(ValueError, match="degrees_of_freedom"):
        ct.PredictedCovariance(degrees_of_freedom=0)
    with pytest.raises(ValueError, match="must be the predicted covariance"):
        ct.EllipsoidScore(ct.PredictedCovariance()).fit(**noisy_rows(10))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("form", ["covariance", "scale_tril", "log_variance"])
def test_gpu_agrees_with_the_cpu(form):
    rows, score = gaussian_rows(500, form)[0], ct.EllipsoidScore(ct.PredictedCovariance(form))
    torch.testing.assert_close(score.score(**on(rows, "cuda")), score.score(**rows).cuda())
    assert_rows_are_independent(score, on(rows, "cuda"))
