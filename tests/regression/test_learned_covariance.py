import math

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_t

import conformal_torch as ct
from tests.regression.noisy_rows import (
    DEGENERATE,
    assert_rows_are_independent,
    degenerate_rows,
    noisy_rows,
    on,
    predicted,
    region_of,
)


def learned(density=False, **settings):
    return ct.EllipsoidScore(ct.LearnedCovariance(**{"max_steps": 60} | settings), density=density)


def turning_rows(n, seed):
    """The targets' correlation is ±0.9 by the first feature's sign, and the second feature biases both."""
    generator = torch.Generator().manual_seed(seed)
    features, (first, second) = 2 * torch.rand(n, 2, generator=generator) - 1, torch.randn(2, n, generator=generator)
    noise = torch.stack([first, 0.9 * features[:, 0].sign() * first + 0.19**0.5 * second], dim=1)
    return {"preds": torch.zeros(n, 2), "target": noise + 2 * features[:, 1:], "features": features}


@pytest.fixture(scope="module", params=[False, True], ids=["centred", "shifted"])
def score(request):
    return learned(density=True, shift=request.param).fit(**noisy_rows(500, m=5))


@pytest.mark.parametrize(("n", "settings"), [(200, {"max_steps": 0}), (10, {})])
def test_it_starts_from_the_global_covariance(n, settings):
    fitting, rows = noisy_rows(n), noisy_rows(20, seed=1)
    expected = ct.EllipsoidScore().fit(**fitting).score(**rows)
    torch.testing.assert_close(learned(**settings).fit(**fitting).score(**rows), expected)


def test_it_comes_near_the_true_ellipses():
    score = ct.EllipsoidScore(ct.LearnedCovariance(shift=True)).fit(**turning_rows(4000, 0))
    test = turning_rows(3000, 2)
    region = predicted(ct.ConformalPredictor(score).calibrate(**turning_rows(3000, 1)), test)
    best = math.pi * -2 * math.log(0.1) * 0.19**0.5
    assert region.log_size().exp().mean() == pytest.approx(best, rel=0.15)
    assert region.contains(test["target"]).double().mean() == pytest.approx(0.9, abs=0.025)
    assert (region.center - 2 * test["features"][:, 1:]).abs().mean() < 0.15
    assert (region.covariance[:, 0, 1].sign() == test["features"][:, 0].sign()).double().mean() > 0.95


def test_density_score_is_the_student_t_law_that_training_minimises(score):
    rows, covariance = noisy_rows(10, m=5, seed=1), score.covariance
    region, found = region_of(score, rows, 10.0), score.score(**rows)
    laws = [multivariate_t(*pair, df=4) for pair in zip(region.center.numpy(), region.covariance.numpy(), strict=True)]
    np.testing.assert_allclose(found, [-law.logpdf(y) for law, y in zip(laws, rows["target"].numpy(), strict=True)])
    outputs = covariance._network(torch.cat([rows["features"], rows["preds"]], dim=1))
    whitened = (rows["target"] - rows["preds"]) @ covariance._global_factor.inverse().T
    losses = torch.stack([covariance._loss(outputs[[row]], whitened[[row]]) for row in range(10)])
    assert (found - losses).std() < 1e-10
    assert covariance.shift or torch.equal(region.center, rows["preds"])


def test_rows_do_not_depend_on_their_batch(score):
    assert_rows_are_independent(score, noisy_rows(3001, m=5, seed=1))


def test_membership_flips_exactly_at_the_score(score):
    rows = noisy_rows(300, m=5, seed=1)
    found, candidates = score.score(**rows), rows["target"][:, None].expand(-1, 2, -1)
    assert region_of(score, rows, found).contains(candidates).all()
    assert not region_of(score, rows, found.nextafter(found - 1)).contains(candidates).any()


