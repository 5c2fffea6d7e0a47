"""How hard each target of each row is to predict: what a normalized copula score divides residuals by."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from conformal_torch.core.state import State, Storable
from conformal_torch.regression.checks import FittingRows
from conformal_torch.regression.network import Network, Training, network_inputs, train_network
from conformal_torch.regression.spread import target_scales

_DEFAULT_OFFSET = 0.1  # Of the residuals' standard deviation.
_NEGLIGIBLE_ERROR = 1e-3  # Likewise. It keeps the log of an exact prediction's error finite.
_LARGEST_LOG_RATIO = 12.0
_MOST_TIMES_DECILE = 100


def robust_scales(rows: FittingRows) -> Tensor:
    """`target_scales`, but at most a multiple of the residuals' top decile, so that a few wild values cannot set it."""
    scales = target_scales(rows)
    decile = rows.residuals.abs().sort(dim=0).values[len(rows.residuals) * 9 // 10]
    return scales.where(decile == 0, torch.minimum(scales, _MOST_TIMES_DECILE * decile))


@dataclass(frozen=True, eq=False)
class Difficulty(Storable, kind="copula_difficulty"):
    """exp(g(x)) + β, where the network g predicts the log of each absolute residual, relative to its typical size."""

    network: Network
    offset: Tensor
    """`[m]`: β, relative to each target's typical absolute residual."""

    @classmethod
    def of(cls, rows: FittingRows, offset: float | None, training: Training) -> Self:
        """`offset` is β in the targets' units; None takes it from each target's residuals."""
        scales = robust_scales(rows)
        logs = (rows.residuals.abs() / scales + _NEGLIGIBLE_ERROR).log()
        typical = logs.mean(dim=0)
        inputs = network_inputs(rows.preds, rows.features)
        network = train_network(inputs, logs - typical, len(scales), mse_loss, training)
        return cls(network, (_DEFAULT_OFFSET if offset is None else offset / scales) / typical.exp())

    @property
    def n_features(self) -> int:
        return len(self.network.weights[0]) - len(self.offset)

    def __call__(self, preds: Tensor, features: Tensor) -> Tensor:
        """float64 `[B, m]`, positive."""
        log_ratios = self.network(network_inputs(preds, features))
        return log_ratios.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO).exp() + self.offset

    def to(self, device: torch.device | str) -> "Difficulty":
        """This difficulty on `device`."""
        return Difficulty(self.network.to(device), self.offset.to(device))

    def state(self) -> State:
        return {"network": self.network, "offset": self.offset}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(state["network"], state["offset"])
