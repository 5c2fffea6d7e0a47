"""The spread of the fitting residuals, made positive relative to each target's own scale."""

import torch
from torch import Tensor

from conformal_torch.regression.checks import FittingRows
from conformal_torch.regression.kernels import sample_covariance

RIDGE = 1e-11
"""The share of each variance that is added to it: above rounding error, and far below what a score could show."""

_ROUNDING = 1e-14  # A spread this small, relative to the values, is rounding error.
_FIXED_BIAS = 1e-4  # So is one this small, relative to the residuals: float32 leaves as much of a fixed offset.
_EXACT_TARGET_SCALE = 1e-6  # For a target that is predicted without error, relative to its value.
_MOST_TIMES_DECILE = 100
_SMALLEST_SCALE = 1e-140  # Its square, times the ridge, is still a normal float64.


def robust_scales(rows: FittingRows) -> Tensor:
    """Gives each target's standard deviation, capped by its top decile so that a few wild values cannot set it."""
    scales = _scales(rows, rows.residuals.std(dim=0))[0]
    decile = rows.residuals.abs().sort(dim=0).values[len(rows.residuals) * 9 // 10]
    return scales.where(decile == 0, torch.minimum(scales, _MOST_TIMES_DECILE * decile))


def global_covariance(rows: FittingRows) -> Tensor:
    """float64 `[m, m]`, positive definite: the residuals' sample covariance, repaired only where it is degenerate."""
    n, m = rows.residuals.shape
    covariance = sample_covariance(rows.residuals)
    scales, constant = _scales(rows, covariance.diagonal().sqrt())
    covariance = covariance.masked_fill(constant[:, None] | constant, 0.0)
    if n <= m:
        # The rows span too few directions. A mere ridge would stretch the region enormously along those that they do.
        covariance *= n / (n + m)
    covariance.diagonal().copy_(scales.square() * (1 + RIDGE))
    return covariance


def _scales(rows: FittingRows, deviation: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each target's positive scale, and whether its residuals are constant, so that the scale is a stand-in."""
    bias, size = rows.residuals.abs().amax(dim=0), rows.preds.abs().amax(dim=0)
    constant = deviation <= _ROUNDING * size + _FIXED_BIAS * bias
    stand_in = torch.maximum(bias, _EXACT_TARGET_SCALE * torch.where(size + bias > 0, size, 1.0))
    return torch.where(constant, stand_in, deviation).clamp(min=_SMALLEST_SCALE), constant
