"""What ellipsoids and boxes have in common."""

import copy
import math
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass, field
from typing import Self

import torch
from torch import Tensor

from conformal_torch.core.inputs import Array
from conformal_torch.core.projection import Ends, project
from conformal_torch.core.region import Region
from conformal_torch.regression.checks import refuse_bad_targets, shaped_target
from conformal_torch.regression.limits import Limit, Limits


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
    _limits: Limits = field(default_factory=Limits)
    drop_missing: bool

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rows={len(self)}, targets={self.center.shape[1]})"

    def __getitem__(self, rows: int | slice | Array) -> Self:
        """Selects the regions of some rows, as a tensor's rows are selected. One row stays a batch of one."""
        index = torch.arange(len(self), device=self.center.device)[rows].reshape(-1)
        part = copy.copy(self)
        part.center, part.threshold, part._shape = self.center[index], self.threshold[index], self._shape_of(index)
        return self._as_part(part, index)

    @property
    def empty(self) -> Tensor:
        """bool `[B]`: whether even the centre scores above the threshold, or `bounds` lie wholly beyond a limit."""
        return torch.gt(*self._box()).any(dim=1) if self._limits else self._admits_nothing()

    def contains(self, target: Array) -> Tensor:
        """bool `[B]` for `target` `[B, m]`, or `[B, K]` for `[B, K, m]` candidates.

        Within the limits, this is `score <= threshold` to the last bit.
        """
        target = shaped_target(target, self.center, candidates=True)
        candidates = target if target.ndim == 3 else target[:, None]
        inside = self._holds_unchecked(candidates)
        if self._limits:
            inside &= ~self._limits.outside(candidates).any(dim=2)
        return inside if target.ndim == 3 else inside[:, 0]

    def bounds(self) -> tuple[Tensor, Tensor]:
        """`(lower, upper)`, shaped like the targets: the box around each region, clipped to the limits.

        An empty region has lower = +inf and upper = −inf.
        """
        lower, upper = self._box()
        return (lower[:, 0], upper[:, 0]) if self._flat else (self._shaped(lower), self._shaped(upper))

    def project(self, weights: Array) -> Ends:
        """`(lower, upper)`: an interval for a weighted sum of the targets, such as their total or a difference.

        Where a region holds the target, its intervals hold for all weights at once, so the weights may be chosen
        afterwards. Weights `[m]` give `[B]`. For K sums, `[K, m]` or, with each row's own, `[B, K, m]` give `[B, K]`.
        """
        return project(self._box(), self._flat_weights(weights))

    def clip(self, lower_limit: Limit = None, upper_limit: Limit = None) -> Self:
        """Gives these regions with other limits, each one number or one for each target. None is no limit.

        Coverage stays as it is if no true value passes them. Limits that are given to the score are checked for that.
        """
        clipped, limits = copy.copy(self), (lower_limit, upper_limit)
        clipped._limits = Limits.of(*(each if each is None else self._flat_weights(each) for each in limits))
        clipped._limits.ends(self.center)  # This checks their number now.
        return clipped

    def _box(self) -> tuple[Tensor, Tensor]:
        reach = self._reach()
        lower, upper = self.center - reach, self.center + reach
        if not self._limits:
            return lower, upper
        low, high = self._limits.ends(self.center)
        lower, upper = lower.maximum(low), upper.minimum(high)
        empty = (lower > upper).any(dim=1, keepdim=True)
        return lower.masked_fill(empty, math.inf), upper.masked_fill(empty, -math.inf)

    def _is_cut(self) -> Tensor:
        """bool `[B]`: whether a limit takes something away from the region."""
        (low, high), reach = self._limits.ends(self.center), self._reach()
        return ((self.center - reach < low) | (self.center + reach > high)).any(dim=1)

    def _holds_unchecked(self, candidates: Tensor) -> Tensor:
        """Checks the candidates' values, and gives `_holds` of them."""
        refuse_bad_targets(candidates, drop_missing=self.drop_missing)
        return self._holds(candidates)

    @abstractmethod
    def _admits_nothing(self) -> Tensor:
        """bool `[B]`: whether even the centre scores above the threshold."""

    @abstractmethod
    def _holds(self, candidates: Tensor) -> Tensor:
        """bool `[B, K]`: whether each of the checked `[B, K, m]` candidates is in its row's region."""

    @abstractmethod
    def _reach(self) -> Tensor:
        """`[B, m]`: how far each region reaches from its centre, rounded outwards; −inf where it is empty."""

    def _shape_of(self, rows: slice | Tensor) -> Tensor:
        return self._shape if len(self._shape) == 1 else self._shape[rows]