def test_saved_score_gives_the_same_scores(score, tmp_path):
    rows = noisy_rows(50, m=5, seed=1)
    ct.ConformalPredictor(score).calibrate(**rows).save(tmp_path / "learned.safetensors")
    loaded = ct.load(tmp_path / "learned.safetensors").score
    assert repr(loaded.covariance) == repr(score.covariance)
    assert torch.equal(loaded.score(**rows), score.score(**rows))
    with pytest.raises(ValueError, match="fitted on 4 features"):
        loaded.score(**rows | {"features": rows["preds"]})


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_it_fits_where_a_validation_loop_calls_it(score, context):
    with context():
        rows = noisy_rows(500, m=5)
        found = learned(density=True, shift=score.covariance.shift).fit(**rows).score(**rows)
    assert torch.equal(found, score.score(**rows))


def test_a_fit_that_diverges_raises_and_stores_nothing():
    score = learned(learning_rate=1e30)
    with pytest.raises(ValueError, match="diverged"):
        score.fit(**noisy_rows(100))
    assert not score.is_fitted


@pytest.mark.parametrize("density", [False, True])
@pytest.mark.parametrize("kind", DEGENERATE)
def test_degenerate_rows_give_finite_valid_regions(kind, density):
    fitting, calibration, test = (degenerate_rows(kind, n, seed) for seed, n in enumerate([100, 2000, 2000]))
    region = predicted(ct.ConformalPredictor(learned(density).fit(**fitting)).calibrate(**calibration), test)
    assert region.log_size()[~region.empty].isfinite().all()
    assert region.contains(test["target"]).double().mean() > 0.87


@pytest.mark.parametrize(("n", "m"), [(25, 30), (25, 40), (100, 1)])
def test_any_number_of_targets(n, m):
    score = learned(max_steps=20).fit(**noisy_rows(n, m))
    predictor = ct.ConformalPredictor(score).calibrate(**noisy_rows(30, m, seed=1))
    assert predicted(predictor, noisy_rows(5, m, seed=2)).log_size().isfinite().all()


@pytest.mark.parametrize(
    "settings", [{"hidden": 0}, {"degrees_of_freedom": 0}, {"max_steps": 1.5}, {"learning_rate": -1}, {"seed": None}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ct.LearnedCovariance(**settings)


def test_work_stays_on_the_device_of_the_inputs(score):
    assert score.score(**on(noisy_rows(5, m=5), "meta")).is_meta


@pytest.mark.parametrize(("name", "most"), [("bias_correction", 1.0), ("rf1", 0.05), ("scm20d", 0.05)])
def test_density_ellipsoids_beat_local_ones_on_real_data(real_data, name, most):
    arrays = np.load(real_data / "residuals" / f"{name}.npz")
    fitting, calibration, test = (
        {kind: arrays[f"{rows}_{kind}"] for kind in ("preds", "target", "features")}
        for rows in ("fit", "calibration", "test")
    )
    local, dense = (
        predicted(ct.ConformalPredictor(score.fit(**fitting)).calibrate(**calibration), test)
        for score in (ct.EllipsoidScore(ct.LocalCovariance()), ct.EllipsoidScore(ct.LearnedCovariance(), density=True))
    )
    assert dense.log_size().exp().mean() <= most * local.log_size().exp().mean()
    assert dense.contains(test["target"]).double().mean() > 0.86


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_gpu_agrees_with_the_cpu(score):
    rows = noisy_rows(3001, m=5, seed=1)
    there, state = on(rows, "cuda"), torch.cuda.get_rng_state()
    with torch.inference_mode(), torch.autocast("cuda"):
        found = score.score(**there)
        fitted_there = learned(density=True, shift=score.covariance.shift).fit(**on(noisy_rows(500, m=5), "cuda"))
    torch.testing.assert_close(found, score.score(**rows).cuda())
    torch.testing.assert_close(fitted_there.score(**there), found, atol=1e-3, rtol=1e-3)
    assert_rows_are_independent(score, there)
    assert torch.equal(torch.cuda.get_rng_state(), state)
