import copy
import math
import pickle

import pytest
import torch

import conformal_torch as ct
from conformal_torch.auto import regression
from conformal_torch.core.state import encode
from tests.regression.noisy_rows import (
    DEGENERATE,
    assert_rows_are_independent,
    degenerate_rows,
    noisy_rows,
    part,
    predicted,
    region_of,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def untrained(monkeypatch):
    """Networks stay at their start, for tests of what needs none."""
    monkeypatch.setattr(regression, "_TRIAL_STEPS", 0)
    monkeypatch.setattr(regression, "_FINAL_STEPS", 0)


def briefly_fitted(rows, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regression, "_TRIAL_STEPS", 20)
        patch.setattr(regression, "_FINAL_STEPS", 40)
        return ct.AutoScore("regression", **settings).fit(**rows)


def in_other_units(n, seed):
    """The feature that sets the noise is tiny, and one that says nothing is huge and has gaps."""
    rows = noisy_rows(n, m=2, seed=seed)
    rows["features"] = rows["features"] * torch.tensor([1e-6, 1e6, 1, 1]) + 5
    rows["features"][::7, 1] = math.nan
    return rows


@pytest.fixture(scope="module")
def learned():
    return briefly_fitted(in_other_units(600, 0))


def width(score, rows):
    region = region_of(score, rows, score.score(**rows).quantile(0.9))
    return math.exp(region.log_size().mean() / region.center.shape[1])


def errors(values):
    return {"preds": torch.zeros_like(values), "target": values, "features": None}


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def test_it_follows_features_in_any_units_and_covers(learned):
    calibration, test = in_other_units(2000, 1), in_other_units(2000, 2)
    regions = predicted(ct.ConformalPredictor(learned).calibrate(**calibration), test)
    assert regions.contains(test["target"]).double().mean() == pytest.approx(0.9, abs=0.025)
    assert width(learned, test) < 0.85 * width(ct.EllipsoidScore().fit(**in_other_units(600, 0)), test)
    assert learned.comparison[learned.choice] == pytest.approx(width(learned, test), rel=0.2)
    assert f"chose {learned.choice}" in learned.fit_summary() and learned.bias is None
    assert_rows_are_independent(learned, part(test, slice(40)))


def test_a_file_gives_the_same_and_holds_no_rows(learned, tmp_path):
    rows = in_other_units(50, 1)
    ct.ConformalPredictor(learned).calibrate(**rows).save(tmp_path / "file")
    for twin in (ct.load(tmp_path / "file").score, pickle.loads(pickle.dumps(learned)), copy.copy(learned).to("cpu")):
        assert torch.equal(twin.score(**rows), learned.score(**rows))
        assert (twin.comparison, twin.needs_features) == (learned.comparison, True)
    stored = torch.cat([each.flatten() for each in encode(learned).tensors.values()])
    assert torch.isin(in_other_units(600, 0)["features"], stored).sum() <= 3 * 4  # Each one's ends and median.


def test_missing_or_other_features_are_named(learned):
    rows = in_other_units(8, 1)
    with pytest.raises(ValueError, match="pass features="):
        learned.score(rows["preds"], rows["target"])
    with pytest.raises(ValueError, match="fitted on 4 features"):
        learned.score(**rows | {"features": rows["features"][:, :3]})
    assert learned.score(**part(rows, slice(0))).shape == (0,)


def test_without_features_it_learns_from_the_predictions():
    preds, noise = normal(2, 1500).unbind()
    target = preds + noise * preds.exp()
    score = briefly_fitted({"preds": preds[:500], "target": target[:500]})
    test = {"preds": preds[500:], "target": target[500:], "features": None}
    assert score.needs_features is False
    assert width(score, test) < 0.7 * width(ct.EllipsoidScore().fit(preds=preds[:500], target=target[:500]), test)
    assert region_of(score, test, 1.0).bounds()[0].shape == (1000,)


def test_the_least_mean_size_is_an_option():
    test = noisy_rows(2000, seed=1)
    typical, mean = (
        region_of(score, test, score.score(**test).quantile(0.9)).log_size()
        for score in (briefly_fitted(noisy_rows(400), objective=each) for each in ("mean_log_size", "mean_size"))
    )
    assert mean.exp().mean() < typical.exp().mean() and typical.mean() < mean.mean()


def test_the_shape_follows_the_errors(untrained):
    uniform = torch.rand(300, 6, generator=torch.Generator().manual_seed(0)) - 0.5
    assert ct.AutoScore("regression").fit(**errors(uniform)).choice == "box"
    score = ct.AutoScore("regression").fit(**errors(normal(300, 6) + 3 * normal(300, 1)) | {"features": uniform})
    assert (score.choice, score.needs_features) == ("ellipsoid", False)


def test_a_bias_is_corrected_also_where_one_target_is_the_sum_of_others(untrained):
    parts = normal(1000, 2).exp()
    values = torch.cat([parts, parts.sum(dim=1, keepdim=True)], dim=1)
    biased = errors(values + torch.tensor([20.0, 0, 20]))
    score = ct.AutoScore("regression").fit(**biased)
    assert score.bias[0] == pytest.approx(20 + math.exp(0.5), abs=0.2) and "bias" in score.fit_summary()
    assert width(score, biased) < 1.1 * width(
        ct.EllipsoidScore().fit(**errors(values)), errors(values - values.mean(0))
    )


def test_a_bias_that_the_latest_rows_no_longer_have_is_not_corrected(untrained):
    values = normal(1000, 3)
    ended, lasting = values + 3 * (torch.arange(1000)[:, None] < 900), values + 3
    score = ct.AutoScore("regression").fit(**errors(ended))
    assert score.bias is None and "shifted-ellipsoid" not in score.comparison
    assert ct.AutoScore("regression").fit(**errors(lasting)).bias == pytest.approx([3, 3, 3], abs=0.1)


def test_what_only_neighbours_in_time_give_away_does_not_count():
    features, target = normal(30, 10).repeat_interleave(20, dim=0).split(8, dim=1)
    rows = errors(target + 0.1 * normal(600, 2)) | {"features": features}
    order = torch.randperm(600, generator=torch.Generator().manual_seed(0))
    in_order, shuffled = (briefly_fitted(each).comparison for each in (rows, part(rows, order)))
    assert shuffled["shifted-ellipsoid"] < 0.6 * shuffled["ellipsoid"]
    assert in_order["shifted-ellipsoid"] > 0.8 * in_order["ellipsoid"]


def test_too_few_rows_give_the_plain_default_and_say_so():
    rows = noisy_rows(59)
    with pytest.warns(ct.ConformalWarning, match="needs 60 fitting rows.*plain ellipsoid"):
        score = ct.AutoScore("regression").fit(**rows)
    assert score.comparison == {}
    assert torch.equal(score.score(rows["preds"], rows["target"]), ct.EllipsoidScore().fit(**rows).score(**rows))


@pytest.mark.parametrize("kind", [*DEGENERATE, "exact"])
def test_degenerate_rows_give_valid_regions(kind, untrained):
    fit, calibration, test = (degenerate_rows(kind, n, seed) for seed, n in enumerate((60, 500, 500)))
    for rows in (fit, calibration, test) if kind == "exact" else ():
        rows["target"] = rows["preds"]
    regions = predicted(ct.ConformalPredictor(ct.AutoScore("regression").fit(**fit)).calibrate(**calibration), test)
    assert regions.contains(test["target"]).double().mean() > 0.85 and regions.bounds()[1].isfinite().all()


def test_limits_missing_targets_and_placeholders_are_passed_on(untrained):
    rows = noisy_rows(100)
    rows["target"] = rows["target"].abs()
    clean = ct.AutoScore("regression").fit(**part(rows, slice(2, None)))
    rows["target"][0, 0], rows["target"][1, 1] = math.nan, 9999
    score = ct.AutoScore("regression", lower_limit=0, drop_missing=True).fit(**rows)
    assert score.comparison == clean.comparison and score.score(**rows)[0].isnan()
    assert region_of(score, rows, 50.0).bounds()[0].min() == 0
    with pytest.raises(ValueError, match="outside its limits"):
        ct.AutoScore("regression", upper_limit=100, drop_missing=True).fit(**rows)


def test_the_default_device_and_inference_mode_change_nothing(untrained):
    rows = in_other_units(60, 0)
    rows["target"] += 3
    expected = ct.AutoScore("regression").fit(**rows).score(**rows)
    with torch.device("meta"), torch.inference_mode():
        assert torch.equal(ct.AutoScore("regression").fit(**rows).score(**rows), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ct.AutoScore("classification"), "task must be"),
        (lambda: ct.AutoScore("regression", objective="median"), "objective must be"),
        (lambda: ct.AutoScore("regression", inputs="logits"), "inputs is for labels"),
        (lambda: ct.AutoScore("labels", lower_limit=0), "lower_limit is for regression"),
        (lambda: ct.AutoScore("regression").score([1.0], [1.0]), "not fitted"),
        (lambda: ct.AutoScore("regression").fit(target=[1.0, 2.0]), "pass preds="),
        (lambda: ct.AutoScore("regression").fit(preds=[1, 2], target=[1, 2], features=[1]), "features has shape"),
        (lambda: ct.AutoScore("regression").fit(preds=[1, 2], target=[1, 2], features=[1, math.inf]), "is infinite"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
