"""A covariance for each row, from a small network that is trained on the fitting residuals."""

from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor

from conformal_torch.core.settings import positive_number, true_or_false
from conformal_torch.core.state import State
from conformal_torch.regression.checks import FittingRows
from conformal_torch.regression.covariance import Covariance, Shapes
from conformal_torch.regression.network import Network, Training, network_inputs, train_network
from conformal_torch.regression.radial import sum_columns
from conformal_torch.regression.spread import global_covariance

MOST_COUPLED_TARGETS = 32
"""With more targets, the network only scales the global covariance's axes: m² outputs would be too many to learn."""

_LARGEST_LOG_SCALE = 12.0
_COUPLING_RATE = 0.3  # Couplings far outnumber scales, and would overfit before the scales have settled.


class LearnedCovariance(Covariance, kind="learned_covariance"):
    """Predicts each row's covariance from its `features` and `preds`, for `EllipsoidScore`.

    The mean of three networks with two hidden layers corrects the global covariance. Each starts with no correction,
    minimises a Student-t loss, which outliers cannot dominate, and stops when the third of the fitting rows that it
    holds out no longer improves. Each third is consecutive, so keep rows that have a time order in that order. With few
    rows, or features that say nothing, the result stays near the global covariance.
    Coverage holds however badly it learns, if the fitting rows are not the calibration rows. Of more than 100,000
    fitting rows, the networks see a random 100,000.

    With many targets, use it with `density=True`: otherwise a few hard rows get regions so large that they make up
    nearly all of the mean volume. A saved score holds the network, and each feature's range, but no fitting rows.

    Args:
        shift: Also learn where the model is biased, and move each centre there. Regions get smaller if the bias
            follows the features, but are no longer centred on `preds` and need not hold them.
        hidden: The width of each hidden layer, up to 1,024.
        degrees_of_freedom: ν of the Student-t loss and of the density score. Lower is more tolerant of outliers.
        max_steps: The most optimiser steps of each network, on 256 rows a step.
        learning_rate: The step size of AdamW. A fit that diverges raises `ValueError`.
        seed: The seed of the training. The global random state is neither read nor changed.

    >>> import conformal_torch as ct
    >>> generator = torch.Generator().manual_seed(0)
    >>> noise = torch.rand(500, 1, generator=generator) + 0.05
    >>> target = noise * torch.randn(500, 2, generator=generator)
    >>> score = ct.EllipsoidScore(ct.LearnedCovariance(max_steps=60))
    >>> score = score.fit(preds=torch.zeros(500, 2), target=target, features=noise)
    >>> quiet, noisy = score.region(torch.zeros(2, 2), 2.0, features=[[0.1], [1.0]]).log_size()
    >>> bool(quiet < noisy - 1)
    True
    """

    _network: Network
    _global_factor: Tensor

    def __init__(
        self,
        *,
        shift: bool = False,
        hidden: int = 64,
        degrees_of_freedom: float = 4.0,
        max_steps: int = 1000,
        learning_rate: float = 6e-3,
        seed: int = 0,
    ) -> None:
        self.shift = true_or_false(shift, "shift")
        self.degrees_of_freedom = positive_number(degrees_of_freedom, "degrees_of_freedom")
        self._training = Training(hidden, max_steps, learning_rate, seed)

    def fit(self, rows: FittingRows, *, density: bool, memory_budget: int) -> None:
        factor = torch.linalg.cholesky(global_covariance(rows))
        whitened = torch.linalg.solve_triangular(factor, rows.residuals.T, upper=False).T
        m = len(factor)
        outputs = 1 + 2 * m + (m * (m - 1) // 2 if m <= MOST_COUPLED_TARGETS else 0)
        network = train_network(
            network_inputs(rows.preds, rows.features), whitened, outputs, self._loss, self._training
        )
        self._keep(network, factor)

    def shapes(self, preds: Tensor, features: Tensor | None) -> Shapes:
        m = preds.shape[1]
        log_scales, shift, couplings = _read_outputs(self._network(network_inputs(preds, features)), m)
        # The factor is G D (I + C)⁻¹ for the global factor G, scales D and couplings C. Solving for it column by column
        # takes only elementwise operations, which, unlike BLAS, round alike in any batch.
        factor = self._global_factor * log_scales.exp()[:, None, :]
        if couplings is not None:
            # NumPy rounds the same, and takes a fifth of the time for each small step.
            solved: Any = factor.numpy() if factor.is_cpu else factor
            pairs: Any = couplings.numpy() if factor.is_cpu else couplings
            for column in range(m - 1, 0, -1):
                solved[:, column:, :column] -= solved[:, column:, column, None] * pairs[:, None, column, :column]
        return Shapes(factor, sum_columns(factor * shift[:, None, :]) if self.shift else None)

    def bytes_per_row(self, device: torch.device) -> int:
        return 8 * (8 * self._network.width + 2 * self._global_factor.numel())

    def state(self) -> State:
        fitted = {"network": self._network, "global_factor": self._global_factor} if self.is_fitted else {}
        return {"settings": self.settings, **fitted}

    @classmethod
    def from_state(cls, state: State) -> Self:
        covariance = cls(**state["settings"])
        if "network" in state:
            covariance._keep(state["network"], state["global_factor"])
        return covariance

    @property
    def settings(self) -> State:
        return {"shift": self.shift, **asdict(self._training), "degrees_of_freedom": self.degrees_of_freedom}

    def _keep(self, network: Network, global_factor: Tensor) -> None:
        self._network, self._global_factor = network, global_factor
        self.n_targets, self.n_features = len(global_factor), len(network.weights[0]) - len(global_factor)

    def _loss(self, outputs: Tensor, whitened: Tensor) -> Tensor:
        """Computes the mean negative log density of a Student-t law, up to a constant."""
        m, nu = whitened.shape[1], self.degrees_of_freedom
        log_scales, shift, couplings = _read_outputs(outputs, m)
        standard = whitened * (-log_scales).exp()
        if couplings is not None:
            standard = standard + (couplings * standard[:, None, :]).sum(dim=2)
        if self.shift:
            standard = standard - shift
        return ((nu + m) / 2 * (standard.square().sum(dim=1) / nu).log1p() + log_scales.sum(dim=1)).mean()


def _read_outputs(outputs: Tensor, m: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Reads the outputs as log scales and whitened shifts `[B, m]`, and strictly lower couplings `[B, m, m]` if any.

    The first output scales all targets at once, so that a row's overall difficulty is learned from all its residuals.
    """
    shared, own, shift, pairs = outputs.split([1, m, m, outputs.shape[1] - 1 - 2 * m], dim=1)
    log_scales = (shared + own).clamp(-_LARGEST_LOG_SCALE, _LARGEST_LOG_SCALE)
    if pairs.shape[1] == 0:
        return log_scales, shift, None
    row, column = torch.tril_indices(m, m, offset=-1, device=outputs.device)
    couplings = outputs.new_zeros(len(outputs), m * m).index_copy(1, row * m + column, _COUPLING_RATE * pairs)
    return log_scales, shift, couplings.view(len(outputs), m, m)
