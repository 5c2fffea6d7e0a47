"""Boxes: one interval for each target, which hold all targets at once."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from conformal_torch.core.inputs import Array
from conformal_torch.core.region import Region
from conformal_torch.regression.checks import checked_target
from conformal_torch.regression.chunks import row_chunks
from conformal_torch.regression.marginals import Marginals

_BYTES_PER_VALUE = 128  # Sixteen float64 temporaries.
_CACHED_BYTES = 8 << 20  # On the CPU, larger chunks fall out of the cache and are slower.
_PAST_ROUNDING = 1 + 2.0**-48


def chunks(rows: int, values_per_row: int, memory_budget: int, device: torch.device) -> list[slice]:
    """Slices of `rows` rows, each small enough to work on within the budget."""
    budget = min(memory_budget, _CACHED_BYTES) if device.type == "cpu" else memory_budget
    return row_chunks(rows, values_per_row * _BYTES_PER_VALUE, budget)


def residual_sizes(target: Tensor, preds: Tensor, difficulty: Tensor) -> Tensor:
    """The one formula that scores and membership share, so that they round alike."""
    return (target.double() - preds).abs() / difficulty


class Boxes(Region):
    """For each of `B` rows, a box around the prediction. `CopulaScore` makes them.

    The guarantee is joint: all `m` targets lie in their intervals at once, with probability at least 1 − α.

    >>> import conformal_torch as ct
    >>> score = ct.CopulaScore().fit(preds=torch.zeros(3, 2), target=[[1, 10], [-2, 30], [3, -20]])
    >>> boxes = score.region([[5, 5]], threshold=0.5)
    >>> boxes.half_widths
    tensor([[ 2., 20.]], dtype=torch.float64)
    >>> boxes.contains([[[7, 25], [7, 26]]])
    tensor([[ True, False]])
    """

    def __init__(
        self,
        center: Tensor,
        difficulty: Tensor,
        threshold: Tensor,
        marginals: Marginals,
        *,
        flat: bool,
        drop_missing: bool,
        memory_budget: int,
    ) -> None:
        self.center = center
        """float64 `[B, m]`: the predictions."""
        self.threshold = threshold
        self.drop_missing = drop_missing
        self._difficulty = difficulty
        self._marginals = marginals
        self._flat = flat
        self._memory_budget = memory_budget

    @property
    def empty(self) -> Tensor:
        """bool `[B]`. Only a negative threshold, which no calibration gives, makes a box empty."""
        return self.threshold < 0

    @property
    def half_widths(self) -> Tensor:
        """float64 `[B, m]`: how far each interval reaches on either side of `center`; inf for the whole line."""
        return self._half_widths(self.threshold)

    def contains(self, target: Array) -> Tensor:
        """bool `[B]` for a `[B, m]` target, or `[B, K]` for `[B, K, m]` candidates: exactly `score <= threshold`."""
        target = checked_target(target, self.center, drop_missing=self.drop_missing, candidates=True)
        candidates = target if target.ndim == 3 else target[:, None]
        n_rows, n_candidates, m = candidates.shape
        inside = torch.empty(n_rows, n_candidates, dtype=torch.bool, device=target.device)
        for rows in chunks(n_rows, n_candidates * m, self._memory_budget, target.device):
            for some in chunks(n_candidates, m, self._memory_budget, target.device):
                sizes = residual_sizes(candidates[rows, some], self.center[rows, None], self._difficulty[rows, None])
                inside[rows, some] = self._marginals.within(sizes, self.threshold[rows]).all(dim=2)
        return inside if target.ndim == 3 else inside[:, 0]

    def log_size(self) -> Tensor:
        """float64 `[B]`: natural log of the volume."""
        # Column by column, because the order of `sum` depends on the tensor's shape.
        return sum((2 * self.half_widths).log().unbind(dim=1), torch.zeros_like(self.threshold))

    def bounds(self) -> tuple[Tensor, Tensor]:
        """`(lower, upper)`, shaped like `preds`. Rounded outwards, so they hold all that `contains` accepts.

        An empty box has lower = +inf and upper = −inf.
        """
        reach = self._half_widths(self.threshold * _PAST_ROUNDING) * _PAST_ROUNDING
        reach.masked_fill_(self.empty[:, None], -math.inf)
        lower, upper = self.center - reach, self.center + reach
        return (lower[:, 0], upper[:, 0]) if self._flat else (lower, upper)

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> "Boxes":
        """The boxes of some rows. One index gives a batch of one."""
        index = torch.arange(len(self), device=self.center.device)[rows].reshape(-1)
        part = copy.copy(self)
        part.center, part._difficulty = self.center[index], self._difficulty[index]
        part.threshold = self.threshold[index]
        return part

    def __repr__(self) -> str:
        return f"Boxes(rows={len(self)}, targets={self.center.shape[1]})"

    def _half_widths(self, threshold: Tensor) -> Tensor:
        half_widths = torch.empty_like(self.center)
        for rows in chunks(len(self), self.center.shape[1], self._memory_budget, self.center.device):
            half_widths[rows] = self._marginals.size(threshold[rows]) * self._difficulty[rows]
        return half_widths
