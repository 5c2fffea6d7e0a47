"""What all regression scores have in common."""

import math
from abc import abstractmethod
from typing import Any

from torch import Tensor

from conformal_torch.core.inputs import Array
from conformal_torch.core.score import Score
from conformal_torch.core.settings import positive_number, true_or_false
from conformal_torch.core.state import State
from conformal_torch.regression.checks import FittingRows, checked_preds, checked_target, fitting_rows
from conformal_torch.regression.limits import Limit, Limits
from conformal_torch.regression.region import RegressionRegion
from conformal_torch.regression.wild_rows import without_wild_rows

_OPTIONAL_SETTINGS = ("lower_limit", "upper_limit", "max_steps")


class RegressionScore(Score):
    """A score of `m` numbers. It holds the settings and the checks of targets that ellipsoids and boxes share."""

    def __init__(self, lower_limit: Limit, upper_limit: Limit, drop_missing: bool, memory_budget: int) -> None:
        self._limits = Limits.of(lower_limit, upper_limit)
        self.drop_missing = true_or_false(drop_missing, "drop_missing")
        self.memory_budget = math.ceil(positive_number(memory_budget, "memory_budget"))

    @property
    def lower_limit(self) -> Limit:
        """The least that the targets can be, or None."""
        return self._limits.lower

    @property
    def upper_limit(self) -> Limit:
        """The most that the targets can be, or None."""
        return self._limits.upper

    @abstractmethod
    def region(self, preds: Array, threshold: float | Array, *, features: Array | None = None) -> RegressionRegion:
        """Gives the regions at a threshold (one number, or `[B]`), without calibration."""

    def lowest(self, preds: Array, *, features: Array | None = None) -> Tensor:
        """float64 `[B]`: the score of each row's centre, or of the nearest point that is within the limits."""
        center = self.region(preds, 0.0, features=features).center
        return self.score(preds, center.clamp(*self._limits.ends(center)), features=features)

    def _checked_target(self, target: Array, preds: Tensor) -> Tensor:
        target = checked_target(target, preds, drop_missing=self.drop_missing)
        self._limits.refuse(target)
        return target

    def _fitting_rows(
        self, preds: Array | None, target: Array, features: Array | None, *, needs_features: bool
    ) -> FittingRows:
        """Checks the arguments of `fit`, and leaves out rows with a missing target or a wild residual."""
        rows = fitting_rows(preds, target, features, needs_features=needs_features, drop_missing=self.drop_missing)
        if self._limits:
            self._checked_target(target, checked_preds(preds))
        return without_wild_rows(rows)

    def _stored_settings(self) -> State:
        """Leaves out optional settings at their defaults, so that a checkpoint's digest of the settings holds."""
        unchanged = set(_OPTIONAL_SETTINGS) - set(self.changed_settings())
        return {name: value for name, value in self.settings.items() if name not in unchanged}

    def _region_settings(self) -> dict[str, Any]:
        return {"_limits": self._limits, "_memory_budget": self.memory_budget, "drop_missing": self.drop_missing}
