"""Copula boxes as the literature builds them. They have NO coverage guarantee, and are here to be compared with."""

import copy
from typing import Self

from torch import Tensor

from conformal_torch.core.inputs import Array
from conformal_torch.core.level import exact_alpha
from conformal_torch.regression.boxes import Boxes
from conformal_torch.regression.checks import fitting_rows
from conformal_torch.regression.copula_score import CopulaScore

COPULAS = ("empirical", "independent", "gumbel")
_MOST_PARTNERS = 64


class UnguaranteedCopula:
    """Boxes with **no coverage guarantee**, for comparison with `ConformalPredictor(CopulaScore())`.

    As in Messoudi, Destercke and Rousseau (2021, 2022), each target's distribution is learned on the calibration rows
    themselves, and a copula turns 1 − α into one level u for all `m` targets:

    - `"empirical"`, the published SEC and NEC: the u at which the share of calibration rows covered is nearest 1 − α.
    - `"independent"`: u = (1 − α)^(1/m).
    - `"gumbel"`: u = (1 − α)^(m^(−1/θ)), with θ = 1 / (1 − τ) from the mean Kendall's τ between targets.

    No interval passes the largest calibration residual, so 30 rows and 16 independent targets cover 59% at best.
    `score` is a fitted `CopulaScore`, of which only the normalisation is used. It cannot be saved, and takes no groups.

    >>> import torch
    >>> import conformal_torch as ct
    >>> errors = torch.randn(2, 4000, 16, generator=torch.Generator().manual_seed(0))
    >>> preds = torch.zeros(4000, 16)
    >>> score = ct.CopulaScore().fit(preds=preds, target=errors[0])
    >>> published = ct.UnguaranteedCopula(score).calibrate(preds[:30], errors[1, :30])
    >>> bool(published.predict(preds[30:], alpha=0.1).contains(errors[1, 30:]).double().mean() < 0.8)
    True
    """

    def __init__(self, score: CopulaScore, copula: str = "empirical") -> None:
        if not isinstance(score, CopulaScore):
            raise ValueError(f"score must be a CopulaScore, got {score!r}")
        if copula not in COPULAS:
            raise ValueError(f"copula must be one of {', '.join(COPULAS)}, got {copula!r}")
        self.score, self.copula = score, copula
        self._calibration: tuple[CopulaScore, Tensor] | None = None

    def calibrate(self, preds: Array, target: Array, *, features: Array | None = None) -> Self:
        """Learns both the marginals and the copula from these `[n, m]` rows, and returns self."""
        score = copy.copy(self.score)
        score.region(preds, 0.0, features=features)  # Checks the rows against the fit.
        rows = fitting_rows(preds, target, features, needs_features=score.normalized, drop_missing=score.drop_missing)
        score.to(rows.preds.device)
        score._marginals = score._marginals_of(rows, score._difficulty)
        sizes = rows.residuals.abs() / score._difficulties(score._difficulty, rows.preds, rows.features)
        self._calibration = score, score._marginals.level(sizes).cpu()
        return self

    def level(self, alpha: float = 0.1) -> float:
        """Finds the level u that all targets share."""
        coverage, levels = float(1 - exact_alpha(alpha)), self._calibrated()[1]
        n, m = levels.shape
        if self.copula == "empirical":
            candidates, counts = levels.amax(dim=1).unique(return_counts=True)
            return float(candidates[(counts.cumsum(dim=0).double() / n - coverage).abs().argmin()])
        inverse_theta = 1 - max(0.0, _mean_kendall_tau(levels)) if self.copula == "gumbel" and m > 1 else 1.0
        return min(coverage ** (m**-inverse_theta), n / (n + 1))

    def predict(self, preds: Array, *, alpha: float = 0.1, features: Array | None = None) -> Boxes:
        """Gives boxes that aim at a coverage of 1 − `alpha`, and may fall far short of it."""
        return self._calibrated()[0].region(preds, self.level(alpha), features=features)

    def _calibrated(self) -> tuple[CopulaScore, Tensor]:
        if self._calibration is None:
            raise ValueError("the copula is not calibrated: call calibrate(preds, target) first")
        return self._calibration


def _mean_kendall_tau(values: Tensor) -> float:
    """Averages Kendall's τ over all pairs of columns. Each row meets a bounded number of others, for linear time."""
    n, m = values.shape
    shifts = range(1, n, max(1, n // _MOST_PARTNERS))
    agreement = 0.0
    for shift in shifts:
        signs = (values - values.roll(shift, dims=0)).sign()
        agreement += float(signs.sum(dim=1).square().sum() - signs.square().sum())
    return agreement / (len(shifts) * n * m * (m - 1))
