"""The kernels on the CPU: thin wrappers of the C++ in `regression/native`."""

from collections.abc import Callable

import torch
from numpy.typing import NDArray
from torch import Tensor

from conformal_torch.regression import _neighbors


def tree_pays(n: int, d: int, k: int) -> bool:
    """Whether a k-d tree beats the scan. The scan's cost grows with `n`, the tree's with `k` and steeply with `d`."""
    return d <= 10 and n > 500 * (k + 10) * 1.7**d


def neighbor_search(points: Tensor, k: int) -> Callable[[Tensor, int], Tensor]:
    index = (
        _neighbors.Tree(_array(points))
        if tree_pays(len(points), points.shape[1], k)
        else _neighbors.Scan(_array(points))
    )

    def nearest(queries: Tensor, k: int) -> Tensor:
        neighbors = queries.new_empty(len(queries), k, dtype=torch.int32)
        index.nearest(_array(queries), neighbors.numpy(), torch.get_num_threads())
        return neighbors

    return nearest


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
