"""A multi-output regressor."""

from typing import Any

import torch
from torch import Tensor

from conformal_torch.models.regressor import Perceptron
from train.model import Model


class Regressor(Perceptron, Model):
    """A multilayer perceptron from raw features `[B, d]` to targets `[B, m]` in their own units.

    It standardises both by the training rows, and gives a missing feature (NaN) the training median.

    Args:
        feature_names: The input columns, in order.
        target_names: The output columns, in order.
        hidden: The width of each hidden layer.
        learning_rate: AdamW's peak rate.
        weight_decay: AdamW's decay of the weight matrices.
    """

    task = "regression"

    def __init__(
        self,
        feature_names: list[str],
        target_names: list[str],
        hidden: tuple[int, ...] = (128, 128),
        learning_rate: float = 3e-3,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(feature_names, target_names, hidden, learning_rate=learning_rate, weight_decay=weight_decay)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            data = self.trainer.datamodule  # type: ignore[attr-defined]
            self.feature_median, self.feature_scale = _median_and_scale(data.features[data.rows["train"]])
            self.target_median, self.target_scale = _median_and_scale(data.target[data.rows["train"]])

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return {**super().predict_step(batch, batch_idx), "features": self.standardize(batch["inputs"])}

    def loss(self, preds: Tensor, target: Tensor) -> Tensor:
        return ((preds - target) / self.target_scale).square().mean()

    def quality(self, preds: Tensor, target: Tensor) -> dict[str, float]:
        return {"standardized_rmse": float(((preds - target) / self.target_scale.cpu()).square().mean().sqrt())}


def _median_and_scale(columns: Tensor) -> tuple[Tensor, Tensor]:
    median = columns.nanmedian(dim=0).values.nan_to_num()
    scale = (columns - median).square().nanmean(dim=0).sqrt()
    return median, torch.where(scale > 0, scale, 1.0)
