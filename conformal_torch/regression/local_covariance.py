"""Each row's covariance from the residuals of its nearest fitting rows."""

import math
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Literal, Self

import torch
from torch import Tensor

from conformal_torch.core.errors import warn
from conformal_torch.core.state import State
from conformal_torch.regression import kernels
from conformal_torch.regression.checks import FittingRows
from conformal_torch.regression.covariance import Covariance, Shapes
from conformal_torch.regression.local_tuning import blended_factors, tune
from conformal_torch.regression.spread import global_covariance

_DEFAULT_WEIGHT = 0.95
_MANY_NEIGHBORS = 2000


class LocalCovariance(Covariance, kind="local_covariance"):
    """Σ = λ · (covariance of the k nearest fitting rows' residuals) + (1 − λ) · (covariance of all of them).

    With `EllipsoidScore` this is the normalised local ellipsoid (NLE). Neighbours are exact, by Euclidean distance in
    `features` as given, so standardise features whose units differ. Ties go to the earlier fitting row.

    **A saved calibration holds the fitting rows' features and residuals.** Share it as you would share those.

    Args:
        neighbors: k, as a share of the fitting rows (a float, rounded up), as a count (an int), or `"auto"` to choose
            by leave-one-out on the fitting rows. A share that comes to more than 2,000 warns, because it is slow.
        local_weight: λ, from 0 to 1. If left out it is 0.95, or is chosen too when `neighbors` is `"auto"`.

    After the fit, `score.covariance.n_neighbors` and `.local_weight` are the values in use.

    >>> import conformal_torch as ct
    >>> x = torch.linspace(0, 1, 1000)
    >>> noisier_to_the_right = x[:, None] * torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
    >>> score = ct.EllipsoidScore(ct.LocalCovariance(neighbors=50))
    >>> score = score.fit(preds=torch.zeros(1000, 2), target=noisier_to_the_right, features=x)
    >>> left, right = score.region(torch.zeros(2, 2), threshold=2.0, features=[0.1, 0.9]).log_size().exp()
    >>> bool(right > 10 * left)
    True
    """

    stores_rows = True
    n_neighbors: int
    _features: Tensor
    _residuals: Tensor
    _overall: Tensor

    def __init__(self, neighbors: int | float | Literal["auto"] = 0.05, local_weight: float | None = None) -> None:
        self.neighbors = _checked_neighbors(neighbors)
        self.local_weight = _checked_weight(_DEFAULT_WEIGHT if local_weight is None else local_weight)
        self._tunes_weight = self.neighbors == "auto" and local_weight is None
        self._searches: dict[torch.device, kernels.Search] = {}  # Shared with the copies that `to` makes.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_searches": {}}  # An index cannot be pickled, and is quickly built again.

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def fit(self, rows: FittingRows, *, density: bool, memory_budget: int) -> None:
        assert rows.features is not None
        n, overall = len(rows.residuals), global_covariance(rows)
        if self.neighbors == "auto":
            weight = None if self._tunes_weight else self.local_weight
            self.n_neighbors, self.local_weight = tune(
                rows.features, rows.residuals, overall, weight, density=density, memory_budget=memory_budget
            )
        elif isinstance(self.neighbors, float):
            # From the decimal that the caller wrote: in floats, 0.07 × 100 rounds up to 8.
            self.n_neighbors = max(2, math.ceil(Fraction(str(self.neighbors)) * n))
            if self.n_neighbors > _MANY_NEIGHBORS:
                warn(
                    f"neighbors={self.neighbors} of {n:,} fitting rows gives every row {self.n_neighbors:,} "
                    'neighbours, which is slow: set neighbors to a count, such as 200, or to "auto". The count '
                    f"{self.n_neighbors} keeps this choice without the warning"
                )
        else:
            self.n_neighbors = min(self.neighbors, n)
            if self.neighbors > n:
                warn(f"neighbors={self.neighbors}, but there are only {n} fitting rows: every row uses all of them")
        self._keep(rows.features, rows.residuals, overall)

    def shapes(self, preds: Tensor, features: Tensor | None) -> Shapes:
        assert features is not None
        if (search := self._searches.get(features.device)) is None:
            search = self._searches[features.device] = kernels.neighbor_search(self._features, self.n_neighbors)
        neighbors = search(features, self.n_neighbors)
        return Shapes(blended_factors(self._residuals, neighbors, self.local_weight, self._overall))

    def to(self, device: torch.device | str) -> Self:
        moved = super().to(device)
        # An index holds the features on its device, so only the one that is needed next is kept.
        for other in self._searches.keys() - ({moved._features.device} if self.is_fitted else set()):
            self._searches.pop(other, None)
        return moved

    def bytes_per_row(self, device: torch.device) -> int:
        n, d = self._features.shape
        return kernels.neighbor_bytes(n, d, self.n_neighbors, len(self._overall), device)

    def state(self) -> State:
        state = {"neighbors": self.neighbors, "local_weight": self.local_weight, "tunes_weight": self._tunes_weight}
        if not self.is_fitted:
            return state
        # Features that came as float32 are stored so, at half the size.
        narrow = self._features.float()
        return state | {
            "n_neighbors": self.n_neighbors,
            "features": narrow if torch.equal(narrow.double(), self._features) else self._features,
            "residuals": self._residuals,
            "overall": self._overall,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        covariance = cls(state["neighbors"], state["local_weight"])
        covariance._tunes_weight = state["tunes_weight"]
        if "features" in state:
            covariance.n_neighbors = state["n_neighbors"]
            covariance._keep(state["features"].double(), state["residuals"], state["overall"])
            if not 1 <= state["n_neighbors"] <= len(state["features"]):
                raise ValueError(f"it asks for {state['n_neighbors']} neighbours among {len(state['features'])} rows")
        return covariance

    def _keep(self, features: Tensor, residuals: Tensor, overall: Tensor) -> None:
        if len(features) != len(residuals):  # The kernels index one by the other, unchecked.
            raise ValueError(f"it has features of {len(features)} rows, but residuals of {len(residuals)}")
        self._features, self._residuals, self._overall = features.contiguous(), residuals.contiguous(), overall
        self.n_features, self.n_targets = features.shape[1], residuals.shape[1]
        self._searches = {}


def _checked_neighbors(neighbors: object) -> float | int | Literal["auto"]:
    if isinstance(neighbors, str) and neighbors == "auto":
        return "auto"
    if isinstance(neighbors, Real) and not isinstance(neighbors, bool):
        if isinstance(neighbors, Integral) and int(neighbors) >= 1:
            return int(neighbors)
        if 0 < float(neighbors) <= 1:
            return float(str(neighbors)) if hasattr(neighbors, "dtype") else float(neighbors)
    raise ValueError(
        'neighbors must be a share of the fitting rows (a float above 0, up to 1.0), a count (an int), or "auto", '
        f"got {neighbors!r}"
    )


def _checked_weight(weight: object) -> float:
    if not isinstance(weight, Real) or not 0 <= float(weight) <= 1:
        raise ValueError(f"local_weight must be a number from 0 to 1, got {weight!r}")
    return float(weight)
