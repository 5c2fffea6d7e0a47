"""What ellipsoids and boxes have in common."""

import copy
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Self

import torch
from torch import Tensor

from conformal_torch.core.inputs import Array
from conformal_torch.core.region import Region
from conformal_torch.regression.checks import checked_target


@dataclass(eq=False, repr=False)
class RegressionRegion(Region):
    """For each of `B` rows, a region around a centre that holds `m` targets at once."""

    center: Tensor
    """float64 `[B, m]`: the prediction, plus the score's shift if it has one."""
    threshold: Tensor
    _shape: Tensor  # What a subclass needs to know of each row. It has one row only if all rows share it.
    _: KW_ONLY
    _flat: bool  # The predictions were [B].
    _memory_budget: int
    drop_missing: bool

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rows={len(self)}, targets={self.center.shape[1]})"

    def __getitem__(self, rows: int | slice | Array) -> Self:
        """Selects the regions of some rows, as a tensor's rows are selected. One row stays a batch of one."""
        index = torch.arange(len(self), device=self.center.device)[rows].reshape(-1)
        part = copy.copy(self)
        part.center, part.threshold, part._shape = self.center[index], self.threshold[index], self._shape_of(index)
        return part

    def contains(self, target: Array) -> Tensor:
        """bool `[B]` for `target` `[B, m]`, or `[B, K]` for `[B, K, m]` candidates: exactly `score <= threshold`."""
        target = checked_target(target, self.center, drop_missing=self.drop_missing, candidates=True)
        inside = self._holds(target if target.ndim == 3 else target[:, None])
        return inside if target.ndim == 3 else inside[:, 0]

    def bounds(self) -> tuple[Tensor, Tensor]:
        """`(lower, upper)`, shaped like `preds`: the smallest box around each region, or +inf and −inf if empty."""
        reach = self._reach()
        lower, upper = self.center - reach, self.center + reach
        return (lower[:, 0], upper[:, 0]) if self._flat else (lower, upper)

    @abstractmethod
    def _holds(self, candidates: Tensor) -> Tensor:
        """bool `[B, K]`: whether each of the checked `[B, K, m]` candidates is in its row's region."""

    @abstractmethod
    def _reach(self) -> Tensor:
        """`[B, m]`: how far each region reaches from its centre, rounded outwards; −inf where it is empty."""

    def _shape_of(self, rows: slice | Tensor) -> Tensor:
        return self._shape if len(self._shape) == 1 else self._shape[rows]
