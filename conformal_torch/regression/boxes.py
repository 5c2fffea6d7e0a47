"""Boxes: one interval for each target, which hold all targets at once."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from conformal_torch.regression.chunks import joined, row_chunks, rows_of
from conformal_torch.regression.marginals import Marginals
from conformal_torch.regression.radial import sum_columns
from conformal_torch.regression.region import RegressionRegion

_BYTES_PER_VALUE = 128  # Sixteen float64 temporaries.
_CACHED_BYTES = 8 << 20  # On the CPU, larger chunks fall out of the cache and are slower.
_PAST_ROUNDING = 1 + 2.0**-48


def box_chunks(rows: int, values_per_row: int, memory_budget: int, device: torch.device) -> list[slice]:
    """Splits `rows` rows into slices that are small enough to work on within the budget."""
    budget = min(memory_budget, _CACHED_BYTES) if device.type == "cpu" else memory_budget
    return row_chunks(rows, values_per_row * _BYTES_PER_VALUE, budget)


def residual_sizes(target: Tensor, preds: Tensor, difficulty: Tensor) -> Tensor:
    """Divides absolute residuals by their difficulty. Scores and membership share this, so that they round alike."""
    return (target.double() - preds).abs() / difficulty


def box_scores(target: Tensor, center: Tensor, difficulty: Tensor, marginals: Marginals, memory_budget: int) -> Tensor:
    """Scores each of `B` rows by the highest level that any of its targets reaches."""
    parts = []
    for rows in box_chunks(center.shape[0], center.shape[1], memory_budget, center.device):
        sizes = residual_sizes(rows_of(target, rows), rows_of(center, rows), rows_of(difficulty, rows))
        parts.append(marginals.level(sizes).amax(dim=1))
    return joined(parts, center)


@dataclass(eq=False, repr=False)
class Boxes(RegressionRegion):
    """For each of `B` rows, a box around the prediction. `CopulaScore` and `QuantileScore` make them.

    The guarantee is joint: all `m` targets lie in their intervals at once, with probability at least 1 − α.

    >>> import conformal_torch as ct
    >>> score = ct.CopulaScore().fit(preds=torch.zeros(3, 2), target=[[1, 10], [-2, 30], [3, -20]])
    >>> boxes = score.region([[5, 5]], threshold=0.5)
    >>> boxes.half_widths
    tensor([[ 2., 20.]], dtype=torch.float64)
    >>> boxes.contains([[[7, 25], [7, 26]]])
    tensor([[ True, False]])
    """

    _marginals: Marginals

    @property
    def half_widths(self) -> Tensor:
        """float64 `[B, m]`: how far each interval reaches on either side of `center`, before any clipping."""
        return self._half_widths(self.threshold)

    def log_size(self) -> Tensor:
        """float64 `[B]`: the natural log of the volume."""
        widths = 2 * self.half_widths
        if self._limits:
            lower, upper = self._box()
            widths = widths.where(~self._is_cut()[:, None], (upper - lower).clamp(min=0))
        return sum_columns(widths.log())

    def _admits_nothing(self) -> Tensor:
        return self.threshold < 0  # No calibration gives such a threshold.

    def _holds(self, candidates: Tensor) -> Tensor:
        n_rows, n_candidates, m = candidates.shape
        inside = candidates.new_empty(n_rows, n_candidates, dtype=torch.bool)
        for rows in box_chunks(n_rows, n_candidates * m, self._memory_budget, inside.device):
            for some in box_chunks(n_candidates, m, self._memory_budget, inside.device):
                sizes = residual_sizes(candidates[rows, some], self.center[rows, None], self._shape_of(rows)[:, None])
                inside[rows, some] = self._marginals.within(sizes, self.threshold[rows]).all(dim=2)
        return inside

    def _reach(self) -> Tensor:
        reach = self._half_widths(self.threshold * _PAST_ROUNDING) * _PAST_ROUNDING
        return reach.masked_fill_(self._admits_nothing()[:, None], -math.inf)

    def _half_widths(self, threshold: Tensor) -> Tensor:
        chunks = box_chunks(len(self), self.center.shape[1], self._memory_budget, self.center.device)
        if len(chunks) == 1:
            return (self._marginals.size(threshold) * self._shape).contiguous()
        half_widths = torch.empty_like(self.center)
        for rows in chunks:
            half_widths[rows] = self._marginals.size(threshold[rows]) * self._shape_of(rows)
        return half_widths
