"""The kernels on the CPU: thin wrappers of the C++ in `regression/native`."""

from collections.abc import Callable

import torch
from numpy.typing import NDArray
from torch import Tensor

from conformal_torch.regression import _neighbors


def tree_pays(n: int, d: int, k: int) -> bool:
    """Whether a k-d tree beats the scan. The scan's cost grows with `n`, the tree's with `k` and steeply with `d`."""
    return d <= 10 and n > 500 * (k + 10) * 1.7**d


def pairs_pay(points: Tensor, k: int) -> bool:
    """Whether a scan in 16-bit integers beats one in float32.

    It is twice as fast, but leaves more close calls, and each of those costs as much as a hundred points. They are
    many in tight clusters, so a few of the points are searched for in a sample to count them.
    """
    n, d = points.shape
    if d < 48 or n < 4096 or n * d < 2**21:
        return False
    sample = points[torch.arange(1024, device="cpu") * n // 1024]
    sample -= sample[::33].median(dim=0).values
    probes = sample[::67]
    squared = torch.cdist(probes, sample).square_()
    kth = squared.kthvalue(min(1024, 2 + k * 1024 // n), keepdim=True).values  # The first is the probe itself.
    error = d**0.5 / 60_000 * (8 * probes.square().sum(dim=1, keepdim=True) + 2 * kth)  # As in `native/tiles.h`.
    close = ((squared - kth).abs() <= 2 * error).sum() - len(probes)
    return bool(close < 0.005 * squared.numel())


def neighbor_search(points: Tensor, k: int) -> Callable[[Tensor, int], Tensor]:
    index = (
        _neighbors.Tree(_array(points))
        if tree_pays(len(points), points.shape[1], k)
        else _neighbors.Scan(_array(points), pairs_pay(points, k))
    )

    def nearest(queries: Tensor, k: int) -> Tensor:
        neighbors = queries.new_empty(len(queries), k, dtype=torch.int32)
        index.nearest(_array(queries), neighbors.numpy(), torch.get_num_threads())
        return neighbors

    return nearest


def neighbor_bytes(n: int, k: int, m: int, device: torch.device) -> int:
    return 4 * k + 16 * max(k, 1024)  # A thread has shortlists for a block of queries, and no more than there are.


def sample_covariance(rows: Tensor) -> Tensor:
    # A matrix product would round differently with the number of threads, and the fit with it.
    lower = rows.new_zeros(rows.shape[1], rows.shape[1])
    _neighbors.covariance(_array(rows), lower.numpy())
    return lower + lower.tril(-1).T


def local_factors(residuals: Tensor, neighbors: Tensor, weight: float, base: Tensor, ridge: float) -> Tensor:
    factors = base.new_empty(len(neighbors), *base.shape)
    _neighbors.local_factors(
        _array(residuals), _array(neighbors), weight, _array(base), ridge, factors.numpy(), torch.get_num_threads()
    )
    return factors


def squared_distances(factor: Tensor, center: Tensor, targets: Tensor) -> Tensor:
    squared = center.new_empty(targets.shape[:2])
    targets = targets if targets.dtype == torch.float32 else targets.double()
    _neighbors.squared_distances(
        _array(factor), _array(center), _array(targets), squared.numpy(), torch.get_num_threads()
    )
    return squared


def _array(tensor: Tensor) -> NDArray:
    return tensor.contiguous().numpy()
