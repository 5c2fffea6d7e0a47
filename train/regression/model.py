"""A multi-output regressor."""

import json
import os
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from train.model import Model


class Regressor(Model):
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
    feature_median: Tensor
    feature_scale: Tensor
    target_median: Tensor
    target_scale: Tensor

    def __init__(
        self,
        feature_names: list[str],
        target_names: list[str],
        hidden: tuple[int, ...] = (128, 128),
        learning_rate: float = 3e-3,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(learning_rate, weight_decay)
        self.feature_names, self.target_names, self.hidden = feature_names, target_names, hidden
        widths = [len(feature_names), *hidden]
        layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.SiLU())]
        self.network = nn.Sequential(*layers, nn.Linear(widths[-1], len(target_names)))
        # In float64, because a column such as a time stamp varies only in digits that float32 lacks.
        for name, columns in (("feature", feature_names), ("target", target_names)):
            self.register_buffer(f"{name}_median", torch.zeros(len(columns), dtype=torch.float64))
            self.register_buffer(f"{name}_scale", torch.ones(len(columns), dtype=torch.float64))

    def setup(self, stage: str) -> None:
        if stage == "fit":
            data = self.trainer.datamodule  # type: ignore[attr-defined]
            self.feature_median, self.feature_scale = _median_and_scale(data.features[data.rows["train"]])
            self.target_median, self.target_scale = _median_and_scale(data.target[data.rows["train"]])

    def standardize(self, features: Tensor) -> Tensor:
        """float32 `[B, d]`: what the network reads, and the `features` that the score takes."""
        if features.ndim != 2 or features.shape[1] != len(self.feature_names):
            raise ValueError(
                f"features has shape {tuple(features.shape)}, but the model takes {len(self.feature_names)} features"
            )
        return ((features - self.feature_median) / self.feature_scale).masked_fill(features.isnan(), 0).float()

    def forward(self, features: Tensor) -> Tensor:
        return self.network(self.standardize(features)) * self.target_scale + self.target_median

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return {**super().predict_step(batch, batch_idx), "features": self.standardize(batch["inputs"])}

    def loss(self, preds: Tensor, target: Tensor) -> Tensor:
        return ((preds - target) / self.target_scale).square().mean()

    def quality(self, preds: Tensor, target: Tensor) -> dict[str, float]:
        return {"standardized_rmse": float(((preds - target) / self.target_scale.cpu()).square().mean().sqrt())}

    def export(self, folder: Path) -> None:
        config = {"feature_names": self.feature_names, "target_names": self.target_names, "hidden": self.hidden}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        safetensors.torch.save_file(self.state_dict(), folder / "model.safetensors")

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Reads what `export` wrote, ready to predict."""
        model = cls(**json.loads((Path(folder) / "config.json").read_text(encoding="utf-8")))
        model.load_state_dict(safetensors.torch.load_file(Path(folder) / "model.safetensors"))
        return model.requires_grad_(False).eval()


def _median_and_scale(columns: Tensor) -> tuple[Tensor, Tensor]:
    median = columns.nanmedian(dim=0).values.nan_to_num()
    scale = (columns - median).square().nanmean(dim=0).sqrt()
    return median, torch.where(scale > 0, scale, 1.0)
