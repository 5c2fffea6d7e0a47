"""Intervals for weighted sums of the targets."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor

Ends = tuple[Tensor, Tensor]
"""The lower and the upper ends of intervals."""


def project(bounds: Ends, weights: Array, tighter: Callable[[Tensor], Ends] | None = None) -> Ends:
    """Gives the range of weighted sums over regions within `bounds`. `RegressionRegion.project` has the shapes.

    For regions that are not boxes, `tighter` maps float64 weights `[B or 1, K, m]` to further ends `[B, K]`.
    """
    low, high = (end.double() if end.ndim == 2 else end.double()[:, None] for end in bounds)
    weights = as_tensor(weights, "weights")
    sums = _checked_weights(weights, low)
    lower, upper = _over_boxes(low, high, sums)
    if tighter is not None:
        least, most = tighter(sums)
        lower, upper = lower.maximum(least), upper.minimum(most)
    empty = (low > high).any(dim=1, keepdim=True) | (lower > upper)
    lower, upper = lower.masked_fill(empty, math.inf), upper.masked_fill(empty, -math.inf)
    return (lower[:, 0], upper[:, 0]) if weights.ndim == 1 else (lower, upper)


def _checked_weights(weights: Tensor, like: Tensor) -> Tensor:
    rows, m = like.shape
    if not 1 <= weights.ndim <= 3 or weights.shape[-1] != m or (weights.ndim == 3 and len(weights) != rows):
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but must be ({m},) for one sum of the {m} targets, (K, {m}) "
            f"for K sums, or ({rows}, K, {m}) for each row's own"
        )
    if not weights.is_meta and not weights.isfinite().all():
        raise ValueError("weights must be finite numbers, but hold NaN or infinity")
    return weights.to(like.device, torch.float64)[(None,) * (3 - weights.ndim)]


def _over_boxes(lower: Tensor, upper: Tensor, weights: Tensor) -> Ends:
    least, most = lower.new_zeros(2, len(lower), weights.shape[1])
    for weight, low, high in zip(weights.unbind(dim=2), lower.T[:, :, None], upper.T[:, :, None], strict=True):
        # A weight of zero adds nothing, also where an end is infinite.
        first, second = ((weight * end).masked_fill(weight == 0, 0.0) for end in (low, high))
        least += first.minimum(second)
        most += first.maximum(second)
    return least, most
