"""How hard each target of each row is to predict: what a normalized copula score divides residuals by."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn.functional import mse_loss

from conformal_torch.regression.checks import FittingRows
from conformal_torch.regression.learned_state import LearnedState
from conformal_torch.regression.network import Network, Training, network_inputs, train_network
from conformal_torch.regression.spread import robust_scales

_DEFAULT_OFFSET = 0.1  # Of the residuals' standard deviation.
_NEGLIGIBLE_ERROR = 1e-3  # Likewise. It keeps the log of an exact prediction's error finite.
_LARGEST_LOG_RATIO = 12.0


@dataclass(frozen=True, eq=False)
class Difficulty(LearnedState, kind="copula_difficulty"):
    """The difficulty is exp(g(x)) + β, where the network g predicts the log of each relative absolute residual."""

    network: Network
    offset: Tensor
    """`[m]`: β, relative to each target's typical absolute residual."""

    @classmethod
    def of(cls, rows: FittingRows, offset: float | None, training: Training) -> Self:
        """Learns from `rows`. `offset` is β in the targets' units, and None takes it from the residuals."""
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
        """Predicts the difficulty of each target, as positive float64 `[B, m]`."""
        log_ratios = self.network(network_inputs(preds, features))
        return log_ratios.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO).exp() + self.offset
