"""A covariance for each row that the caller's own model predicts."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from conformal_torch.core.inputs import refuse_rows
from conformal_torch.core.settings import positive_number
from conformal_torch.regression.checks import FittingRows
from conformal_torch.regression.covariance import Covariance, Shapes

_MATRIX_FORMS = ("covariance", "scale_tril")
_STD_OF: dict[str, Callable[[Tensor], Tensor]] = {
    "std": lambda std: std,
    "variance": torch.sqrt,
    "log_variance": lambda log_variance: (log_variance / 2).exp(),
}
FORMS = (*_MATRIX_FORMS, *_STD_OF)

_SMALLEST_PIVOT = 1e-7  # As a share of the target's variance: float32 cannot tell less from zero.
_TOLERANCE = 0.02  # On correlations: what a product in bfloat16 may be off by.
_CHECKED_VALUES = 1 << 20


class PredictedCovariance(Covariance, kind="predicted_covariance"):
    """Takes each row's covariance from your own model, for `EllipsoidScore`. Pass it as `features`. It needs no `fit`.

    Calibration finds the scale, so coverage holds however wrong the predicted covariances are; better ones give smaller
    regions.

    Args:
        form: What `features` holds. `"covariance"`: symmetric, positive semi-definite `[B, m, m]`. `"scale_tril"`: its
            lower Cholesky factor, as in `torch.distributions.MultivariateNormal`. Both may be flattened to
            `[B, m * m]`. `"std"`, `"variance"` or `"log_variance"`: `[B, m]`, for uncorrelated targets.
        degrees_of_freedom: ν, if the model predicts the scale of a Student-t law. Only `density=True` reads it.

    >>> import conformal_torch as ct
    >>> score = ct.EllipsoidScore(ct.PredictedCovariance("std"))
    >>> score.score(preds=[[0.0, 0.0]], target=[[3.0, 40.0]], features=[[1.0, 10.0]])
    tensor([5.], dtype=torch.float64)
    """

    def __init__(self, form: str = "covariance", *, degrees_of_freedom: float = math.inf) -> None:
        if form not in FORMS:
            raise ValueError(f"form must be one of {', '.join(FORMS)}, got {form!r}")
        self.form = form
        self.degrees_of_freedom = positive_number(degrees_of_freedom, "degrees_of_freedom", infinite=True)

    @property
    def is_fitted(self) -> bool:
        return True

    def fit(self, rows: FittingRows, *, density: bool, memory_budget: int) -> None:
        self.check(rows.preds, rows.features)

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
            refuse_rows(bad, f"the predicted {self.form} in features {problem}", f"form= can be {', '.join(FORMS)}")

    def shapes(self, preds: Tensor, features: Tensor | None) -> Shapes:
        assert features is not None
        if self.form in _STD_OF:
            return Shapes(torch.diag_embed(_STD_OF[self.form](features)))
        matrices = features.reshape(len(preds), preds.shape[1], preds.shape[1])
        if self.form == "scale_tril":
            # A column's sign does not change the covariance, and a network's raw diagonal may have either.
            return Shapes(matrices * _diagonal(matrices).sign()[:, None, :])
        return Shapes(_semidefinite_cholesky(matrices))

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
