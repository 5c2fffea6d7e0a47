"""The fused kernels against the C++: on CUDA, or in Triton's interpreter when `TRITON_INTERPRET=1` is set."""

import math
import os
import warnings

import numpy as np
import pytest
import torch

import conformal_torch as ct
from conformal_torch.regression import kernels
from conformal_torch.regression.kernels import cpu, cuda
from conformal_torch.regression.kernels.estimates import Estimates
from tests.regression.hard_points import KINDS, hard_points
from tests.regression.noisy_rows import noisy_rows, on, region_of

fused = pytest.importorskip("conformal_torch.regression.kernels.fused")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
pytestmark = [] if INTERPRETED else pytest.mark.gpu


def there(*values):
    return [each.to(DEVICE) if torch.is_tensor(each) else each for each in values]


def ellipsoids(rows, candidates, m, dtype=torch.float64):
    factor = hard_points("normal", rows * m, m, 0).view(rows, m, m).tril() / 4 + 2 * torch.eye(m)
    targets = hard_points("normal", rows * candidates, m, 2).view(rows, candidates, m)
    return factor, hard_points("normal", rows, m, 1), targets.to(dtype)


def assert_same_neighbors(points, queries, k, **options):
    found = fused.nearest(Estimates(points.to(DEVICE)), queries.to(DEVICE), k, **options)
    assert torch.equal(found.cpu(), cpu.neighbor_search(points, k)(queries, k))


@pytest.mark.parametrize("kind", KINDS)
def test_neighbors_are_those_of_the_cpp(kind):
    # With a small block, the shortlist is cut down several times.
    assert_same_neighbors(
        hard_points(kind, 300, 3, 0), hard_points(kind, 2 if INTERPRETED else 200, 3, 1), 9, block=128
    )


@pytest.mark.parametrize(("n", "d", "k"), [(1, 1, 1), (70, 3, 70), (700, 17, 1), (700, 2, 290)])
def test_neighbors_for_any_sizes(n, d, k):
    assert_same_neighbors(hard_points("lattice", n, d, 0), hard_points("lattice", 1, d, 1), k, block=256)


@pytest.mark.parametrize(("m", "k"), [(1, 1), (2, 2), (3, 9), (8, 5), (18, 10)])
def test_factors_have_the_bits_of_the_cpp(m, k):
    residuals = 1e3 + hard_points("scales", 50, m, 0)
    neighbors = hard_points("normal", 5 if m < 4 else 2, 50, 1).argsort()[:, :k].int()
    arguments = residuals, neighbors, 0.95, 0.1 * torch.eye(m, dtype=torch.float64) + 0.01, 1e-11
    assert torch.equal(fused.local_factors(*there(*arguments)).cpu(), cpu.local_factors(*arguments))


def test_a_pivot_that_rounding_takes_to_zero_is_raised_as_in_the_cpp():
    residuals, neighbors = hard_points("normal", 9, 1, 0).repeat(1, 3), torch.arange(8).view(2, 4).int()
    arguments = residuals, neighbors, 1.0, torch.zeros(3, 3, dtype=torch.float64), 1e-20
    expected = cpu.local_factors(*arguments)
    assert 0 < expected.diagonal(dim1=1, dim2=2).min() < 1e-9
    assert torch.equal(fused.local_factors(*there(*arguments)).cpu(), expected)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("rows", "candidates", "m", "dtype"),
    [
        (130, 1, 1, torch.float64),
        (30, 5, 2, torch.float32),
        (2, 515, 3, torch.float64),
        (2, 130, 4, torch.float32),
        (3, 2, 6, torch.float64),
        (2, 64, 16, torch.float32),
        (3, 11, 18, torch.float32),
    ],
)
def test_distances_have_the_bits_of_the_cpp_and_the_boundary_is_inside(rows, candidates, m, dtype, shared):
    factor, center, targets = ellipsoids(rows, candidates, m, dtype)
    arguments = factor[:1] if shared else factor, center, targets
    squared = cpu.squared_distances(*arguments)
    assert torch.equal(fused.squared_distances(*there(*arguments)).cpu(), squared)
    lowest = arguments[0][:, 0, 0]
    for scores, offset in ((torch.from_numpy(np.sqrt(squared.numpy())), None), (lowest[:, None] + squared / 2, lowest)):
        threshold = scores[:, -1].clone()
        threshold[1] = threshold[1].nextafter(threshold[1] - 1)
        inside, unusable = fused.contains(*there(*arguments, threshold, offset))
        assert torch.equal(inside.cpu(), scores <= threshold[:, None])
        assert not unusable


@pytest.mark.parametrize(
    ("value", "dtype", "usable"),
    [
        (math.nan, torch.float32, False),
        (-math.inf, torch.float32, False),
        (math.nan, torch.float64, False),
        (-1.0000001e150, torch.float64, False),
        (1e150, torch.float64, True),
    ],
)
@pytest.mark.parametrize("m", [4, 17])
def test_membership_reports_unusable_candidates_and_survives_overflow(value, dtype, usable, m):
    factor, center, targets = ellipsoids(2, 3, m, dtype)
    targets[1, 2, 0] = value
    inside, unusable = fused.contains(*there(1e-200 * factor, center, targets, center.new_full((2,), math.inf), None))
    assert bool(unusable) is not usable
    assert inside.flatten().tolist() == [True] * 5 + [not math.isnan(value)]


def test_no_rows_or_candidates_launch_nothing():
    assert fused.squared_distances(*there(*ellipsoids(2, 0, 3))).shape == (2, 0)
    points = hard_points("normal", 9, 2, 0).to(DEVICE)
    none = fused.nearest(Estimates(points), points[:0], 3)
    assert fused.local_factors(points, none, 0.5, points[:2], 0.0).shape == (0, 2, 2)


@pytest.fixture
def through_the_fused_kernels(monkeypatch):
    """Gives a function after whose call ellipsoids take CUDA's path, and may not fall back from it."""
    with warnings.catch_warnings(action="error", category=ct.ConformalWarning):
        yield lambda: monkeypatch.setattr(kernels, "_kernels", lambda device: cuda)
    assert not cuda._failed


@pytest.mark.parametrize("density", [False, True])
def test_the_kernels_pass_their_own_check_and_give_the_cpus_regions(density, through_the_fused_kernels):
    score, twin = (
        ct.EllipsoidScore(ct.LocalCovariance(6), density=density, drop_missing=True).fit(**noisy_rows(40, 2))
        for _ in range(2)
    )
    rows = noisy_rows(3, 2, seed=1)
    candidates = rows["preds"][:, None] + 0.5 * ellipsoids(3, 40, 2)[2]
    candidates[1, 0, 1] = math.nan
    expected = region_of(twin, rows, 1.5)
    inside = expected.contains(candidates)
    assert 0 < inside.sum() < inside.numel() - 1
    through_the_fused_kernels()
    region = region_of(score, on(rows, DEVICE), 1.5)
    assert torch.equal(region.factor.cpu(), expected.factor)
    assert torch.equal(region.contains(candidates.to(DEVICE)).cpu(), inside)
    assert torch.equal(region.contains(candidates.to(DEVICE)[:, ::2]).cpu(), inside[:, ::2])
    candidates[2, 5, 0] = math.inf
    with pytest.raises(ValueError, match="infinite in 1 of 3 rows, first in row 2"):
        region.contains(candidates.to(DEVICE))
