"""Finds fitting rows whose residual is wild, as a placeholder such as 9999 makes it."""

import torch
from torch import Tensor

from conformal_torch.regression.checks import FittingRows

_MOST_WILD_SHARE = 0.05  # More rows than this are a part of the data, which the regions have to hold.
_SMALLEST_GAP, _LARGEST_GAP = 4, 10
_ROUNDING = 1e-6  # What float32 leaves of an exact prediction, relative to its value.


def without_wild_rows(rows: FittingRows) -> FittingRows:
    """Leaves out the few rows that lie far beyond all others in some target. One such row would set the scale.

    Size alone does not tell them apart, because real residuals reach thousands of times their top decile. But real
    tails thin out gradually, and a wild value stands beyond a gap.
    """
    n = len(rows.residuals)
    most = int(_MOST_WILD_SHARE * n)
    if most == 0:
        return rows
    distances = (rows.residuals - _median(rows.residuals)).abs()
    largest = distances.topk(2 * most + 1, dim=0).values
    outer, inner, decile = largest[:most], largest[1 : most + 1], largest[-1]
    # The longer the tail already is, the wider the gap has to be.
    gap = (2 * inner / decile).clamp(_SMALLEST_GAP, _LARGEST_GAP)
    # Where all other rows are exact, the rare errors are all that there is to learn from.
    beyond_gap = (outer > gap * inner) & (inner > _ROUNDING * _median(rows.preds.abs()))
    wild = (distances >= outer.where(beyond_gap, torch.inf).amin(dim=0)).any(dim=1)
    return rows.take(~wild) if 0 < int(wild.sum()) <= n // 2 else rows


def _median(values: Tensor) -> Tensor:
    # Not `median`, which has no deterministic kernel on a GPU, and no sort, which would be half of a plain fit.
    return values.topk(len(values) // 2 + 1, dim=0, largest=False, sorted=False).values.amax(dim=0)
