"""Ellipsoids on CUDA against the C++."""

import math

import pytest
import torch

import conformal_torch as ct
from conformal_torch.regression import kernels
from tests.regression.hard_points import KINDS, hard_points, nearest_by_sorting
from tests.regression.noisy_rows import DEGENERATE, degenerate_rows, noisy_rows, on, predicted, region_of

pytestmark = pytest.mark.gpu


def local_score(m=3, **options):
    return ct.EllipsoidScore(ct.LocalCovariance(40), **options).fit(**noisy_rows(300, m))


def candidates_for(region, count, dtype=torch.float64):
    noise = torch.randn(len(region), count, region.center.shape[1], generator=torch.Generator().manual_seed(0))
    return (region.center.cpu()[:, None] + 0.6 * noise).to(dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "d", "k"), [(1, 1, 1), (70, 3, 70), (3001, 17, 150)])
def test_neighbors_are_exact(kind, n, d, k):
    points, queries = hard_points(kind, n, d, 0), hard_points(kind, 45, d, 1)
    found = kernels.neighbor_search(points.cuda(), k)(queries.cuda(), k)
    assert torch.equal(found.cpu(), nearest_by_sorting(points, queries, k))


@pytest.mark.parametrize("m", [1, 2, 3, 16, 33, 65])
def test_scores_and_regions_match_the_cpus(m):
    score, rows = local_score(m), noisy_rows(201, m, seed=1)
    close = {"rtol": 1e-10, "atol": 1e-12, "check_device": False}
    torch.testing.assert_close(score.score(**on(rows, "cuda")), score.score(**rows), **close)
    threshold = score.score(**rows | {"target": candidates_for(region_of(score, rows, 1.0), 1)[:, 0]}).mean()
    here, there = region_of(score, rows, threshold), region_of(score, on(rows, "cuda"), threshold)
    torch.testing.assert_close(there.factor, here.factor, **close)
    for result in (ct.Ellipsoids.log_size, ct.Ellipsoids.bounds, lambda region: region.axes()[0]):
        torch.testing.assert_close(result(there), result(here), **close)
    for count, dtype in ((1, torch.float64), (5, torch.float32), (37, torch.float64), (1100, torch.float32)):
        candidates = candidates_for(here, count, dtype)
        inside = here.contains(candidates)
        assert 0 < inside.sum() < inside.numel()
        assert torch.equal(there.contains(candidates.cuda()).cpu(), inside)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize("covariance", [None, ct.LocalCovariance(40)], ids=["global", "local"])
def test_candidates_may_have_any_dtype_and_layout(covariance, dtype):
    score, rows = ct.EllipsoidScore(covariance).fit(**noisy_rows(300, 4)), noisy_rows(50, 4, seed=1)
    here, there = region_of(score, rows, 2.0), region_of(score, on(rows, "cuda"), 2.0)
    candidates = candidates_for(here, 130, dtype)
    unaligned = torch.cat([candidates.new_zeros(1), candidates.flatten()]).cuda()[1:].view_as(candidates)
    expected = here.contains(candidates)
    assert torch.equal(there.contains(unaligned).cpu(), expected)
    assert torch.equal(there.contains(candidates).cpu(), expected)
    assert torch.equal(there.contains(candidates.cuda()[:, ::2]).cpu(), expected[:, ::2])
    assert torch.equal(there[10:20].contains(candidates.cuda()[10:20]).cpu(), expected[10:20])
    assert there.contains(candidates.cuda()[:, :0]).shape == (50, 0)


@pytest.mark.parametrize("scale", [1e-155, 1.0, 1e100])
def test_the_boundary_is_inside_and_the_next_float_is_not(scale):
    score, rows = local_score(), on(noisy_rows(20_000, seed=1), "cuda")
    rows |= {"preds": 0 * rows["preds"], "target": scale * rows["target"]}
    scores = score.score(**rows)
    assert region_of(score, rows, scores).contains(rows["target"]).all()
    assert not region_of(score, rows, scores.nextafter(0 * scores)).contains(rows["target"]).any()


@pytest.mark.parametrize(("threshold", "inside"), [(-math.inf, 0), (-1.0, 0), (-0.0, 1), (0.0, 1), (math.inf, 3)])
def test_extreme_thresholds(threshold, inside):
    rows = on(noisy_rows(10, seed=1), "cuda")
    candidates = torch.stack([rows["preds"], rows["target"], 1e140 * rows["target"]], dim=1)
    assert region_of(local_score(), rows, threshold).contains(candidates).sum(dim=1).tolist() == [inside] * 10


@pytest.mark.parametrize(("value", "message"), [(math.nan, "missing"), (math.inf, "infinite"), (1e151, "exceeds")])
def test_a_bad_candidate_is_refused(value, message):
    region = region_of(local_score(), on(noisy_rows(10, seed=1), "cuda"), 2.0)
    candidates = candidates_for(region, 200).cuda()
    candidates[9, 199, 2] = value
    with pytest.raises(ValueError, match=f"{message}.* in 1 of 10 rows, first in row 9"):
        region.contains(candidates)


@pytest.mark.parametrize("kind", DEGENERATE)
@pytest.mark.parametrize("covariance", [None, ct.LocalCovariance(2, 1.0), ct.LocalCovariance("auto")], ids=repr)
def test_degenerate_rows_give_finite_valid_regions(kind, covariance):
    fitting, calibration, new = (on(degenerate_rows(kind, 1000, seed), "cuda") for seed in range(3))
    region = predicted(
        ct.ConformalPredictor(ct.EllipsoidScore(covariance).fit(**fitting)).calibrate(**calibration), new
    )
    assert region.log_size().isfinite().all()
    assert region.contains(new["target"]).double().mean() > 0.86


@pytest.mark.parametrize("m", [3, 33])
def test_no_chunk_waits_for_the_device(m):
    score, rows = local_score(m, memory_budget=1 << 20).to("cuda"), on(noisy_rows(500, m, seed=1), "cuda")
    expected = region_of(score, rows, 2.0)
    expected._holds(rows["target"][:, None])  # The first use of a kernel waits for its check.
    torch.cuda.set_sync_debug_mode("error")
    try:
        chunks = list(score._chunks(rows["preds"], rows["features"]))
        expected._holds(rows["target"][:, None]), expected.log_size(), expected.bounds()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(chunks) > 1
    assert torch.equal(torch.cat([factor for _, _, factor in chunks]), expected.factor)


@pytest.mark.parametrize(("m", "k"), [(4, 100), (4, 10_000), (33, 1000), (65, 1000)])
def test_working_memory_stays_within_the_budget(m, k):
    budget = 32 << 20
    score = ct.EllipsoidScore(ct.LocalCovariance(k), memory_budget=budget).fit(**on(noisy_rows(200_000, m), "cuda"))
    rows = on(noisy_rows(300, m, seed=1), "cuda")
    score.score(**rows)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    score.score(**rows)
    assert torch.cuda.max_memory_allocated() - before <= budget
