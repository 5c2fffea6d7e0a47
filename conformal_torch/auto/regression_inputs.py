"""Prepares predictions and features for the regression score that was chosen."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.regression.checks import checked_preds
from conformal_torch.regression.learned_state import LearnedState


@dataclass(eq=False)
class RegressionInputs(LearnedState, kind="auto_regression_inputs"):
    """Corrects the predictions' bias, and fills the gaps in the features. Without features, `preds` stand in."""

    feature_means: Tensor | None
    """`[d]`, or None if the score gets no features."""
    bias: Tensor | None = None
    """`[m]`: what is added to the predictions."""

    def __call__(self, preds: Array, features: Array | None) -> dict[str, Any]:
        """Gives the arguments `preds` and `features` of the score."""
        if self.bias is not None:
            given = as_tensor(preds, "preds")
            preds = checked_preds(given, len(self.bias)) + self.bias.to(given.device)
            preds = preds[:, 0] if given.ndim == 1 and len(self.bias) == 1 else preds
        return {"preds": preds, "features": preds if self.feature_means is None else self._filled(features)}

    def _filled(self, features: Array | None) -> Tensor | None:
        assert self.feature_means is not None
        if features is None:
            return None
        tensor = as_tensor(features, "features")
        fits = (
            tensor.ndim > 0 and tensor.layout == torch.strided and tensor.shape[1:].numel() == len(self.feature_means)
        )
        if not fits or tensor.is_meta or not tensor.isnan().any():
            return tensor  # The score says what is wrong with those that do not fit.
        table = tensor.reshape(len(tensor), -1).double()
        return table.where(~table.isnan(), self.feature_means.to(table.device))


def feature_means(features: Array) -> Tensor:
    """Gives the mean of each feature's finite values, as float64 `[d]`. It is 0 for a feature that has none."""
    tensor = as_tensor(features, "features").to_dense()
    table = torch.atleast_1d(tensor)[..., None].flatten(1)
    known = table.isfinite()
    return table.where(known, 0).sum(dim=0, dtype=torch.float64) / known.sum(dim=0).clamp(min=1)
