"""Multi-label outputs for the set-size benchmarks, split into rows that fit, calibrate and test a score."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.data import data_folder

_PARTS = ("tune", "calibration", "test")
_HELD_OUT_SHARE = 0.15  # For each of the three parts.


class Rows(NamedTuple):
    logits: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Task:
    train_labels: Tensor
    tune: Rows
    calibration: Rows
    test: Rows


def load_task(name: str) -> Task:
    """A set of `logits/` or `features/` by name, or the path of a file laid out like those of `logits/`."""
    if name.endswith(".npz"):
        return _from_logits(Path(name))
    saved = data_folder() / "logits" / f"{name}.npz"
    return _from_logits(saved) if saved.exists() else _from_features(data_folder() / "features" / f"{name}.npz")


def _from_logits(path: Path) -> Task:
    with np.load(path) as file:
        parts = [Rows(*(torch.from_numpy(file[f"{part}_{kind}"]) for kind in Rows._fields)) for part in _PARTS]
        return Task(torch.from_numpy(file["train_labels"]), *parts)


def _from_features(path: Path) -> Task:
    with np.load(path) as file:
        features, labels = torch.from_numpy(file["features"]).float(), torch.from_numpy(file["labels"]).bool()
    held_out = int(_HELD_OUT_SHARE * len(labels))
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(labels)))
    *parts, train = order.split([held_out] * 3 + [len(labels) - 3 * held_out])
    logits = _logistic_regression(features, labels, train)
    return Task(labels[train], *(Rows(logits[rows], labels[rows]) for rows in parts))


def _logistic_regression(features: Tensor, labels: Tensor, train: Tensor) -> Tensor:
    """Logits for all rows. Rows are centred and of unit length, and the penalty is scikit-learn's default."""
    features = torch.nn.functional.normalize(features - features[train].mean(dim=0))
    x, y = features[train], labels[train].float()
    prior = ((y.sum(dim=0) + 0.5) / (len(y) + 1)).logit()
    # Each label's weights are scaled by its curvature, so that rare and common labels converge together.
    curvature = len(y) * prior.sigmoid() * (-prior).sigmoid()
    weight_scale, bias_scale = (1 + 4 * curvature / x.shape[1]).rsqrt(), curvature.rsqrt()
    free = torch.zeros(x.shape[1] + 1, y.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([free], max_iter=25, history_size=10, line_search_fn="strong_wolfe")

    def logits(rows: Tensor) -> Tensor:
        return rows @ (free[1:] * weight_scale) + prior + free[0] * bias_scale

    def loss() -> Tensor:
        optimiser.zero_grad()
        total = torch.nn.functional.binary_cross_entropy_with_logits(logits(x), y, reduction="sum")
        total = total + (free[1:] * weight_scale).square().sum() / 2
        total.backward()
        return total

    optimiser.step(loss)
    return logits(features).detach()
