"""The kernels on CUDA: fused ones where they prove right on the device, and otherwise those in plain torch.

Triton compiles a kernel anew for each device, number of targets, dtype and layout. So each such variant is compared
with plain torch on a small sample before its first use, which waits for the device. After any failure the device keeps
to plain torch.
"""

import math
from collections.abc import Callable, Hashable
from importlib import import_module
from types import ModuleType
from typing import TypeVar

import torch
from torch import Tensor

from conformal_torch.core.errors import warn
from conformal_torch.regression.kernels import plain
from conformal_torch.regression.kernels.estimates import Estimates
from conformal_torch.regression.radial import Radial

MOST_FUSED_TARGETS = 64
"""A larger covariance would not stay in the registers."""

Result = TypeVar("Result")
Check = tuple[Callable[..., bool], *tuple[Hashable, ...]]
"""A function that compares one kernel with plain torch, and the arguments that say which variant."""

_passed: set[tuple[torch.device, Check]] = set()
_failed: set[torch.device] = set()

sample_covariance = plain.sample_covariance


def nearest(estimates: Estimates, queries: Tensor, k: int) -> Tensor:
    found = _attempt(queries.device, (_check_search,), lambda fused: fused.nearest(estimates, queries, k))
    return plain.nearest(estimates, queries, k) if found is None else found


def neighbor_bytes(n: int, k: int, m: int, device: torch.device) -> int:
    fused_factors = m <= MOST_FUSED_TARGETS and _attempt(device, (_check_factors, m), lambda _: True)
    search_bytes = _attempt(device, (_check_search,), lambda fused: fused.search_bytes(n, k))
    if search_bytes is None:
        return plain.neighbor_bytes(n, k, m, device)
    return search_bytes + (0 if fused_factors else plain.factor_bytes(k, m))


def local_factors(residuals: Tensor, neighbors: Tensor, weight: float, base: Tensor, ridge: float) -> Tensor:
    arguments, factors = (residuals, neighbors, weight, base, ridge), None
    if len(base) <= MOST_FUSED_TARGETS:
        factors = _attempt(base.device, (_check_factors, len(base)), lambda fused: fused.local_factors(*arguments))
    return plain.local_factors(*arguments) if factors is None else factors


def squared_distances(factor: Tensor, center: Tensor, targets: Tensor) -> Tensor:
    arguments, squared = (factor, center, targets if targets.dtype == torch.float32 else targets.double()), None
    if center.shape[1] <= MOST_FUSED_TARGETS:
        check = _check_distances, *_variant(arguments[2])
        squared = _attempt(center.device, check, lambda fused: fused.squared_distances(*arguments))
    return plain.squared_distances(*arguments) if squared is None else squared


def contains(
    factor: Tensor, center: Tensor, targets: Tensor, threshold: Tensor, radial: Radial, lowest: Callable[[], Tensor]
) -> tuple[Tensor, Tensor] | None:
    # Other candidates would have to be copied whole, beyond the memory budget.
    if targets.dtype not in (torch.float32, torch.float64) or not targets.is_contiguous():
        return None
    # A Student-t density needs a logarithm, and Triton's need not have the last bit of torch's.
    if radial.m > MOST_FUSED_TARGETS or (radial.density and math.isfinite(radial.degrees_of_freedom)):
        return None
    return _attempt(
        center.device,
        (_check_membership, *_variant(targets), radial.density),
        lambda fused: fused.contains(factor, center, targets, threshold, lowest() if radial.density else None),
    )


def _variant(targets: Tensor) -> tuple[int, int, torch.dtype]:
    """Gives a small number of candidates that the kernel lays out as it does these, with their width and dtype."""
    return min(511, 2 ** (targets.shape[1] - 1).bit_length() - 1) or 1, targets.shape[2], targets.dtype


def _attempt(device: torch.device, check: Check, job: Callable[[ModuleType], Result]) -> Result | None:
    """Runs `job` on the fused kernels, or gives None if they cannot be used."""
    if device in _failed:
        return None
    try:
        fused = import_module("conformal_torch.regression.kernels.fused")
        with torch.cuda.device(device.index if device.type == "cuda" else -1):  # Triton launches on the current one.
            if (device, check) not in _passed:
                if not check[0](fused, device, *check[1:]):
                    raise ArithmeticError("they differ from plain torch on a sample")
                _passed.add((device, check))
            return job(fused)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its assembler, the C compiler and the driver each raise their own.
        _failed.add(device)
        reason = "".join(str(error).strip().splitlines()[-1:])
        warn(
            f"the fused Triton kernels cannot be used on {device} ({type(error).__name__}: {reason}), so ellipsoids "
            "run in plain torch there, which is right but slower"
        )
        return None


def _sample(device: torch.device, *shape: int) -> Tensor:
    """Draws standard normal float64 values, and leaves the caller's random state alone."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu").to(device)


def _check_search(fused: ModuleType, device: torch.device) -> bool:
    points = _sample(device, 2500, 3)
    points[::2] = points[::2].round()  # The first query has ties at its k-th neighbour, and the second has none.
    arguments = Estimates(points), points[:2], 40
    return torch.equal(fused.nearest(*arguments), plain.nearest(*arguments))


def _check_factors(fused: ModuleType, device: torch.device, m: int) -> bool:
    neighbors = _sample(device, 5, 50).argsort(dim=1)[:, :7].int()
    arguments = _sample(device, 50, m), neighbors, 0.9, torch.eye(m, dtype=torch.float64, device=device), 1e-3
    # Not to the bit, because plain torch sums the neighbours by halves.
    return torch.allclose(fused.local_factors(*arguments), plain.local_factors(*arguments), rtol=1e-12, atol=1e-12)


def _ellipsoids(device: torch.device, candidates: int, m: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    factor = _sample(device, 3, m, m).tril() / 8 + torch.eye(m, dtype=torch.float64, device=device)
    return factor, _sample(device, 4, m)[:3], _sample(device, 3, candidates, m).to(dtype)


def _check_distances(fused: ModuleType, device: torch.device, candidates: int, m: int, dtype: torch.dtype) -> bool:
    arguments = _ellipsoids(device, candidates, m, dtype)
    return torch.equal(fused.squared_distances(*arguments), plain.squared_distances(*arguments))


def _check_membership(
    fused: ModuleType, device: torch.device, candidates: int, m: int, dtype: torch.dtype, density: bool
) -> bool:
    arguments, radial = _ellipsoids(device, candidates, m, dtype), Radial(m, density)
    lowest = radial.lowest(arguments[0])
    scores = radial.score(plain.squared_distances(*arguments), lowest[:, None])
    # Each row's first candidate is on the boundary, and then just beyond it.
    for threshold in (scores[:, 0], scores[:, 0].nextafter(scores[:, 0] - 1)):
        inside, unusable = fused.contains(*arguments, threshold, lowest if density else None)
        if unusable or not torch.equal(inside, scores <= threshold[:, None]):
            return False
    return True
