"""A covariance for each row that the caller's own model predicts."""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from conformal_torch.core.blocks import evenly_spaced
from conformal_torch.core.inputs import refuse_rows
from conformal_torch.core.settings import positive_number
from conformal_torch.core.state import State
from conformal_torch.regression.checks import FittingRows
from conformal_torch.regression.covariance import Covariance, Shapes
from conformal_torch.regression.ellipsoids import squared_distances
from conformal_torch.regression.radial import log_determinant

_MATRIX_FORMS = ("covariance", "scale_tril")
_STD_OF: dict[str, Callable[[Tensor], Tensor]] = {
    "std": lambda std: std,
    "variance": torch.sqrt,
    "log_variance": lambda log_variance: (log_variance / 2).exp(),
}
FORMS = (*_MATRIX_FORMS, *_STD_OF)

_ADVICE = f"form= can be {', '.join(FORMS)}, and a spread that can be 0 needs a small one added"
_SMALLEST_PIVOT = 1e-7  # As a share of the target's variance: float32 cannot tell less from zero.
_SMALLEST_EIGENVALUE = 1e-5  # Of the correlations. Float32, or six digits in a table, leave less of a zero.
_TOLERANCE = 0.02  # On correlations: what a product in bfloat16 may be off by.
_CHECKED_VALUES = 1 << 20
_SHRINKAGES = (None, 0.0, 0.001, 0.01, 0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0)
_FEWEST_ROWS, _MOST_ROWS = 50, 2000


