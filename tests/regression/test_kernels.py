import pytest
import torch

from conformal_torch.regression import _neighbors, kernels
from conformal_torch.regression.kernels import cpu, plain
from tests.regression.hard_points import KINDS, hard_points, nearest_by_sorting


def native_search(index):
    def nearest(points, queries, k):
        found = torch.empty(len(queries), k, dtype=torch.int32)
        index(points.numpy()).nearest(queries.numpy(), found.numpy(), 2)
        return found

    return nearest


SEARCHES = {
    "scan": native_search(lambda points: _neighbors.Scan(points, False)),
    "tree": native_search(_neighbors.Tree),
    "torch": lambda points, queries, k: plain.nearest(points.T, queries, k),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "d", "k"), [(1, 1, 1), (70, 3, 70), (300, 140, 9), (3001, 2, 1), (3001, 17, 150)])
def test_every_search_finds_the_exact_neighbors_and_breaks_ties_by_index(kind, n, d, k):
    points = hard_points(kind, n, d, 0)
    queries = torch.cat([hard_points(kind, 45, d, 1), points[:8]])
    expected = nearest_by_sorting(points, queries, k)
    for name, search in SEARCHES.items():
        assert torch.equal(search(points, queries, k), expected), name


def test_many_rows_with_few_features_use_the_tree_and_stay_exact():
    points, queries = hard_points("near ties", 40_000, 1, 0), hard_points("normal", 5, 1, 1)
    assert cpu.tree_pays(40_000, 1, 8)
    assert torch.equal(kernels.neighbor_search(points, 8)(queries, 8), nearest_by_sorting(points, queries, 8))


@pytest.mark.parametrize("module", [cpu, plain])
@pytest.mark.parametrize(("m", "k"), [(1, 2), (3, 64), (8, 65), (19, 5)])
def test_factors_and_distances_match_torchs_linear_algebra(module, m, k):
    generator = torch.Generator().manual_seed(0)
    residuals = 1e3 + torch.randn(200, m, generator=generator, dtype=torch.float64)
    neighbors = torch.randint(200, (7, k), generator=generator, dtype=torch.int32)
    neighbors[0, -1] = 199  # Vector loads must not read beyond the last row.
    base = torch.eye(m, dtype=torch.float64) + 0.5
    covariance = torch.stack([0.9 * residuals[rows].T.cov() + base for rows in neighbors])
    factor = module.local_factors(residuals, neighbors, 0.9, base, 0.0)
    torch.testing.assert_close(factor, torch.linalg.cholesky(covariance), rtol=1e-10, atol=1e-12)

    targets, center = torch.randn(7, 11, m, generator=generator), residuals[:7] - 1e3
    offsets = targets - center[:, None]
    expected = (offsets * torch.linalg.solve(covariance, offsets.mT).mT).sum(dim=2)
    torch.testing.assert_close(module.squared_distances(factor, center, targets), expected, rtol=1e-10, atol=0)


def test_in_plain_torch_a_factor_is_the_same_in_any_batch_and_finite_for_identical_targets():
    residuals = hard_points("normal", 200, 3, 0)[:, [0, 1, 1, 2]]
    neighbors = nearest_by_sorting(residuals, residuals, 37)
    whole, part = (
        plain.local_factors(residuals, each, 1.0, torch.zeros(4, 4).double(), 1e-11)
        for each in (neighbors, neighbors[7:8])
    )
    assert whole.diagonal(dim1=1, dim2=2).log().isfinite().all()
    assert torch.equal(part, whole[7:8])
