"""The score whose regions are ellipsoids."""

import math
from collections.abc import Iterator
from copy import copy
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_device, as_tensor, row_thresholds
from conformal_torch.core.settings import true_or_false
from conformal_torch.core.state import State
from conformal_torch.regression.checks import checked_features, checked_preds
from conformal_torch.regression.chunks import MEMORY_BUDGET, joined, row_chunks, rows_of
from conformal_torch.regression.covariance import Covariance, GlobalCovariance
from conformal_torch.regression.ellipsoids import Ellipsoids, squared_distances
from conformal_torch.regression.limits import Limit
from conformal_torch.regression.radial import Radial
from conformal_torch.regression.score import RegressionScore

MOST_TARGETS = 4096
"""One covariance of that many targets takes 128 MiB."""


class EllipsoidScore(RegressionScore, kind="ellipsoid_score"):
    """The Mahalanobis distance √(rᵀΣ⁻¹r) of the residual r = target − preds.

    `preds` and `target` are `[B, m]`, or `[B]` for one target. The regions hold the target with probability at least
    1 − α however wrong Σ is, if `fit` did not see the calibration rows. A better Σ makes them smaller.

    Args:
        covariance: None for one Σ for all rows (the standard global ellipsoid, SGE). `LocalCovariance()`,
            `LearnedCovariance()` and `PredictedCovariance()` give each row its own, from `features`. A copy is fitted,
            and becomes `score.covariance`.
        density: Scores by the negative log density instead, which adds ½ log det Σ. That aims at the least mean volume,
            but covers hard rows less often, and may leave their regions empty.
        lower_limit: The least that the targets can be: one number, or one for each. `bounds` are clipped to it.
        upper_limit: The most that they can be.
        drop_missing: Leaves rows with a missing (NaN) target out of fitting and calibration, and scores them NaN.
        memory_budget: Bytes of working memory for a call, beyond its inputs and its result. It changes no result.

    >>> import conformal_torch as ct
    >>> target = torch.randn(3000, 2, generator=torch.Generator().manual_seed(0)) @ torch.tensor([[1, 0.9], [0, 0.3]])
    >>> preds = torch.zeros(1000, 2)
    >>> score = ct.EllipsoidScore().fit(preds=preds, target=target[:1000])
    >>> region = ct.ConformalPredictor(score).calibrate(preds, target[1000:2000]).predict(preds, alpha=0.1)
    >>> round(region.contains(target[2000:]).double().mean().item(), 1)
    0.9
    """

    def __init__(
        self,
        covariance: Covariance | None = None,
        density: bool = False,
        *,
        lower_limit: Limit = None,
        upper_limit: Limit = None,
        drop_missing: bool = False,
        memory_budget: int = MEMORY_BUDGET,
    ) -> None:
        if covariance is not None and not isinstance(covariance, Covariance):
            raise ValueError(
                "covariance must be None, LocalCovariance(), LearnedCovariance(), PredictedCovariance() or "
                f"RunningCovariance(), got {covariance!r}"
            )
        self.covariance = GlobalCovariance() if covariance is None else covariance
        self.needs_features: bool = self.covariance.needs_features
        self.follows_errors = self.covariance.follows_errors
        self.density = true_or_false(density, "density")
        super().__init__(lower_limit, upper_limit, drop_missing, memory_budget)

    @property
    def is_fitted(self) -> bool:
        return self.covariance.is_fitted

    @property
    def stores_rows(self) -> bool:
        """Whether a saved score holds the features or the residuals of single fitting rows."""
        return self.covariance.stores_rows

    def _fit(self, *, target: Array, preds: Array | None, features: Array | None) -> None:
        rows = self._fitting_rows(preds, target, features, needs_features=self.needs_features)
        _refuse_too_many_targets(rows.preds)
        covariance = copy(self.covariance)
        covariance.fit(rows, density=self.density, memory_budget=self.memory_budget)
        self.covariance = covariance

    def score(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        preds, features = self._checked(preds, features)
        target = self._checked_target(target, preds)
        radial, parts = self._radial(preds), []
        for rows, center, factor in self._chunks(preds, features):
            squared = squared_distances(factor, center, rows_of(target, rows).unsqueeze(1)).squeeze(1)
            parts.append(radial.score(squared, radial.lowest(factor) if self.density else 0.0))
        scores = joined(parts, preds)
        return scores.masked_fill_(target.isnan().any(dim=1), math.nan) if self.drop_missing else scores

    def lowest(self, preds: Array, *, features: Array | None = None) -> Tensor:
        if self._limits:
            return super().lowest(preds, features=features)
        preds, features = self._checked(preds, features)
        radial, lowest = self._radial(preds), preds.new_zeros(len(preds))
        if self.density:
            for rows, _, factor in self._chunks(preds, features):
                lowest[rows] = radial.lowest(factor)
        return lowest

    def region(self, preds: Array, threshold: float | Array, *, features: Array | None = None) -> Ellipsoids:
        preds = as_tensor(preds, "preds")
        flat, (preds, features) = preds.ndim == 1, self._checked(preds, features)
        (n, m), shared = preds.shape, self.covariance.shared
        thresholds = row_thresholds(threshold, n, preds.device).contiguous()
        centers, factors = preds.new_empty(n, m), preds.new_empty(min(n, 1) if shared else n, m, m)
        for rows, center, factor in self._chunks(preds, features):
            rows_of(centers, rows).copy_(center)
            (factors if shared else rows_of(factors, rows)).copy_(factor)
        return Ellipsoids(centers, thresholds, factors, self._radial(preds), _flat=flat, **self._region_settings())

    def followed(self, preds: Array, target: Array) -> Self:
        if not self.follows_errors:
            return self
        # `score` has accepted these rows, and checking them again would slow every online update.
        truth, centers = (as_tensor(each, "rows").cpu().double().numpy().ravel() for each in (target, preds))
        residuals = (truth - centers).reshape(-1, self.covariance.n_targets or 1)
        known = residuals[~np.isnan(residuals).any(axis=1)] if self.drop_missing else residuals
        return self._with(self.covariance.followed(known))

    def running_state(self) -> Tensor:
        return self.covariance.running_state()

    def with_running_state(self, state: Tensor) -> Self:
        return self._with(self.covariance.with_running_state(state))

    def to(self, device: torch.device | str) -> Self:
        self.covariance = self.covariance.to(as_device(device))
        return self

    def state(self) -> State:
        return self._stored_settings()

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)

    def _with(self, covariance: Covariance) -> Self:
        score = object.__new__(type(self))  # This runs for every label, and `copy` takes several times as long.
        vars(score).update(vars(self), covariance=covariance)
        return score

    def _radial(self, preds: Tensor) -> Radial:
        return Radial(preds.shape[1], self.density, self.covariance.degrees_of_freedom)

    def _checked(self, preds: Array, features: Array | None) -> tuple[Tensor, Tensor | None]:
        if not self.is_fitted:
            arguments = "preds=, target=, features=" if self.needs_features else "preds=, target="
            raise ValueError(
                f"the score is not fitted: call fit({arguments}) first, on rows that will not calibrate it"
            )
        preds = checked_preds(preds, self.covariance.n_targets)
        _refuse_too_many_targets(preds)
        features = checked_features(features, preds, self.covariance.n_features) if self.needs_features else None
        self.covariance.check(preds, features)
        return preds, features

    def _chunks(self, preds: Tensor, features: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields each chunk's rows, centres and factors."""
        covariance, m = self.covariance.to(preds.device), preds.shape[1]
        # The caller still holds one chunk's factors while the next are made.
        own = 8 * (4 * m * m + 8 * m + (0 if features is None else 2 * features.shape[1]))
        for rows in row_chunks(len(preds), own + covariance.bytes_per_row(preds.device), self.memory_budget):
            some = rows_of(preds, rows)
            shapes = covariance.shapes(some, None if features is None else rows_of(features, rows).double())
            yield rows, some if shapes.shift is None else some + shapes.shift, shapes.factor


def _refuse_too_many_targets(preds: Tensor) -> None:
    if preds.shape[1] > MOST_TARGETS:
        raise ValueError(
            f"preds has {preds.shape[1]} targets, but an ellipsoid can have at most {MOST_TARGETS}: check that its "
            "shape is [rows, targets], or use CopulaScore"
        )
