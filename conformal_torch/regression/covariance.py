"""What gives each row's ellipsoid its shape: the interface, and the one covariance that all rows share."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.settings import Configured
from conformal_torch.core.state import State
from conformal_torch.regression.checks import FittingRows
from conformal_torch.regression.learned_state import LearnedState
from conformal_torch.regression.spread import global_covariance


@dataclass(frozen=True)
class Shapes:
    """The float64 ellipsoids of `B` rows, before they are scaled to a threshold."""

    factor: Tensor
    """`[B, m, m]`, or `[1, m, m]` if all rows share it: the lower Cholesky factor, with a positive diagonal."""
    shift: Tensor | None = None
    """`[B, m]`: the centre minus the prediction. None stands for zero."""


class Covariance(Configured, LearnedState, ABC):
    """Gives `EllipsoidScore` a covariance for each row.

    The score checks the inputs, splits the rows into chunks, and fits a shallow copy of this object. So `fit` must
    assign new attributes and never write into old ones.
    """

    needs_features: bool = True
    """Whether `fit` and `shapes` get features. If not, they get None."""

    shared: bool = False
    """Whether all rows get the same factor, which a region then keeps once."""

    stores_rows: bool = False
    """Whether its state holds the features or the residuals of single fitting rows."""

    follows_errors: bool = False
    """Whether labels move it. If so, it defines `followed`, `running_state` and `with_running_state`."""

    degrees_of_freedom: float = math.inf
    """The ν of the Student-t law whose scale matrix this is, or inf for a Gaussian. Only the density score reads it."""

    n_targets: int | None = None
    """The number of targets, which the score then demands of `preds`. `fit` and `from_state` set it."""

    n_features: int | None = None
    """The number of features, which the score then demands of `features`. `fit` and `from_state` set it."""

    @property
    def is_fitted(self) -> bool:
        """Whether `shapes` can be called."""
        return self.n_targets is not None

    @abstractmethod
    def fit(self, rows: FittingRows, *, density: bool, memory_budget: int) -> None:
        """Learns from `rows`. `density` says which score will use it, and `memory_budget` is in bytes."""

    @abstractmethod
    def shapes(self, preds: Tensor, features: Tensor | None) -> Shapes:
        """Gives the shapes of a chunk of float64 `preds` `[B, m]` and `features` `[B, d]`, on this object's device.

        A row's result must not depend on the other rows. Avoid waiting for the device, since this runs for each chunk.
        """

    def check(self, preds: Tensor, features: Tensor | None) -> None:
        """Raises `ValueError` for rows that `shapes` cannot take. Gets the whole batch, in the caller's dtype."""

    def followed(self, residuals: np.ndarray) -> Self:
        """Gives a copy that has also seen these float64 `[B, m]` residuals, in their order."""
        return self

    def running_state(self) -> Tensor:
        """float64 `[k]` on the CPU: all that `followed` changes."""
        return torch.empty(0, dtype=torch.float64, device="cpu")

    def with_running_state(self, state: Tensor) -> Self:
        """Gives a copy as it was when `running_state` gave `state`."""
        return self

    def bytes_per_row(self, device: torch.device) -> int:
        """Estimates the working memory of `shapes` for each row, beyond a few copies of its inputs and its result."""
        return 0


class GlobalCovariance(Covariance, kind="global_covariance"):
    """The sample covariance of all fitting residuals: what `EllipsoidScore()` uses when it is given no other."""

    needs_features, shared = False, True
    _factor: Tensor

    def fit(self, rows: FittingRows, *, density: bool, memory_budget: int) -> None:
        self._factor = torch.linalg.cholesky(global_covariance(rows))
        self.n_targets = len(self._factor)

    def shapes(self, preds: Tensor, features: Tensor | None) -> Shapes:
        return Shapes(self._factor[None])

    def state(self) -> State:
        return {"factor": self._factor if self.is_fitted else None}

    @classmethod
    def from_state(cls, state: State) -> Self:
        covariance = cls()
        if state["factor"] is not None:
            covariance._factor, covariance.n_targets = state["factor"], len(state["factor"])
        return covariance