class PredictedCovariance(Covariance, kind="predicted_covariance"):
    """Takes each row's covariance from your own model, for `EllipsoidScore`. Pass it as `features`. It needs no `fit`.

    Calibration finds the scale, so coverage holds however wrong the predicted covariances are; better ones give smaller
    regions.

    Args:
        form: What `features` holds. `"covariance"`: symmetric, positive semi-definite `[B, m, m]`. `"scale_tril"`: its
            lower Cholesky factor, as in `torch.distributions.MultivariateNormal`. Both may be flattened to
            `[B, m * m]`. `"std"`, `"variance"` or `"log_variance"`: `[B, m]`, for uncorrelated targets.
        shrinkage: The share, from 0 to 1, by which each `"covariance"` is moved towards its diagonal. By default only
            singular ones are, such as those of an ensemble with no more members than targets: by m / (m + rank).
            An ensemble that is only a little larger gains from it too, and `fit` then chooses the share.
        degrees_of_freedom: ν, if the model predicts the scale of a Student-t law. Only `density=True` reads it.

    >>> import conformal_torch as ct
    >>> score = ct.EllipsoidScore(ct.PredictedCovariance("std"))
    >>> score.score(preds=[[0.0, 0.0]], target=[[3.0, 40.0]], features=[[1.0, 10.0]])
    tensor([5.], dtype=torch.float64)
    """

    def __init__(
        self, form: str = "covariance", *, shrinkage: float | None = None, degrees_of_freedom: float = math.inf
    ) -> None:
        if form not in FORMS:
            raise ValueError(f"form must be one of {', '.join(FORMS)}, got {form!r}")
        self.form = form
        self.shrinkage = None if shrinkage is None else positive_number(shrinkage, "shrinkage", zero=True)
        if self.shrinkage and (self.shrinkage > 1 or form != "covariance"):
            raise ValueError(
                f'shrinkage must be from 0 to 1, and needs form="covariance", got {shrinkage!r} and {form!r}'
            )
        self._fitted_shrinkage: float | None = None
        self.degrees_of_freedom = positive_number(degrees_of_freedom, "degrees_of_freedom", infinite=True)

    @property
    def is_fitted(self) -> bool:
        return True

    def fit(self, rows: FittingRows, *, density: bool, memory_budget: int) -> None:
        self.check(rows.preds, rows.features)
        self._fitted_shrinkage, (n, m) = None, rows.preds.shape
        if self.form == "covariance" and self.shrinkage is None and n >= _FEWEST_ROWS:
            most = min(_MOST_ROWS, max(_FEWEST_ROWS, _CHECKED_VALUES // m**2))
            some = rows.take(evenly_spaced(torch.arange(n, device=rows.preds.device), most))
            self._fitted_shrinkage = min(_SHRINKAGES, key=lambda shrinkage: _log_volume(some, shrinkage))

    def check(self, preds: Tensor, features: Tensor | None) -> None:
        assert features is not None
        rows, m = preds.shape
        shape = (rows, m, m) if self.form in _MATRIX_FORMS else (rows, m)
        if rows and features.shape[1] != math.prod(shape[1:]):
            raise ValueError(
                f"features has {features.shape[1]} values a row, but for {m} targets it must be the predicted "
                f"{self.form}, of shape {shape}; form= can be {', '.join(FORMS)}"
            )
        if features.is_meta or rows == 0:
            return
        parts = features.reshape(shape).split(max(1, _CHECKED_VALUES // features.shape[1]))
        faults = [self._faults(part.double()) for part in parts]
        for problem in faults[0]:
            bad = torch.cat([found[problem] for found in faults])
            refuse_rows(bad, f"the predicted {self.form} in features {problem}", _ADVICE)

    def shapes(self, preds: Tensor, features: Tensor | None) -> Shapes:
        assert features is not None
        if self.form in _STD_OF:
            return Shapes(torch.diag_embed(_STD_OF[self.form](features)))
        matrices = features.reshape(len(preds), preds.shape[1], preds.shape[1])
        if self.form == "scale_tril":
            # A column's sign does not change the covariance, and a network's raw diagonal may have either.
            return Shapes(matrices * _diagonal(matrices).sign()[:, None, :])
        shrinkage = self._fitted_shrinkage if self.shrinkage is None else self.shrinkage
        return Shapes(_semidefinite_cholesky(_shrunk(matrices, shrinkage)))

    def state(self) -> State:
        return {**self.settings, "fitted_shrinkage": self._fitted_shrinkage}

    @classmethod
    def from_state(cls, state: State) -> Self:
        settings: State = {"shrinkage": 0.0} | state  # Files without the key were calibrated with none.
        fitted_shrinkage = settings.pop("fitted_shrinkage", None)
        covariance = cls(**settings)
        covariance._fitted_shrinkage = fitted_shrinkage
        return covariance

    def _faults(self, values: Tensor) -> dict[str, Tensor]:
        """Names each thing that can be wrong with this form, and the rows (bool `[B]`) where it is."""
        if self.form in _STD_OF:
            std = _STD_OF[self.form](values)
            return {"gives a spread that is not positive and finite": ~((std > 0) & std.isfinite()).all(dim=1)}
        diagonal = _diagonal(values)
        if self.form == "scale_tril":
            return {
                "is not lower triangular": values.triu(1).flatten(1).any(dim=1),
                "has a zero on its diagonal": (diagonal == 0).any(dim=1),
            }
        correlations = values / diagonal.sqrt()[:, :, None] / diagonal.sqrt()[:, None, :]
        asymmetric = ((correlations - correlations.mT).abs() > _TOLERANCE).flatten(1).any(dim=1)
        _diagonal(correlations).add_(_TOLERANCE)
        return {
            "has a variance that is not positive": (diagonal <= 0).any(dim=1),
            "is not symmetric": asymmetric,
            "is not positive semi-definite": torch.linalg.cholesky_ex(correlations).info != 0,
        }


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)


def _shrunk(matrices: Tensor, shrinkage: float | None) -> Tensor:
    """Weakens the correlations. A singular matrix calls some errors impossible, and those would set the radius."""
    if shrinkage is None:
        rank, m = _rank(matrices)[:, None, None], matrices.shape[1]
        shrunk = matrices * (rank / (rank + m)).masked_fill(rank == m, 1.0)
    else:
        shrunk = matrices * (1 - shrinkage)
    _diagonal(shrunk).copy_(_diagonal(matrices))
    return shrunk


def _log_volume(rows: FittingRows, shrinkage: float | None) -> float:
    """Gives, up to a constant, the mean log volume of the ellipsoids that cover nine in ten of `rows`."""
    assert rows.features is not None
    n, m = rows.residuals.shape
    factor = _semidefinite_cholesky(_shrunk(rows.features.reshape(n, m, m), shrinkage))
    squared = squared_distances(factor, torch.zeros_like(rows.residuals), rows.residuals[:, None])[:, 0]
    return float(m / 2 * squared.sort().values[n * 9 // 10].log() + log_determinant(factor).mean())


def _rank(matrices: Tensor) -> Tensor:
    """Counts the eigenvalues of the correlations that are clearly positive, as float64 `[B]`, alike in any batch."""
    # By Sylvester's law of inertia, each gives a positive pivot once that much of the diagonal is taken away.
    rest = matrices.clone()
    _diagonal(rest).mul_(1 - _SMALLEST_EIGENVALUE)
    for j in range(matrices.shape[1] - 1):
        column = rest[:, j + 1 :, j]
        rest[:, j + 1 :, j + 1 :] -= column[:, :, None] * (column / rest[:, j, j, None])[:, None, :]
    return (_diagonal(rest) > 0).sum(dim=1).double()


def _semidefinite_cholesky(matrices: Tensor) -> Tensor:
    """Factors `[B, m, m]` matrices, made regular where they are singular. It rounds alike in any batch."""
    rest, factor = matrices.clone(), torch.zeros_like(matrices)
    smallest = _SMALLEST_PIVOT * _diagonal(matrices)
    for j in range(matrices.shape[1]):
        roots = torch.maximum(_diagonal(rest)[:, j:], smallest[:, j:]).sqrt()
        # An entry is at most its row's root, unless rounding made the matrix indefinite. The excess would snowball.
        column = (rest[:, j + 1 :, j] / roots[:, :1]).clamp(-roots[:, 1:], roots[:, 1:])
        factor[:, j, j], factor[:, j + 1 :, j] = roots[:, 0], column
        rest[:, j + 1 :, j + 1 :] -= column[:, :, None] * column[:, None, :]
    return factor
