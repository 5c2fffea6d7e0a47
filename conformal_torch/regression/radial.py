"""How an ellipsoid score depends on the Mahalanobis distance, and the radius that a threshold gives."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_FEW_VALUES = 4096


def sum_columns(values: Tensor) -> Tensor:
    """Sums over the last dimension, in one order: that of `torch.sum` changes with the other dimensions."""
    if values.is_cpu and values.numel() <= _FEW_VALUES:
        return values.cumsum(dim=-1).select(-1, -1).contiguous()  # The same order, in one call.
    total = values[..., 0].clone()
    for column in values.unbind(dim=-1)[1:]:
        total += column
    return total


def log_determinant(factor: Tensor) -> Tensor:
    """`[B]`: log det L of triangular factors `[B, m, m]`, which is half the log determinant of the covariance."""
    return sum_columns(factor.diagonal(dim1=1, dim2=2).contiguous().log())


def log_unit_ball(m: int) -> float:
    """Computes the log volume of the unit ball in `m` dimensions."""
    return m / 2 * math.log(math.pi) - math.lgamma(m / 2 + 1)


@dataclass  # Not frozen, because Lightning refuses to collect a prediction that holds a frozen dataclass.
class Radial:
    """The score is the distance itself or, with `density`, the negative log density of a Gaussian or Student-t law."""

    m: int
    density: bool = False
    degrees_of_freedom: float = math.inf

    def lowest(self, factor: Tensor) -> Tensor:
        """`[B]`: the score of the centre."""
        if not self.density:
            return factor.new_zeros(len(factor))
        nu, half = self.degrees_of_freedom, self.m / 2
        if math.isinf(nu):
            return log_determinant(factor) + half * math.log(2 * math.pi)
        return log_determinant(factor) + (
            half * math.log(nu * math.pi) + math.lgamma(nu / 2) - math.lgamma(nu / 2 + half)
        )

    def score(self, squared: Tensor, lowest: Tensor | float) -> Tensor:
        """Turns squared distances into scores. `lowest` is broadcast against them."""
        nu = self.degrees_of_freedom
        if not self.density:
            # On the CPU, torch's root can be off by a bit, and a score would then depend on the device.
            return torch.from_numpy(np.sqrt(squared.numpy())) if squared.is_cpu else squared.sqrt()
        return lowest + (squared * 0.5 if math.isinf(nu) else (squared * (1 / nu)).log1p() * ((nu + self.m) / 2))

    def radius(self, threshold: Tensor, lowest: Tensor) -> Tensor:
        """Finds the distance that scores `threshold`, or 0 where even the centre scores more."""
        nu, excess = self.degrees_of_freedom, (threshold - lowest).clamp(min=0)
        if not self.density:
            return excess
        return torch.sqrt(2 * excess if math.isinf(nu) else nu * torch.expm1(excess * (2 / (nu + self.m))))
