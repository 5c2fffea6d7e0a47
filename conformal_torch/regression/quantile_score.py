"""The score whose regions are boxes between a model's own lower and upper quantiles."""

from typing import Self

import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_device, as_tensor, row_thresholds
from conformal_torch.core.state import State
from conformal_torch.regression.boxes import Boxes, box_scores
from conformal_torch.regression.checks import checked_preds
from conformal_torch.regression.chunks import MEMORY_BUDGET
from conformal_torch.regression.limits import Limit
from conformal_torch.regression.marginals import Marginals
from conformal_torch.regression.score import RegressionScore
from conformal_torch.regression.spread import robust_scales

_OFFSET = 0.1  # As a share of the standard deviation of the midpoints' errors.
_NARROWEST = 1e-12  # As a share of the midpoint. An interval of no width could not be stretched at all.
_SMALLEST_HALF_WIDTH = 1e-140  # The largest residual, divided by this, is still finite.


class QuantileScore(RegressionScore, kind="quantile_score"):
    """Stretches or shrinks a model's own intervals until all `m` of them hold at once.

    `preds` is `[B, m, 2]`: each target's lower and upper quantile, at any levels. One target may be `[B, 2]`. Where the
    two have crossed, they are swapped. The boxes lie around the intervals' midpoints, so they are as lopsided around
    the model's median as its quantiles are.

    It needs no `fit`: a candidate then scores its largest distance from a midpoint, in half-widths, so a threshold of
    1 gives the model's own box. `fit`, on rows that do not calibrate, learns how far off each target's intervals are,
    and gives each a least width. That makes smaller boxes if the model is too sure of some targets, or if many of its
    intervals have no width.

    Args:
        lower_limit: The least that the targets can be: one number, or one for each. `bounds` are clipped to it.
        upper_limit: The most that they can be.
        drop_missing: Leaves rows with a missing (NaN) target out of fitting and calibration, and scores them NaN.
        memory_budget: Bytes of working memory for scores and membership, beyond inputs and results.

    >>> quantiles = [[[1.0, 5.0], [10.0, 30.0]]]
    >>> QuantileScore().score(quantiles, [[6.0, 20.0]])
    tensor([1.5000], dtype=torch.float64)
    >>> [end.round(decimals=6).tolist() for end in QuantileScore(lower_limit=0).region(quantiles, 2.0).bounds()]
    [[[0.0, 0.0]], [[7.0, 40.0]]]
    """

    inputs, needs_features = "quantiles", False

    def __init__(
        self,
        *,
        lower_limit: Limit = None,
        upper_limit: Limit = None,
        drop_missing: bool = False,
        memory_budget: int = MEMORY_BUDGET,
    ) -> None:
        super().__init__(lower_limit, upper_limit, drop_missing, memory_budget)
        self._marginals: Marginals | None = None
        self._offset: Tensor | None = None

    @property
    def is_fitted(self) -> bool:
        return True

    def _fit(self, *, target: Array, preds: Array | None, features: Array | None) -> None:
        if preds is None:
            raise ValueError("a regression score learns from residuals: pass preds= to fit as well as target=")
        midpoints, half_widths = _intervals(preds)
        rows = self._fitting_rows(midpoints, target, half_widths, needs_features=True)
        assert rows.features is not None
        offset = _OFFSET * robust_scales(rows)
        self._marginals, self._offset = Marginals.of_rows(rows, rows.features + offset), offset

    def score(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        midpoints, half_widths, marginals = self._checked(preds)
        target = self._checked_target(target, midpoints)
        return box_scores(target, midpoints, half_widths, marginals, self.memory_budget)

    def region(self, preds: Array, threshold: float | Array, *, features: Array | None = None) -> Boxes:
        preds = as_tensor(preds, "preds")
        midpoints, half_widths, marginals = self._checked(preds)
        thresholds = row_thresholds(threshold, len(midpoints), midpoints.device)
        return Boxes(midpoints, thresholds, half_widths, marginals, _flat=preds.ndim == 2, **self._region_settings())

    def to(self, device: torch.device | str) -> Self:
        device = as_device(device)
        if self._marginals is not None and self._offset is not None:
            self._marginals, self._offset = self._marginals.to(device), self._offset.to(device)
        return self

    def state(self) -> State:
        return {"settings": self._stored_settings(), "marginals": self._marginals, "offset": self._offset}

    @classmethod
    def from_state(cls, state: State) -> Self:
        score = cls(**state["settings"])
        score._marginals, score._offset = state["marginals"], state["offset"]
        return score

    def _checked(self, preds: Array) -> tuple[Tensor, Tensor, Marginals]:
        """Returns the midpoints, the positive half-widths and the marginals, all on the device of `preds`."""
        midpoints, half_widths = _intervals(preds)
        m, device = midpoints.shape[1], midpoints.device
        if self._marginals is None or self._offset is None:
            least = (_NARROWEST * midpoints.abs()).clamp(min=_SMALLEST_HALF_WIDTH)
            return midpoints, half_widths.maximum(least), Marginals.unchanged(m).to(device)
        if m != len(self._offset):
            raise ValueError(f"preds has quantiles of {m} targets, but the score was fitted on {len(self._offset)}")
        return midpoints, half_widths + self._offset.to(device), self._marginals.to(device)


def _intervals(preds: Array) -> tuple[Tensor, Tensor]:
    """Reads quantiles as midpoints and half-widths, both float64 `[B, m]`."""
    quantiles = as_tensor(preds, "preds")
    if quantiles.ndim not in (2, 3) or quantiles.shape[-1] != 2:
        raise ValueError(
            f"preds has shape {tuple(quantiles.shape)}, but must be [rows, targets, 2], with each target's lower and "
            "upper quantile, or [rows, 2] for one target"
        )
    lower, upper = checked_preds(quantiles.flatten(1)).unflatten(1, (-1, 2)).unbind(dim=2)
    return (lower + upper) / 2, (upper - lower).abs() / 2
