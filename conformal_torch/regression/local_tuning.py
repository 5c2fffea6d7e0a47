"""Chooses the number of neighbours and their weight by leave-one-out on the fitting rows."""

import math

import torch
from torch import Tensor

from conformal_torch.regression import kernels
from conformal_torch.regression.chunks import row_chunks
from conformal_torch.regression.ellipsoids import squared_distances
from conformal_torch.regression.radial import Radial, log_determinant
from conformal_torch.regression.spread import RIDGE

_WEIGHTS = (0.5, 0.8, 0.95, 0.99, 0.999)
_FEWEST_NEIGHBORS, _MOST_NEIGHBORS = 8, 4096
_HELD_OUT_ROWS = 2000
_LEVELS = (0.8, 0.85, 0.9, 0.95)  # The level is not known yet, and a mean over several is steadier than any one.


def blended_factors(residuals: Tensor, neighbors: Tensor, weight: float, overall: Tensor) -> Tensor:
    """`[B, m, m]`: Cholesky factors of `weight` × (the neighbours' covariance) + (1 − `weight`) × `overall`."""
    # The second term keeps a target's variance positive where it is constant among the neighbours and `weight` is 1.
    base = (1 - weight) * overall + torch.diag(overall.diagonal() * RIDGE)
    return kernels.local_factors(residuals, neighbors, weight, base, RIDGE)


def tune(
    features: Tensor, residuals: Tensor, overall: Tensor, weight: float | None, *, density: bool, memory_budget: int
) -> tuple[int, float]:
    """The `(k, λ)` whose regions are smallest for fitting rows that are left out of their own neighbourhood.

    A given `weight` is kept. It looks at evenly spaced rows, so its time grows only as one search's does.
    """
    (n, m), d, device = residuals.shape, features.shape[1], residuals.device
    weights = _WEIGHTS if weight is None else (weight,)
    counts = _neighbor_counts(n)
    held_out = torch.arange(min(n, _HELD_OUT_ROWS), device=device) * n // min(n, _HELD_OUT_ROWS)
    search = kernels.neighbor_search(features, counts[-1])
    squared, log_det = residuals.new_empty(2, len(counts), len(weights), len(held_out))
    for i, k in enumerate(counts):
        per_row = kernels.neighbor_bytes(n, d, k + 1, m, device) + 16 * k + 8 * (4 * m * m + d)
        for part in row_chunks(len(held_out), per_row, memory_budget):
            rows = held_out[part]
            neighbors, own = _without_self(search(features[rows], k + 1), rows), residuals[rows]
            for j, each in enumerate(weights):
                factor = blended_factors(residuals, neighbors, each, overall)
                squared[i, j, part] = squared_distances(factor, torch.zeros_like(own), own[:, None])[:, 0]
                log_det[i, j, part] = log_determinant(factor)
    best = int(_log_volumes(squared, log_det, Radial(m, density)).argmin())
    return counts[best // len(weights)], weights[best % len(weights)]


def _neighbor_counts(n: int) -> list[int]:
    most = min(n - 1, _MOST_NEIGHBORS)
    return [k for k in (_FEWEST_NEIGHBORS << step for step in range(most.bit_length())) if k < most] + [most]


def _without_self(neighbors: Tensor, rows: Tensor) -> Tensor:
    """Drops each row from its own neighbours. If earlier duplicates crowded it out, the last of those goes instead."""
    after = (neighbors[:, :-1] == rows[:, None]).cummax(dim=1).values
    return torch.where(after, neighbors[:, 1:], neighbors[:, :-1])


def _log_volumes(squared: Tensor, log_det: Tensor, radial: Radial) -> Tensor:
    """What to minimise, for each setting in the leading dimensions, up to a constant."""
    rows = squared.shape[-1]
    ranked = radial.score(squared, log_det).sort().values
    total = torch.zeros_like(ranked[..., 0])
    for level in _LEVELS:
        threshold = ranked[..., min(rows, math.ceil((rows + 1) * level)) - 1, None]
        radius = radial.radius(threshold, log_det if radial.density else torch.zeros_like(log_det))
        log_volume = radial.m * radius.log() + log_det
        total += log_volume.logsumexp(dim=-1)
        if not radial.density:
            # The typical row counts as much as the mean: alone, it would trade a few huge regions for slight gains.
            total += log_volume.mean(dim=-1)
    return total
