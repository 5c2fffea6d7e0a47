"""The perceptron that `train/` exports for a table of numbers."""

import json
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_SETTINGS = ("feature_names", "target_names", "hidden")


class Perceptron(nn.Module):
    """Maps raw features `[B, d]` to targets `[B, m]` in their own units. A missing feature (NaN) gets the median."""

    feature_median: Tensor
    feature_scale: Tensor
    target_median: Tensor
    target_scale: Tensor

    def __init__(self, feature_names: list[str], target_names: list[str], hidden: Sequence[int], **more: Any) -> None:
        super().__init__(**more)
        self.feature_names, self.target_names, self.hidden = feature_names, target_names, hidden
        widths = [len(feature_names), *hidden]
        layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.SiLU())]
        self.network = nn.Sequential(*layers, nn.Linear(widths[-1], len(target_names))).float()
        # In float64, because a column such as a time stamp varies only in digits that float32 lacks.
        for name, columns in (("feature", feature_names), ("target", target_names)):
            self.register_buffer(f"{name}_median", torch.zeros(len(columns), dtype=torch.float64, device="cpu"))
            self.register_buffer(f"{name}_scale", torch.ones(len(columns), dtype=torch.float64, device="cpu"))

    def standardize(self, features: Tensor) -> Tensor:
        """float32 `[B, d]`: what the network reads, and the `features` that the score takes."""
        if features.ndim != 2 or features.shape[1] != len(self.feature_names):
            raise ValueError(
                f"features has shape {tuple(features.shape)}, but the model takes {len(self.feature_names)} features"
            )
        return ((features - self.feature_median) / self.feature_scale).masked_fill(features.isnan(), 0).float()

    def forward(self, features: Tensor) -> Tensor:
        inputs = self.standardize(features).to(next(self.network.parameters()).dtype)
        return self.network(inputs) * self.target_scale + self.target_median

    def export(self, folder: Path) -> None:
        """Writes the names, the widths and the weights."""
        config = {name: getattr(self, name) for name in _SETTINGS}
        (folder / _CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        safetensors.torch.save_file(self.state_dict(), folder / _WEIGHTS)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Reads what `export` wrote, ready to predict."""
        try:
            # On the meta device, a wrong width allocates nothing and the random state stays as it is.
            with torch.device("meta"):
                model = cls(**json.loads(Path(folder, _CONFIG).read_text(encoding="utf-8")))
            weights = safetensors.torch.load(Path(folder, _WEIGHTS).read_bytes())
            model.load_state_dict(weights, assign=True)
        except (TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise ValueError(f"cannot load the regressor in {folder}: {error}") from error
        return model.requires_grad_(False).eval()


def is_regressor_folder(folder: str) -> bool:
    """Says whether `Perceptron.export` wrote this folder."""
    try:
        return set(json.loads(Path(folder, _CONFIG).read_text(encoding="utf-8"))) == set(_SETTINGS)
    except (OSError, TypeError, ValueError):
        return False


def standardized_names(feature_names: Sequence[str]) -> list[str]:
    """Names the score's features. The names differ from the raw columns', so that those never stand in for them."""
    return [f"standardized_{name}" for name in feature_names]


class TableModel:
    """An exported regressor, with the attributes by which the command reads a `TextModel`."""

    is_regressor, is_single_label, max_length, tokenizer = True, False, None, None

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self._device = name, device if device.type == "cuda" else torch.device("cpu")
        # In float64, the batch moves no digit that the command compares when it looks for rows that were used before.
        self.module = Perceptron.load(name).to(self._device, torch.float64)
        self.names, self.input_names = self.module.target_names, self.module.feature_names
        self.feature_names = standardized_names(self.input_names)

    def outputs(self, texts: Sequence[str], kind: str, places: Sequence[str]) -> Tensor:
        """Refuses texts."""
        raise ValueError(f"{self.name} is a regressor for tables, and reads no text: give it rows of numbers")

    def outputs_and_features(self, inputs: Tensor, places: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Gives the predictions and the score's features on the CPU. `places` name the rows in an error."""
        inputs = inputs.to(self._device)
        preds, features = self.module(inputs).cpu(), self.module.standardize(inputs).cpu()
        if (broken := ~torch.cat([preds, features], dim=1).isfinite()).any():
            place = places[int(broken.nonzero()[0, 0])]
            raise ValueError(f"{place}: the model's outputs are not finite; is a feature far too large?")
        return preds, features
