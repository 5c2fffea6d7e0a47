"""A covariance and a centre that follow the recent errors."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.settings import positive_number
from conformal_torch.core.state import State
from conformal_torch.regression.checks import FittingRows
from conformal_torch.regression.covariance import Covariance, Shapes
from conformal_torch.regression.spread import RIDGE, global_covariance

_ROWS_PER_TARGET, _SHORTEST_DEFAULT = 10, 250
_WILDEST = 6  # In standard deviations. One mistyped target would otherwise swell the regions for thousands of rows.
_SMALLEST_VARIANCE = 1e-8  # As a share of the fitted one, so that a target that stood still can recover.


class RunningCovariance(Covariance, kind="running_covariance"):
    """One covariance and one shift of the centre for all rows, both weighted towards the latest errors.

    `fit` starts them at the fitting residuals' mean and covariance. An `OnlinePredictor` then moves its own copy with
    each calibration row and each label. Under any other rule they stay as fitted.

    Args:
        half_life: After this many labelled rows, an error counts half as much. The default is 250, or 10 for each
            target if that is more, so that there are always many more rows than targets.

    >>> import conformal_torch as ct
    >>> errors = torch.randn(3, 1000, 2, generator=torch.Generator().manual_seed(0))
    >>> preds = torch.zeros(1000, 2)
    >>> score = ct.EllipsoidScore(ct.RunningCovariance()).fit(preds=preds, target=errors[0])
    >>> online = ct.OnlinePredictor(score).calibrate(preds, errors[1])
    >>> _ = online.update(online.predict(preds), errors[2] + 3)
    >>> online.predict(preds[:1]).center.round().tolist()
    [[3.0, 3.0]]
    """

    needs_features, shared, follows_errors = False, True, True
    _floor: Tensor
    _moments: Tensor  # [m + 1, m]: the covariance, and below it the mean.
    _factor: Tensor  # [1, m, m]
    _shift: Tensor  # [1, m]

    def __init__(self, half_life: float | None = None) -> None:
        self.half_life = None if half_life is None else positive_number(half_life, "half_life")
        if self.half_life is not None and self.half_life < 1:
            raise ValueError(f"half_life is a number of rows, and must be at least 1, got {half_life!r}")

    def fit(self, rows: FittingRows, *, density: bool, memory_budget: int) -> None:
        covariance = global_covariance(rows).cpu()
        self.n_targets, self._floor = len(covariance), covariance.diagonal() * _SMALLEST_VARIANCE
        self._set(np.vstack([covariance.numpy(), rows.residuals.cpu().numpy().mean(axis=0)]))

    def shapes(self, preds: Tensor, features: Tensor | None) -> Shapes:
        return Shapes(self._factor, self._shift.expand(preds.shape[0], -1))

    def followed(self, residuals: np.ndarray) -> Self:
        moments, weight, floor = self._moments.cpu().numpy().copy(), self._weight(), self._floor.cpu().numpy()
        covariance, mean, variances = moments[:-1], moments[-1], _diagonal(moments[:-1])
        # Row by row, so that the result does not depend on how the labels were batched.
        for residual in residuals:
            reach = _WILDEST * np.sqrt(variances)
            surprise = np.minimum(np.maximum(residual - mean, -reach), reach)
            mean += weight * surprise
            covariance += weight * (surprise[:, None] * surprise)
            covariance *= 1 - weight
            np.maximum(variances, floor, out=variances)
        return self._with(moments)

    def running_state(self) -> Tensor:
        moments = self._moments.cpu()
        return moments[torch.ones_like(moments, dtype=torch.bool).tril()]

    def with_running_state(self, state: Tensor) -> Self:
        moments = np.zeros(self._moments.shape)
        moments[np.tri(moments.shape[0], moments.shape[1], dtype=bool)] = state.numpy()
        moments[:-1] += np.tril(moments[:-1], -1).T
        return self._with(moments)

    def state(self) -> State:
        fitted = {"moments": self._moments, "floor": self._floor} if self.is_fitted else {}
        return {"half_life": self.half_life, **fitted}

    @classmethod
    def from_state(cls, state: State) -> Self:
        covariance = cls(state["half_life"])
        if "moments" in state:
            covariance.n_targets, covariance._floor = len(state["floor"]), state["floor"]
            covariance._set(state["moments"].numpy())
        return covariance

    def _weight(self) -> float:
        """The share that the latest row has in the mean and the covariance."""
        return 1 - 0.5 ** (1 / (self.half_life or max(_SHORTEST_DEFAULT, _ROWS_PER_TARGET * self._floor.shape[0])))

    def _with(self, moments: np.ndarray) -> Self:
        moved = object.__new__(type(self))  # This runs for every label, and `copy.copy` takes as long as the rest.
        vars(moved).update(vars(self))
        return moved._set(moments)

    def _set(self, moments: np.ndarray) -> Self:
        # The weights amount to 2 / weight rows. Correlations shrink by targets / rows, the order of their noise.
        shrinkage = min(max(moments.shape[1] * self._weight() / 2, RIDGE), 1.0)
        shrunk = moments[:-1] * (1 - shrinkage)
        _diagonal(shrunk)[:] = moments.diagonal()
        factor = np.linalg.cholesky(shrunk)[None]
        self._moments, self._factor, self._shift = map(torch.from_numpy, (moments, factor, moments[-1:]))
        return self


def _diagonal(matrix: np.ndarray) -> np.ndarray:
    """Gives a view of the diagonal that may be written."""
    return matrix.reshape(-1)[:: len(matrix) + 1]
