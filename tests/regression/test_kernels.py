import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.moved_bytes import bytes_per_pair
from conformal_torch.regression import _neighbors, kernels
from conformal_torch.regression.kernels import cpu, plain
from conformal_torch.regression.kernels.estimates import Estimates
from tests.regression.hard_points import KINDS, hard_points, nearest_by_sorting


def native_search(index, *options):
    def nearest(points, queries, k):
        found = torch.empty(len(queries), k, dtype=torch.int32)
        index(points.numpy(), *options).nearest(queries.numpy(), found.numpy(), 2)
        return found

    return nearest


SEARCHES = {
    "scan": native_search(_neighbors.Scan, False),
    "scan of pairs": native_search(_neighbors.Scan, True),
    "tree": native_search(_neighbors.Tree),
    "torch": lambda points, queries, k: plain.nearest(Estimates(points), queries, k),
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


def test_embeddings_are_scanned_in_integers_unless_they_lie_in_tight_clusters():
    points, queries = hard_points("normal", 22_000, 97, 0), hard_points("normal", 3, 97, 1)
    assert cpu.pairs_pay(points, 50)
    assert torch.equal(kernels.neighbor_search(points, 50)(queries, 50), nearest_by_sorting(points, queries, 50))
    assert not cpu.pairs_pay(points + 10 * points[torch.arange(22_000) % 5], 50)


def test_integers_allow_for_features_that_all_round_the_same_way():
    # In units of 1/32767 of a point's length, each small feature rounds from 0.49 to 0 or from 0.51 to 1.
    points = torch.zeros(300, 257, dtype=torch.float64)
    points[0, 0], points[0, 1:] = 32767, 0.49
    points[1, 0], points[1, 1:129] = 32767, 0.51
    points[2:200, 0] = -1e-9  # These are the nearest of all, and put the centre at zero.
    points[200:, 0] = -1e6
    query = torch.full((1, 257), 2000.0, dtype=torch.float64).index_fill_(1, torch.tensor(0), 0)
    expected = nearest_by_sorting(points, query, 199)
    assert expected[0, :2].tolist() == [0, 2]
    assert torch.equal(SEARCHES["scan of pairs"](points, query, 199), expected)


class CoarseProduct(TorchDispatchMode):
    """Multiplies matrices as badly as a device may: it cuts operands to bfloat16, and rounds every sum down."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket is not torch.ops.aten.mm:
            return function(*args, **kwargs or {})
        left, right = ((each.view(torch.int32) & -(1 << 16)).view(torch.float32).double() for each in args)
        total = kwargs["out"].zero_()
        for column, row in zip(left.T, right, strict=True):
            exact = total + column[:, None] * row
            total.copy_((exact.view(torch.int64) & -(1 << 29)).view(torch.float64))
        return total


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("d", [2, 40])
def test_plain_torch_stays_exact_under_tf32_and_autocast(kind, d):
    points, queries = hard_points(kind, 1500, d, 0), hard_points(kind, 20, d, 1)
    queries[:4] *= torch.tensor([[1e3], [1e9], [1e15], [1e40]], dtype=torch.float64)
    with CoarseProduct(), torch.autocast("cpu", torch.bfloat16):
        found = SEARCHES["torch"](points, queries, 60)
    assert torch.equal(found, nearest_by_sorting(points, queries, 60))


@pytest.mark.parametrize("d", [1, 3, 200])
def test_the_estimates_of_near_points_are_within_their_bound(d):
    points, queries = hard_points("normal", 500, d, 0).exp(), hard_points("normal", 30, d, 1).exp()
    estimates = Estimates(points)
    with CoarseProduct():
        values, lengths = estimates.values(queries)
    values, near = values.topk(50, largest=False)
    squared = ((queries[:, None] - points[near]) * estimates._scale).square().sum(dim=2)
    errors = (values - (squared - lengths[:, None].square()) / 2).abs().amax(dim=1)
    shares = errors / (estimates.slack(values[:, -1], lengths) / 2)
    assert 0.001 < shares.max() < 1


@pytest.mark.parametrize("k", [50, 400])
def test_plain_torch_moves_few_bytes_for_each_pair(k):
    assert bytes_per_pair(8000, 64, k, rows=200) < 150


def test_the_default_device_and_dtype_change_no_result():
    points, queries = hard_points("lattice", 5000, 420, 0), hard_points("lattice", 3, 420, 1)
    expected = nearest_by_sorting(points, queries, 20)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            found = kernels.neighbor_search(points, 20)(queries, 20), SEARCHES["torch"](points, queries, 20)
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(torch.equal(each, expected) for each in found)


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
