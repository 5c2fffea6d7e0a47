"""The arithmetic of ellipsoids, on whichever device the tensors are.

`cpu` is C++, `cuda` runs the Triton kernels of `fused`, and `plain` is torch for every other device. In each, a row's
result is the same to the last bit whatever the batch or the thread count.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from conformal_torch.regression.kernels import cpu, cuda, plain
from conformal_torch.regression.kernels.estimates import Estimates
from conformal_torch.regression.radial import Radial

Search = Callable[[Tensor, int], Tensor]
"""Maps float64 queries `[B, d]` and `k` to int32 `[B, k]`: the nearest points, by ascending index.

Nearness is the squared Euclidean distance, summed in float64 in feature order. Ties go to the lower index.
"""


def neighbor_search(points: Tensor, k: int) -> Search:
    """Prepares float64 `points` `[n, d]` for searches of about `k` neighbours."""
    if _kernels(points.device) is cpu:
        return cpu.neighbor_search(points, k)
    return partial(_kernels(points.device).nearest, Estimates(points))


def neighbor_bytes(n: int, d: int, k: int, m: int, device: torch.device) -> int:
    """The working memory of a search and of `local_factors`, for each query."""
    return 32 * d + _kernels(device).neighbor_bytes(n, k, m, device)


def sample_covariance(rows: Tensor) -> Tensor:
    """`[m, m]` from float64 `rows` `[n, m]`."""
    return _kernels(rows.device).sample_covariance(rows)


def local_factors(residuals: Tensor, neighbors: Tensor, weight: float, base: Tensor, ridge: float) -> Tensor:
    """`[B, m, m]`: Cholesky factors of `weight` times the covariance of `residuals[neighbors[i]]`, plus `base`.

    Each diagonal is first raised by the share `ridge`.
    """
    return _kernels(residuals.device).local_factors(residuals, neighbors, weight, base, ridge)


def squared_distances(factor: Tensor, center: Tensor, targets: Tensor) -> Tensor:
    """float64 `[B, K]`: |L⁻¹(target − center)|², by forward substitution.

    `factor` is `[B, m, m]` or `[1, m, m]`, `center` is `[B, m]`, and `targets` is `[B, K, m]` of any real dtype.
    """
    return _kernels(center.device).squared_distances(factor, center, targets)


def contains(
    factor: Tensor, center: Tensor, targets: Tensor, threshold: Tensor, radial: Radial, lowest: Callable[[], Tensor]
) -> tuple[Tensor, Tensor] | None:
    """Tests unchecked `targets` for membership in one pass, or gives None where no fused kernel does that.

    It gives bool `[B, K]`, and one bool that says whether any target is NaN or too large. A target with a NaN is
    outside. `lowest` gives the score of each factor's centre, and is called only if the score needs it.
    """
    if _kernels(center.device) is not cuda:
        return None
    return cuda.contains(factor, center, targets, threshold, radial, lowest)


def _kernels(device: torch.device) -> ModuleType:
    return {"cpu": cpu, "cuda": cuda}.get(device.type, plain)
