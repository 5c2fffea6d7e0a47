import math

import pytest
import torch

import conformal_torch as ct
from tests.regression.noisy_rows import noisy_rows, part, region_of

SCORES = {
    "global": ct.EllipsoidScore,
    "local": lambda **limits: ct.EllipsoidScore(ct.LocalCovariance(20), **limits),
    "box": ct.CopulaScore,
}
WEIGHTS = torch.tensor([[1.0, 1.0], [1.0, -1.0], [0.0, -3.0]], dtype=torch.float64)
each_score = pytest.mark.parametrize("name", SCORES)


def regions(name, threshold=0.9):
    return region_of(SCORES[name]().fit(**noisy_rows(200, m=2)), noisy_rows(6, m=2, seed=1), threshold)


def grid_in(region, steps=201):
    """A grid over each region's bounds, `[B, K, 2]`, and which of its points the region holds."""
    lower, upper = region.bounds()
    line = torch.linspace(1e-9, 1 - 1e-9, steps, dtype=torch.float64)
    points = lower[:, None] + torch.cartesian_prod(line, line) * (upper - lower)[:, None]
    return points, region.contains(points)


def positive_rows(n, seed=0):
    rows = noisy_rows(n, m=2, seed=seed)
    return rows | {"target": rows["target"].clamp(min=0), "preds": rows["preds"].clamp(min=-0.2)}


@each_score
def test_a_projection_is_the_range_of_the_sum_over_the_region(name):
    region = regions(name)
    points, inside = grid_in(region)
    sums = points @ WEIGHTS.T
    least, most = sums.masked_fill(~inside[..., None], 1e9).amin(1), sums.masked_fill(~inside[..., None], -1e9).amax(1)
    lower, upper = region.project(WEIGHTS)
    assert (lower <= least).all()
    assert (most <= upper).all()
    torch.testing.assert_close(most - least, upper - lower, rtol=0.02, atol=0)
    assert torch.equal(region.project(WEIGHTS[1])[0], lower[:, 1])
    assert torch.equal(region[2].project(WEIGHTS)[0], lower[2:3])
    own = torch.arange(1.0, 7.0)[:, None, None] * WEIGHTS
    torch.testing.assert_close(region.project(own)[1], torch.arange(1.0, 7.0)[:, None] * upper)


@each_score
def test_zero_weights_and_empty_or_endless_regions(name):
    region = regions(name, torch.tensor([0.9, math.inf, -1.0] * 2))[:3]
    assert [end.tolist() for end in region.project([0, 0])] == [[0, 0, math.inf], [0, 0, -math.inf]]
    assert [end[1:].tolist() for end in region.project([0, 1])] == [[-math.inf, math.inf], [math.inf, -math.inf]]
    assert region[:0].project(WEIGHTS)[0].shape == (0, 3)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1.0], r"must be \(2,\)"), (torch.ones(5, 1, 2), r"\(6, K, 2\)"), ([1, math.nan], "finite")],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=message):
        regions("global").project(weights)


@each_score
def test_limits_clip_the_bounds_and_cost_no_coverage(name, tmp_path):
    fit, calibration, test = (positive_rows(300, seed) for seed in range(3))
    free, limited = (
        ct.ConformalPredictor(SCORES[name](**limits).fit(**fit)).calibrate(**calibration)
        for limits in ({}, {"lower_limit": 0, "upper_limit": [math.inf, 50]})
    )
    limited.save(tmp_path / "file", store_rows=limited.score.stores_rows)
    assert limited.score.stores_rows == (name == "local")
    whole, clipped = (
        each.predict(test["preds"], features=test["features"]) for each in (free, ct.load(tmp_path / "file"))
    )
    some = ~clipped.empty
    assert (whole.bounds()[0] < 0).any()
    assert torch.equal(clipped.bounds()[0][some], whole.bounds()[0].clamp(min=0)[some])
    assert torch.equal(clipped.bounds()[0], whole.clip(0).bounds()[0])
    assert torch.equal(clipped.contains(test["target"]), whole.contains(test["target"]))
    assert not clipped.contains(torch.full((300, 2), -1e-9)).any()
    lower, upper = clipped.project([1, 1])
    total, covered = test["target"].sum(dim=1), clipped.contains(test["target"])
    assert (lower >= 0).all()
    assert ((lower <= total) & (total <= upper))[covered].all()


@each_score
def test_a_region_beyond_a_limit_is_empty_unless_that_is_forbidden(name):
    predictor = ct.ConformalPredictor(SCORES[name](lower_limit=0).fit(**positive_rows(100)))
    predictor.calibrate(**positive_rows(100, 1))
    far = {"preds": [[-100.0, 1.0]], "features": torch.zeros(1, 4)}
    assert predictor.predict(**far).empty.all()
    assert predictor.predict(**far).bounds()[0].isposinf().all()
    assert predictor.predict(**far, non_empty=True).contains([[0.0, 1.0]]).all()


@each_score
def test_a_target_beyond_a_limit_is_refused(name):
    rows = positive_rows(50)
    rows["target"][40, 1] = -0.5
    with pytest.raises(ValueError, match=r"outside its limits.*first in row 40"):
        SCORES[name](lower_limit=0).fit(**rows)
    with pytest.raises(ValueError, match=r"outside its limits.*first in row 10"):
        ct.ConformalPredictor(SCORES[name](lower_limit=0).fit(**part(rows, slice(30)))).calibrate(
            **part(rows, slice(30, 50))
        )


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ((1, 0), "below"),
        ((math.nan,), "one number"),
        (([0, 0, 0],), "3 values"),
        (([0, 0], [1, 1, 1]), "but upper_limit"),
    ],
)
def test_bad_limits_are_named(limits, message):
    with pytest.raises(ValueError, match=message):
        regions("box").clip(*limits)


@each_score
def test_the_size_of_a_clipped_region_is_exact_or_a_stated_bound(name):
    whole = regions(name)
    limit = float(whole.center[:, 0].median())
    clipped = whole.clip([limit, -math.inf])
    points, _ = grid_in(whole)
    lower, upper = whole.bounds()
    volume, size = clipped.contains(points).double().mean(dim=1) * (upper - lower).prod(dim=1), clipped.size()
    torch.testing.assert_close(size.log_size.exp()[size.exact], volume[size.exact], rtol=0.03, atol=0.02)
    assert (size.log_size.exp() >= 0.97 * volume - 0.02).all()
    cut = (lower[:, 0] < limit) & (limit <= upper[:, 0])
    assert cut.any() and torch.equal(size.standard_error.isinf(), cut & (name != "box"))


def test_a_float32_target_at_its_limit_is_within_it():
    target = torch.rand(50, generator=torch.Generator().manual_seed(0)).clamp(0.3, 0.6)
    score = ct.EllipsoidScore(lower_limit=0.3, upper_limit=0.6).fit(preds=torch.zeros(50), target=target)
    assert score.region(torch.zeros(50), math.inf).contains(target).all()


def test_a_score_without_limits_stores_none():
    # The callback knows a checkpoint's score by a digest of this state.
    assert list(ct.EllipsoidScore().state()) == ["covariance", "density", "drop_missing", "memory_budget"]
    assert list(ct.CopulaScore().state()["settings"]) == [
        "normalized",
        "offset",
        "seed",
        "drop_missing",
        "memory_budget",
    ]
