import math

import pytest
import torch
from scipy import stats

import conformal_torch as ct
from tests.regression.noisy_rows import degenerate_rows, noisy_rows, part, region_of

SCORES = {
    "global": ct.EllipsoidScore(),
    "local": ct.EllipsoidScore(ct.LocalCovariance(20)),
    "local density": ct.EllipsoidScore(ct.LocalCovariance(20), density=True),
    "small budget": ct.EllipsoidScore(ct.LocalCovariance(20), memory_budget=3000),
}


@pytest.fixture(scope="module", params=SCORES)
def score(request):
    return SCORES[request.param].fit(**noisy_rows(200))


def with_covariance(covariance, **options):
    """A score whose fitting residuals have this sample covariance."""
    m = len(covariance)
    spokes = torch.linalg.cholesky(torch.tensor(covariance, dtype=torch.float64)).T * math.sqrt(m - 0.5)
    return ct.EllipsoidScore(**options).fit(preds=torch.zeros(2 * m, m), target=torch.cat([spokes, -spokes]))


def assert_near(found, expected):
    torch.testing.assert_close(found, torch.as_tensor(expected, dtype=torch.float64), rtol=1e-9, atol=1e-12)


def test_a_tilted_ellipse_matches_its_closed_form():
    region = with_covariance([[5, 4], [4, 5]]).region([[10, 20]], threshold=2)  # The eigenvalues are 9 and 1.
    assert_near(region.center, [[10, 20]])
    assert_near(region.covariance, [[[5, 4], [4, 5]]])
    assert_near(region.radius, [2])
    assert_near(region.log_size(), [math.log(math.pi * 6 * 2)])
    assert_near(torch.cat(region.bounds()), [[10 - 20**0.5, 20 - 20**0.5], [10 + 20**0.5, 20 + 20**0.5]])
    lengths, directions = region.axes()
    assert_near(lengths, [[6, 2]])
    assert_near(directions * directions[:, :1].sign() * 2**0.5, [[[1, 1], [1, -1]]])
    assert region.contains([[[14.2, 24.2], [14.3, 24.3], [11.4, 18.6], [11.5, 18.5]]]).tolist() == [[1, 0, 1, 0]]


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_log_volume_is_right_where_the_determinant_would_overflow(scale):
    region = with_covariance((scale**2 * torch.eye(100, dtype=torch.float64)).tolist()).region(torch.zeros(1, 100), 3)
    assert_near(region.log_size(), [math.log(math.pi**50 / math.factorial(50)) + 100 * math.log(3 * scale)])


def test_the_density_score_is_the_negative_log_density():
    covariance, points = [[5, 4], [4, 5]], noisy_rows(20, m=2)["target"]
    score = with_covariance(covariance, density=True)
    assert_near(score.score(0 * points, points), -stats.multivariate_normal(cov=covariance).logpdf(points))
    at_center = math.log(2 * math.pi * 3)
    region = score.region(torch.zeros(2, 2), [at_center + 2, at_center - 0.01])
    assert_near(region.radius, [2, 0])
    assert region.empty.tolist() == [False, True]
    assert region.contains(torch.zeros(2, 2)).tolist() == [True, False]
    assert region.log_size()[1] == -math.inf
    assert [side[1].tolist() for side in region.bounds()] == [[math.inf] * 2, [-math.inf] * 2]


def test_one_target_gives_the_usual_interval():
    score = ct.EllipsoidScore().fit(preds=[0, 0, 0], target=[-3, 0, 3])
    predictor = ct.ConformalPredictor(score).calibrate(torch.zeros(19), torch.arange(1, 20))
    region = predictor.predict([100, 200], alpha=0.1)
    assert_near(torch.stack(region.bounds()), [[82, 182], [118, 218]])
    assert_near(region.log_size().exp(), [36, 36])
    assert region.contains([118, 218.01]).tolist() == [True, False]


def test_many_candidates_get_the_answers_of_their_scores(score):
    rows = noisy_rows(30, seed=1)
    candidates = rows["preds"][:, None] + torch.randn(30, 21, 3, generator=torch.Generator().manual_seed(0))
    scores = torch.stack([score.score(**rows | {"target": each}) for each in candidates.unbind(dim=1)], dim=1)
    thresholds = scores.median(dim=1).values
    assert torch.equal(region_of(score, rows, thresholds).contains(candidates), scores <= thresholds[:, None])


def test_the_axes_end_on_the_boundary_and_the_box_touches_it(score):
    rows = noisy_rows(30, seed=1)
    region = region_of(score, rows, 6.0)
    lengths, directions = region.axes()
    deviations = region.covariance.diagonal(dim1=1, dim2=2).sqrt()
    farthest = region.center[:, None] + region.radius[:, None, None] * region.covariance / deviations[:, :, None]
    for point in torch.cat([region.center[:, None] + (directions * lengths[:, None]).mT, farthest], dim=1).unbind(1):
        assert_near(score.score(**rows | {"target": point}), region.threshold)
    assert_near(region.bounds()[1], farthest.diagonal(dim1=1, dim2=2))
    assert_near(region.log_size(), (4 / 3 * math.pi * lengths.prod(dim=1)).log())


def test_short_axes_survive_beside_axes_that_are_1e16_times_as_long():
    rows = degenerate_rows("scales", 200, 0)
    region = region_of(ct.EllipsoidScore().fit(**rows), part(rows, slice(1)), 2.0)
    assert_near((4 / 3 * math.pi * region.axes()[0].prod(dim=1)).log(), region.log_size())


def test_an_infinite_threshold_gives_the_whole_space(score):
    rows = noisy_rows(5, seed=1)
    region = region_of(score, rows, math.inf)
    assert region.contains(1e149 * rows["target"]).all()
    assert all((values == math.inf).all() for values in (region.log_size(), -region.bounds()[0], region.bounds()[1]))


@pytest.mark.parametrize("index", [3, slice(2, 9), [4, 0, 4], slice(0)])
def test_indexing_gives_the_regions_of_those_rows(score, index):
    rows = noisy_rows(12, seed=1)
    chosen = part(rows, [index] if isinstance(index, int) else index)
    found, expected = region_of(score, rows, 4.0)[index], region_of(score, chosen, 4.0)
    for result in (ct.Ellipsoids.log_size, ct.Ellipsoids.bounds, ct.Ellipsoids.axes, lambda region: region.covariance):
        torch.testing.assert_close(result(found), result(expected), rtol=0, atol=0)
    assert torch.equal(found.contains(chosen["target"]), expected.contains(chosen["target"]))
