"""The arithmetic of ellipsoids, on whichever device the tensors are.

`cpu` is C++, `fused` is Triton for CUDA, and `plain` is torch for every other case. The first two round every step
alike, so they agree to the last bit, whatever the batch or the thread count. Nothing here waits for a device.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from conformal_torch.errors import warn
from conformal_torch.regression.kernels import cpu, plain

Search = Callable[[Tensor, int], Tensor]
"""Maps float64 queries `[B, d]` and `k` to int32 `[B, k]`: the nearest points, by ascending index.

Nearness is the squared Euclidean distance, summed in float64 in feature order. Ties go to the lower index.
"""

MOST_FUSED_TARGETS = 32  # The fused kernels keep a whole factor, or a whole candidate, in registers.


def neighbor_search(points: Tensor, k: int) -> Search:
    """Prepares float64 `points` `[n, d]` for searches of about `k` neighbours."""
    if points.is_cpu:
        return cpu.neighbor_search(points, k)
    return partial((_fused(points.device) or plain).nearest, points.T.contiguous())


def neighbor_bytes(n: int, k: int, m: int, device: torch.device) -> int:
    """The working memory of a search and of `local_factors`, for each query."""
    if device.type == "cpu":
        return 4 * k + 16 * max(k, 1024)  # A thread has shortlists for a block of queries, and no more than there are.
    search = 10 * n + 32 * k + 4096 if _fused(device) else 28 * n + 48 * k + 4096
    return search + (0 if _fused(device, m) else 24 * k * m)


def sample_covariance(rows: Tensor) -> Tensor:
    """`[m, m]` from float64 `rows` `[n, m]`."""
    return (cpu if rows.is_cpu else plain).sample_covariance(rows)


def local_factors(residuals: Tensor, neighbors: Tensor, weight: float, base: Tensor, ridge: float) -> Tensor:
    """`[B, m, m]`: Cholesky factors of `weight` times the covariance of `residuals[neighbors[i]]`, plus `base`.

    Each diagonal is first raised by the share `ridge`.
    """
    return _kernels(residuals.device, residuals.shape[1]).local_factors(residuals, neighbors, weight, base, ridge)


def empty_factors(rows: int, m: int, device: torch.device) -> Tensor:
    """float64 `[rows, m, m]`, in the layout that the device reads fastest."""
    if device.type == "cpu":
        return torch.empty(rows, m, m, dtype=torch.float64, device=device)
    # Neighbouring threads take neighbouring rows, so the rows go last.
    return torch.empty(m, m, rows, dtype=torch.float64, device=device).permute(2, 0, 1)


def squared_distances(factor: Tensor, center: Tensor, targets: Tensor) -> Tensor:
    """float64 `[B, K]`: |L⁻¹(target − center)|², by forward substitution.

    `factor` is `[B, m, m]` or `[1, m, m]`, `center` is `[B, m]`, and `targets` is `[B, K, m]` of any real dtype.
    """
    return _kernels(center.device, center.shape[1]).squared_distances(factor, center, targets)


def within_radius(factor: Tensor, center: Tensor, targets: Tensor, radius: Tensor) -> Tensor | None:
    """bool `[B, K]`: `squared_distances(...).sqrt() <= radius`, in one pass with no working memory.

    None if no fused kernel takes these tensors, or if it met a value that needs a closer look. To learn that, this
    function alone waits for the device, once.
    """
    fused = _fused(center.device, center.shape[1])
    if fused is None or not targets.is_floating_point() or not targets.is_contiguous():
        return None
    inside, suspect = fused.within_radius(factor, center, targets, radius)
    return None if suspect.item() else inside


def _kernels(device: torch.device, m: int) -> ModuleType:
    return cpu if device.type == "cpu" else _fused(device, m) or plain


def _fused(device: torch.device, m: int = 1) -> ModuleType | None:
    return _load_fused(device) if device.type == "cuda" and m <= MOST_FUSED_TARGETS else None


@cache
def _load_fused(device: torch.device) -> ModuleType | None:
    try:
        fused = import_module(f"{__name__}.fused")
        # Triton compiles on first use, and only then finds out that it lacks a C compiler or does not know the card.
        one = torch.ones(1, 1, 1, dtype=torch.float64, device=device)
        fused.squared_distances(one, one[0], one)
    except Exception as error:
        warn(f"Triton does not work here ({error}), so ellipsoids on {device} use plain torch, which is much slower")
        return None
    return fused
