"""Local ellipsoid scores the usual way, one row at a time: what the speed benchmarks and the tests compare with."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

import conformal_torch as ct

SHAPES = ((8_000, 64, 16, 400), (8_000, 64, 8, 50), (50_000, 14, 4, 100))
"""Fitting rows, features, targets and neighbours."""


@dataclass(frozen=True)
class Residuals:
    """Rows whose predictions are zero."""

    features: Tensor
    target: Tensor
    preds: Tensor

    @classmethod
    def generate(cls, rows: int, features: int, targets: int, seed: int) -> Self:
        """Standard normal values, in float64."""
        random = np.random.default_rng(seed)
        target = torch.from_numpy(random.normal(size=(rows, targets)))
        return cls(torch.from_numpy(random.normal(size=(rows, features))), target, torch.zeros_like(target))

    def first(self, rows: int) -> Self:
        return type(self)(*(values[:rows] for values in vars(self).values()))

    def to(self, device: str) -> Self:
        return type(self)(*(values.to(device) for values in vars(self).values()))


def loop_scores(fitting: Residuals, new: Residuals, k: int, local_weight: float = 0.95) -> Tensor:
    """With scikit-learn's neighbours, and NumPy's covariance and inverse."""
    known = fitting.target.numpy()
    neighborhoods = NearestNeighbors(n_neighbors=k).fit(fitting.features.numpy()).kneighbors(new.features.numpy())[1]
    shared, squared = (1 - local_weight) * np.atleast_2d(np.cov(known, rowvar=False)), np.empty(len(new.target))
    for row, residual in enumerate(new.target.numpy()):
        precision = np.linalg.inv(shared + local_weight * np.cov(known[neighborhoods[row]], rowvar=False))
        squared[row] = residual @ precision @ residual
    return torch.from_numpy(np.sqrt(squared))


def batched_scores(fitting: Residuals, new: Residuals, k: int, local_weight: float = 0.95) -> Tensor:
    """The same from this library, fit included."""
    return ct.EllipsoidScore(ct.LocalCovariance(k, local_weight)).fit(**vars(fitting)).score(**vars(new))
