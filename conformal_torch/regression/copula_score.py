"""The score whose regions are boxes: Messoudi, Destercke and Rousseau's SEC and NEC, with the guarantee kept."""

from typing import Self

import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_device, as_tensor, row_thresholds
from conformal_torch.core.settings import positive_number, true_or_false, whole_number
from conformal_torch.core.state import State
from conformal_torch.regression.boxes import Boxes, box_chunks, box_scores
from conformal_torch.regression.checks import FittingRows, checked_features, checked_preds
from conformal_torch.regression.chunks import MEMORY_BUDGET
from conformal_torch.regression.copula_difficulty import Difficulty
from conformal_torch.regression.limits import Limit
from conformal_torch.regression.marginals import Marginals
from conformal_torch.regression.network import Training
from conformal_torch.regression.score import RegressionScore


class CopulaScore(RegressionScore, kind="copula_score"):
    """Gives one interval for each target, such that all of them hold at once.

    `fit` learns the distribution of each target's absolute residuals. A candidate's score is the highest level that
    any of its `m` residuals reaches in these distributions, so calibration picks one level for all targets, and the
    dependence between them (their empirical copula) decides how high it must be. Coverage is at least 1 − α if the
    fitting rows are not the calibration rows. `preds` and `target` are `[B, m]`, or `[B]` for one target.

    Args:
        normalized: If False (SEC), all rows get boxes of one size. If True (NEC), a small network predicts each
            residual's size from `features` and `preds`, so easy rows get smaller boxes.
        offset: β, which is added to the predicted size so that no interval shrinks to nothing, in the targets' units.
            The default is a tenth of the standard deviation of each target's residuals.
        max_steps: The most optimiser steps of the network.
        seed: The seed of the network's training. The global random state is neither read nor changed.
        lower_limit: The least that the targets can be: one number, or one for each. `bounds` are clipped to it.
        upper_limit: The most that they can be.
        drop_missing: Leave out rows whose target has a NaN, in place of raising.
        memory_budget: Bytes of working memory for scores and membership, beyond inputs and results.

    >>> import conformal_torch as ct
    >>> errors = torch.randn(3, 1000, 4, generator=torch.Generator().manual_seed(0))
    >>> preds = torch.zeros(1000, 4)
    >>> score = ct.CopulaScore().fit(preds=preds, target=errors[0])
    >>> boxes = ct.ConformalPredictor(score).calibrate(preds, errors[1]).predict(preds, alpha=0.1)
    >>> round(boxes.contains(errors[2]).double().mean().item(), 1)
    0.9
    """

    def __init__(
        self,
        normalized: bool = False,
        *,
        offset: float | None = None,
        max_steps: int = 1000,
        seed: int = 0,
        lower_limit: Limit = None,
        upper_limit: Limit = None,
        drop_missing: bool = False,
        memory_budget: int = MEMORY_BUDGET,
    ) -> None:
        self.normalized = self.needs_features = true_or_false(normalized, "normalized")
        self.offset = None if offset is None else positive_number(offset, "offset", zero=True)
        self.max_steps = whole_number(max_steps, "max_steps", 0)
        self.seed = whole_number(seed, "seed", 0)
        super().__init__(lower_limit, upper_limit, drop_missing, memory_budget)
        self._marginals: Marginals | None = None
        self._difficulty: Difficulty | None = None

    @property
    def is_fitted(self) -> bool:
        return self._marginals is not None

    def _fit(self, *, target: Array, preds: Array | None, features: Array | None) -> None:
        rows = self._fitting_rows(preds, target, features, needs_features=self.normalized)
        training = Training(max_steps=self.max_steps, seed=self.seed)
        difficulty = Difficulty.of(rows, self.offset, training) if self.normalized else None
        self._marginals, self._difficulty = self._marginals_of(rows, difficulty), difficulty

    def score(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        """float64 `[B]`: the highest of the targets' levels. It passes 1 well beyond the largest fitting residual."""
        preds, difficulty, marginals = self._checked(preds, features)
        return box_scores(self._checked_target(target, preds), preds, difficulty, marginals, self.memory_budget)

    def region(self, preds: Array, threshold: float | Array, *, features: Array | None = None) -> Boxes:
        """Gives the boxes in which each target stays at or below the level `threshold` (one number, or `[B]`)."""
        preds = as_tensor(preds, "preds")
        center, difficulty, marginals = self._checked(preds, features)
        return Boxes(
            center.clone(memory_format=torch.contiguous_format),
            row_thresholds(threshold, len(center), center.device),
            difficulty,
            marginals,
            _flat=preds.ndim == 1,
            **self._region_settings(),
        )

    def to(self, device: torch.device | str) -> Self:
        device = as_device(device)
        self._marginals = self._marginals and self._marginals.to(device)
        self._difficulty = self._difficulty and self._difficulty.to(device)
        return self

    def state(self) -> State:
        return {"settings": self._stored_settings(), "marginals": self._marginals, "difficulty": self._difficulty}

    @classmethod
    def from_state(cls, state: State) -> Self:
        score = cls(**state["settings"])
        score._marginals, score._difficulty = state["marginals"], state["difficulty"]
        return score

    def _checked(self, preds: Array, features: Array | None) -> tuple[Tensor, Tensor, Marginals]:
        """Returns the checked `preds`, each row's difficulty, and the marginals, all on the device of `preds`."""
        if self._marginals is None:
            raise ValueError(
                "the score is not fitted: call fit(preds=, target=) on rows other than the calibration rows"
            )
        preds = checked_preds(preds, len(self._marginals.knots))
        if self._difficulty is not None:
            features = checked_features(features, preds, self._difficulty.n_features)
        return preds, self._difficulties(self._difficulty, preds, features), self._marginals.to(preds.device)

    def _difficulties(self, difficulty: Difficulty | None, preds: Tensor, features: Array | None) -> Tensor:
        if difficulty is None or features is None:
            return preds.new_ones(len(preds), 1)
        difficulty, found = difficulty.to(preds.device), torch.empty_like(preds)
        for rows in box_chunks(len(preds), difficulty.network.width, self.memory_budget, preds.device):
            found[rows] = difficulty(preds[rows], features[rows])
        return found

    def _marginals_of(self, rows: FittingRows, difficulty: Difficulty | None) -> Marginals:
        return Marginals.of_rows(rows, self._difficulties(difficulty, rows.preds, rows.features))
