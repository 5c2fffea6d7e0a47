"""The arithmetic of ellipsoids, on whichever device the tensors are.

`cpu` is C++, and `plain` is torch for every other device. In both, a row's result is the same to the last bit whatever
the batch or the thread count. Nothing here waits for a device.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from conformal_torch.regression.kernels import cpu, plain

Search = Callable[[Tensor, int], Tensor]
"""Maps float64 queries `[B, d]` and `k` to int32 `[B, k]`: the nearest points, by ascending index.

Nearness is the squared Euclidean distance, summed in float64 in feature order. Ties go to the lower index.
"""


def neighbor_search(points: Tensor, k: int) -> Search:
    """Prepares float64 `points` `[n, d]` for searches of about `k` neighbours."""
    if points.is_cpu:
        return cpu.neighbor_search(points, k)
    return partial(plain.nearest, points.T.contiguous())


def neighbor_bytes(n: int, k: int, m: int, device: torch.device) -> int:
    """The working memory of a search and of `local_factors`, for each query."""
    if device.type == "cpu":
        return 4 * k + 16 * max(k, 1024)  # A thread has shortlists for a block of queries, and no more than there are.
    return 28 * n + 48 * k + 32 * k * m + 4096


def sample_covariance(rows: Tensor) -> Tensor:
    """`[m, m]` from float64 `rows` `[n, m]`."""
    return _kernels(rows).sample_covariance(rows)


def local_factors(residuals: Tensor, neighbors: Tensor, weight: float, base: Tensor, ridge: float) -> Tensor:
    """`[B, m, m]`: Cholesky factors of `weight` times the covariance of `residuals[neighbors[i]]`, plus `base`.

    Each diagonal is first raised by the share `ridge`.
    """
    return _kernels(residuals).local_factors(residuals, neighbors, weight, base, ridge)


def squared_distances(factor: Tensor, center: Tensor, targets: Tensor) -> Tensor:
    """float64 `[B, K]`: |L⁻¹(target − center)|², by forward substitution.

    `factor` is `[B, m, m]` or `[1, m, m]`, `center` is `[B, m]`, and `targets` is `[B, K, m]` of any real dtype.
    """
    return _kernels(center).squared_distances(factor, center, targets)


def _kernels(tensor: Tensor) -> ModuleType:
    return cpu if tensor.is_cpu else plain
