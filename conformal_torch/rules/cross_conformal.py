"""Cross-conformal prediction: every row both trains and calibrates."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Self

import torch
from torch import Tensor

from conformal_torch.core.groups import Group, group_name
from conformal_torch.core.inputs import Array, as_device, as_tensor, count_rows, refuse_rows
from conformal_torch.core.level import conformal_rank
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.score import Score
from conformal_torch.core.state import State
from conformal_torch.rules.cross_regions import CrossRegions, FoldOutputs, FoldRanking


class CrossConformalPredictor(Predictor[CrossRegions], kind="cross_conformal_predictor"):
    """For data too small to split: `K` models each leave out one fold, and every row calibrates.

    A candidate is scored by each model, and compared with the rows that this model left out. Its p-value is
    (1 + number of rows that score at least as high) / (n + 1), and the region holds those with a p-value above α.
    Coverage is usually near 1 − α, but **the guarantee is only about 1 − 2α**: see `guaranteed_coverage`. It needs
    exchangeable rows, folds chosen without looking at them, and that nothing of fold `k` shaped model `k` or its score.

    `score` is one score that learned from none of these rows, or a list of `K`, each fitted without its fold. Do not
    fit them on out-of-fold predictions: the other folds' models have seen fold `k`.

    >>> import conformal_torch as ct
    >>> score = ct.EllipsoidScore().fit(preds=[0.0, 0.0], target=[-1.0, 1.0])
    >>> target, folds = torch.linspace(-2, 2, 40), torch.arange(40) % 2
    >>> predictor = ct.CrossConformalPredictor(score).calibrate(torch.zeros(40), target, folds=folds)
    >>> by_model = [torch.tensor([0.0, 0.0]), torch.tensor([0.1, 0.1])]
    >>> predictor.predict(by_model, alpha=0.1).contains([1.5, 2.5]).tolist()
    [True, False]
    """

    covers_by_p_value = needs_several_models = True

    def __init__(self, score: Score | Sequence[Score]) -> None:
        given: list[Any] = list(score) if isinstance(score, list | tuple) and score else [score]
        for each in given:
            if not isinstance(each, Score):
                raise ValueError(f"score must be a Score, or a list of one for each fold, got {each!r}")
        super().__init__(given[0])
        self._given_scores: list[Score] = given
        self._n_folds = 0

    def scores(
        self, preds: Array, target: Array, *, features: Array | None = None, folds: Array | None = None
    ) -> Tensor:
        """With `folds`, float64 `[B]` from out-of-fold `preds`. Without, `[B, K]` from all the models' `preds`."""
        if folds is None:
            return self._outputs(preds, features).scores(target)
        preds, target = as_tensor(preds, "preds"), as_tensor(target, "target")
        features = None if features is None else as_tensor(features, "features")
        fold_of_row = self._fold_numbers(folds, len(preds))
        if len(self._given_scores) == 1:
            return self.score.score(preds, target, features=features)
        for name, values in (("target", target), ("features", features)):
            if values is not None and values.shape[:1] != preds.shape[:1]:
                raise ValueError(f"{name} has shape {tuple(values.shape)}, but preds has {len(preds)} rows")
        scores = preds.new_empty(len(preds), dtype=torch.float64)
        for fold, score in enumerate(self._given_scores):
            rows = fold_of_row == fold
            fold_features = None if features is None else features[rows]
            try:
                scores[rows] = score.score(preds[rows], target[rows], features=fold_features)
            except ValueError as error:
                raise ValueError(f"among the rows of fold {fold}: {error}") from error
            super()._refuse_fitted_rows(score, preds[rows], target[rows])
        return scores

    def calibrate(
        self,
        preds: Array,
        target: Array,
        *,
        features: Array | None = None,
        groups: Array | None = None,
        folds: Array | None = None,
    ) -> Self:
        """Calibrates on out-of-fold `preds`. `folds` gives each row's fold, from 0: the model that left the row out."""
        fold_of_row = self._fold_numbers(folds, count_rows(preds))
        scores = self.scores(preds, target, features=features, folds=fold_of_row)
        return self.calibrate_scores(scores, groups=groups, folds=fold_of_row)

    def calibrate_scores(self, scores: Array, *, groups: Array | None = None, folds: Array | None = None) -> Self:
        """`calibrate`, from out-of-fold `scores`."""
        scores = as_tensor(scores, "scores").to("cpu", torch.float64)
        if scores.ndim != 1:
            raise ValueError(f"scores has shape {tuple(scores.shape)}, but must have one number a row")
        fold_of_row = self._fold_numbers(folds, len(scores))
        present = fold_of_row.unique().tolist()
        n_folds = max(len(self._given_scores), max(present, default=0) + 1)
        if n_folds < 2:
            raise ValueError("cross-conformal prediction needs at least 2 folds; for one, use ConformalPredictor")
        if len(present) < n_folds:
            absent = next(fold for fold, found in enumerate([*present, None]) if fold != found)
            raise ValueError(f"folds must use every number from 0 to {n_folds - 1}, but no row is in fold {absent}")
        super().calibrate_scores(torch.stack([scores, fold_of_row.double()], dim=1), groups=groups)
        self._n_folds = n_folds
        return self

    def predict(
        self,
        preds: Array,
        *,
        alpha: float | None = None,
        features: Array | None = None,
        groups: Array | None = None,
        non_empty: bool = False,
    ) -> CrossRegions:
        """Each row's region. `preds` is a list of the `K` models' outputs in fold order, or one array `[B, K, ...]`.

        `features` is one array for all the models, or a list of `K` arrays.
        """
        if non_empty:
            raise ValueError("non_empty needs one best output for each row, and every fold's model has its own")
        outputs = self._outputs(preds, features)
        thresholds = self._thresholds(alpha, groups, len(outputs))
        return CrossRegions(outputs, self._fold_ranking(groups, len(outputs)), self._level(alpha), thresholds)

    def p_value_of_scores(self, scores: Tensor, *, groups: Array | None = None) -> Tensor:
        return self._fold_ranking(groups, len(scores)).p_values(scores)

    def covered(
        self, scores: Tensor, *, alpha: float | None = None, groups: Array | None = None, lowest: Tensor | None = None
    ) -> Tensor:
        """float64 `[B]`: 1 where a row with these `[B, K]` scores would be in its region, else 0."""
        self._thresholds(alpha, groups, len(scores))  # For its warning about too few rows.
        inside = self._fold_ranking(groups, len(scores)).accepts(scores, self._level(alpha))
        return inside.double().masked_fill(scores.isnan().any(dim=1), math.nan)

    def guaranteed_coverage(self, alpha: float | None = None, *, group: str | int | None = None) -> float:
        """The proven lower bound on coverage: 1 − 2α − 2(1 − α)(K − 1) / (n + K), for folds of any sizes.

        For equal folds and no groups it is at least 1 − 2α − (1 − K/n) / (K + 1), which is 1 − 2α when each row is its
        own fold (the jackknife+); that needs training to ignore the order of rows. With groups, `n` is the named
        group's size, or the smallest group's.
        """
        level, calibration, k = self._level(alpha), self._calibrated(), self._n_folds
        chosen: list[Group] = list(calibration)
        if group is not None:
            chosen = list(self._rows_by_group([group_name(group)], 1))
        sizes = [len(calibration.get(name, ())) for name in chosen]
        n = min((size for size in sizes if size >= self._rows_needed(level)), default=0)
        if n == 0:
            return 1.0  # The regions are everything.
        excess = 2 * (1 - level) * Fraction(k - 1, n + k)
        if None in calibration and len(calibration[None][:, 1].long().bincount().unique()) == 1:
            excess = min(excess, (1 - Fraction(k, n)) / (k + 1))
        return max(0.0, float(1 - 2 * level - excess))

    def to(self, device: torch.device | str) -> Self:
        for score in self._given_scores:
            score.to(as_device(device))
        return self

    def state(self) -> State:
        return {**super().state(), "later_scores": self._given_scores[1:], "n_folds": self._n_folds}

    @classmethod
    def from_state(cls, state: State) -> Self:
        predictor = super().from_state(state)
        folds = torch.cat([scores[:, 1] for scores in predictor._calibrated().values()]).unique()
        # Memory grows with the number of folds, so a file may not just claim one.
        if not 2 <= predictor._n_folds <= predictor.n_calibration or not all(
            0 <= fold < predictor._n_folds for fold in folds.tolist()
        ):
            raise ValueError("its rows' folds do not fit its number of folds")
        return predictor

    @classmethod
    def _uncalibrated(cls, state: State) -> Self:
        predictor = cls([state["score"], *state["later_scores"]])
        predictor._n_folds = state["n_folds"]
        return predictor

    def _refuse_fitted_rows(self, score: Score, preds: Array, target: Array) -> None:
        if len(self._given_scores) == 1:  # A fold's own score may learn from the other folds: `scores` checks it.
            super()._refuse_fitted_rows(score, preds, target)

    def _fits(self) -> list[int]:
        return [score._fit_count for score in self._given_scores]

    def _arrange(self, scores: Tensor) -> Tensor:
        return scores[scores[:, 0].argsort(stable=True)]

    def _threshold_of(self, arranged: Tensor, alpha: Fraction) -> Tensor:
        # What the region would be cut at if all the models agreed.
        return arranged[conformal_rank(len(arranged), alpha) - 1, 0]

    def _outputs(self, preds: Array, features: Array | None) -> FoldOutputs:
        self._calibrated()
        shared = len(self._given_scores) == 1
        return FoldOutputs.of(self._given_scores * self._n_folds if shared else self._given_scores, preds, features)

    def _fold_ranking(self, groups: Array | None, rows: int) -> FoldRanking:
        return FoldRanking.of(self._calibrated(), self._rows_by_group(groups, rows), self._n_folds)

    def _fold_numbers(self, folds: Array | None, rows: int) -> Tensor:
        if folds is None:
            raise ValueError("folds is missing: pass, for each row, the number of the model that left it out")
        numbers = as_tensor(folds, "folds").to("cpu", torch.float64)
        if numbers.shape != (rows,):
            raise ValueError(
                f"folds has shape {tuple(numbers.shape)}, but must have one number for each of {rows} rows"
            )
        refuse_rows((numbers < 0) | (numbers.frac() != 0), "folds is not a whole number from 0 up")
        given = len(self._given_scores)
        refuse_rows(numbers >= (given if given > 1 else math.inf), f"folds has no score, of the {given} given,")
        return numbers.long()
