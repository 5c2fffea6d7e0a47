import math

import pytest
import torch

import conformal_torch as ct
from tests.regression.noisy_rows import degenerate_rows, noisy_rows, part, region_of


@pytest.fixture(scope="module", params=["SEC", "NEC", "tied residuals"])
def score(request):
    rows = degenerate_rows("whole numbers", 60, 0) if request.param == "tied residuals" else noisy_rows(60)
    return ct.CopulaScore(normalized=request.param == "NEC").fit(**rows)


def scores_of(score, rows, candidates):
    return torch.stack([score.score(**rows | {"target": each}) for each in candidates.unbind(dim=1)], dim=1)


@pytest.mark.parametrize("rows", [noisy_rows(500, seed=1), noisy_rows(60), degenerate_rows("whole numbers", 500, 1)])
def test_membership_flips_exactly_at_the_score(score, rows):
    found, target = score.score(**rows), rows["target"]
    boxes = region_of(score, rows, found)
    lower, upper = boxes.bounds()
    assert boxes.contains(target).all()
    assert ((lower <= target) & (target <= upper)).all()
    assert not region_of(score, rows, found.nextafter(torch.tensor(-1.0))).contains(target).any()


def test_candidates_at_the_faces_agree_with_their_scores(score):
    rows, thresholds = noisy_rows(200, seed=1), torch.linspace(0, 1.3, 200, dtype=torch.float64)
    boxes = region_of(score, rows, thresholds)
    nudges = 1 + torch.tensor([-1e-9, -4e-16, -2e-16, 0, 2e-16, 4e-16, 1e-9], dtype=torch.float64)
    directions = (nudges[:, None, None] * torch.cat([torch.eye(3), -torch.eye(3)])).reshape(-1, 3)
    candidates = boxes.center[:, None] + directions * boxes.half_widths[:, None]
    inside = boxes.contains(candidates)
    assert torch.equal(inside, scores_of(score, rows, candidates) <= thresholds[:, None])
    # Residuals tied at zero give intervals so narrow that a nudge is lost in rounding the candidate.
    wide = boxes.half_widths.repeat(1, 2) > 1e-4
    assert wide.double().mean() > 0.4
    assert inside[:, :6][wide].all()
    assert not inside[:, -6:][wide].any()
    lower, upper = boxes.bounds()
    assert ((lower[:, None] <= candidates) & (candidates <= upper[:, None]))[inside].all()


def test_volume_matches_sampling(score):
    boxes = region_of(score, noisy_rows(1, seed=1), 0.9)
    points = 8 * torch.rand(1, 200_000, 3, generator=torch.Generator().manual_seed(0)) - 4
    share = boxes.contains(boxes.center + points).double().mean().item()
    assert boxes.log_size().item() == pytest.approx(math.log(share * 8**3), abs=0.1)


def test_extreme_thresholds(score):
    rows = noisy_rows(4, seed=1)
    boxes = region_of(score, rows, [math.inf, 0.0, -0.5, -math.inf])
    assert boxes.log_size().tolist() == [math.inf, -math.inf, -math.inf, -math.inf]
    assert boxes.contains(rows["preds"]).tolist() == [True, True, False, False]
    assert boxes.contains(rows["preds"] + 1e100).tolist() == [True, False, False, False]
    assert boxes.bounds()[1][:, 0].tolist() == [math.inf, rows["preds"][1, 0], -math.inf, -math.inf]
    assert boxes.empty.tolist() == [False, False, True, True]


def test_memory_budget_does_not_change_results():
    rows = noisy_rows(9, seed=1)
    candidates = rows["preds"][:, None] + torch.randn(9, 11, 3, generator=torch.Generator().manual_seed(0))
    small, large = (ct.CopulaScore(memory_budget=budget).fit(**noisy_rows(60)) for budget in (2000, 1 << 30))
    assert torch.equal(small.score(**rows), large.score(**rows))
    assert torch.equal(*(region_of(score, rows, 0.9).contains(candidates) for score in (small, large)))


@pytest.mark.parametrize("index", [2, -1, slice(1, 4), [4, 0], torch.tensor([True, False, True, False, False])])
def test_slices_are_the_boxes_of_those_rows(score, index):
    boxes = region_of(score, noisy_rows(5, seed=1), torch.linspace(0.5, 0.9, 5))
    assert torch.equal(boxes[index].half_widths, boxes.half_widths[index].reshape(-1, 3))
    assert torch.equal(boxes[index].center, boxes.center[index].reshape(-1, 3))


def test_no_rows(score):
    rows = part(noisy_rows(1), slice(0))
    boxes = region_of(score, rows, 0.9)
    assert score.score(**rows).shape == boxes.contains(rows["target"]).shape == boxes.log_size().shape == (0,)


def test_boxes_keep_their_own_centres(score):
    rows = noisy_rows(3, seed=1)
    boxes = region_of(score, rows, 0.9)
    rows["preds"] += 100
    assert not boxes.contains(rows["preds"]).any()
