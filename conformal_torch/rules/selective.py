"""Selective prediction: accept the rows that can be trusted, and give the others a set."""

import math
from fractions import Fraction
from functools import partial
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.groups import Group
from conformal_torch.core.inputs import Array
from conformal_torch.core.level import exact_alpha, rows_needed
from conformal_torch.core.promise import Outcomes, SideShare
from conformal_torch.core.score import Score
from conformal_torch.core.state import State
from conformal_torch.labelsets.sets import LabelSets
from conformal_torch.rules.decisions import Decisions, SelectivePromise
from conformal_torch.rules.error_limit import ErrorLimitPredictor, second_level
from conformal_torch.rules.joint_model import adaptive, probabilities_of
from conformal_torch.rules.label_boxes import true_labels
from conformal_torch.rules.selective_bound import DeferredRows, acceptance_cutoff, flawless_rows_needed

_SCORE, _PROBABILITY, _WRONG, _BEST_SCORE = range(4)


class SelectivePredictor(ErrorLimitPredictor[Decisions], kind="selective_predictor"):
    """Accepts a row's best combination where it is likely enough, and defers the other rows to people.

    With probability `confidence` over the calibration rows, at most α of all the rows that it accepts are wrong in any
    label. A deferred row gets a set, which holds its true combination with probability at least 1 − `deferred_alpha`
    (by default the same α). Both bounds are exact in finite samples, if calibration rows and new rows are independent
    draws from one source, and neither the model nor the score has learned from them. Where it can accept nothing,
    a warning says what limit is within reach.

    `score` is a fitted score of labels, best `LearnedInteractionScore()`, whose adaptive scale then shapes the sets.

    >>> import conformal_torch as ct
    >>> score = ct.InteractionScore(mu=torch.zeros(2, 2))
    >>> sure, unsure = [[9.0, -9.0]] * 100, [[0.2, -0.1]] * 100
    >>> predictor = SelectivePredictor(score).calibrate(sure + unsure, [[1, 0]] * 150 + [[0, 1]] * 50)
    >>> answer = predictor.predict([[8.0, -7.0], [0.1, -0.1]], alpha=0.05)
    >>> answer.accepted.tolist(), answer.best[0].tolist()
    ([True, False], [True, False])
    """

    _n_thresholds, _nothing_decided = 2, "no row is accepted"

    def __init__(self, score: Score, confidence: float = 0.9, deferred_alpha: float | None = None) -> None:
        super().__init__(score, confidence)
        self._deferred_alpha = second_level(deferred_alpha, "deferred_alpha")
        self.promise = SelectivePromise.at(self.confidence)
        self._deferred_rows: dict[tuple[Group, Fraction], DeferredRows] = {}

    @property
    def deferred_alpha(self) -> float | None:
        """The level of the deferred rows' sets. None stands for the error limit α."""
        return self._deferred_alpha

    def scores(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        """float64 `[B, 4]`: the truth's score, and the best guess's probability, whether it is wrong, and its score."""
        found, score = probabilities_of(self.score, preds, features), adaptive(self.score)
        labels = true_labels(self.score, target, found.best)
        wrong = (found.best != labels.on).any(dim=1).double()
        of_truth, of_best = score.score(preds, target, features=features), score.lowest(preds, features=features)
        return labels.mask(torch.stack([of_truth, found.best_probability, wrong, of_best], dim=1))

    def calibrate_scores(self, scores: Array, *, groups: Array | None = None) -> Self:
        super().calibrate_scores(scores, groups=groups)
        self._deferred_rows = {}
        return self

    def predict(
        self,
        preds: Array,
        *,
        alpha: float | None = None,
        features: Array | None = None,
        groups: Array | None = None,
        non_empty: bool = False,
    ) -> Decisions:
        """Accepts or defers each row, at the error limit `alpha`. A set always holds the row's best guess."""
        answer = super().predict(preds, alpha=alpha, features=features, groups=groups)
        members = self._rows_by_group(groups, len(answer))
        group_of_row = torch.empty(len(answer), dtype=torch.int64, device="cpu")
        for number, rows in enumerate(members.values()):
            group_of_row[rows] = number
        compared = [self._deferred_in(group, self._level(alpha)) for group in members]
        answer.sets._p_values = partial(_deferred_p_values, compared, group_of_row)
        return answer

    def outcomes(
        self, scores: Tensor, *, alpha: float | None = None, groups: Array | None = None, lowest: Tensor | None = None
    ) -> Outcomes:
        return Outcomes.of(1 - _table(scores)[:, _WRONG], self._accepted(scores, alpha, groups))

    def side_shares(
        self, scores: Tensor, *, alpha: float | None = None, groups: Array | None = None, lowest: Tensor | None = None
    ) -> dict[str, SideShare]:
        accepted, covered = self._accepted(scores, alpha, groups), self.covered(scores, alpha=alpha, groups=groups)
        level = float(self._deferred_level(self._level(alpha)))
        return {
            "accepted": SideShare("Rows accepted", Outcomes.of(accepted.masked_fill(covered.isnan(), math.nan))),
            "deferred_coverage": SideShare("Deferred rows covered", Outcomes.of(covered, 1 - accepted), level),
        }

    def lowest_thresholds(self, preds: Array, features: Array | None = None) -> Tensor:
        """`non_empty` changes nothing, because no set is empty."""
        return torch.full((len(preds), 1), -math.inf, dtype=torch.float64, device="cpu")

    def state(self) -> State:
        return {**super().state(), "confidence": self.confidence, "deferred_alpha": self._deferred_alpha}

    @classmethod
    def _uncalibrated(cls, state: State) -> Self:
        return cls(state["score"], state["confidence"], state["deferred_alpha"])

    def _arrange(self, scores: Tensor) -> Tensor:
        rows = _table(scores).numpy()
        return torch.from_numpy(rows[np.lexsort((rows[:, _SCORE], -rows[:, _WRONG], -rows[:, _PROBABILITY]))])

    def _rows_needed(self, alpha: Fraction) -> int:
        return max(flawless_rows_needed(float(alpha), self._risk), rows_needed(self._deferred_level(alpha)))

    def _cutoff_of(self, arranged: Tensor, alpha: Fraction) -> float:
        return acceptance_cutoff(arranged[:, _PROBABILITY], arranged[:, _WRONG], float(alpha), self._risk)

    def _threshold_of(self, arranged: Tensor, alpha: Fraction) -> Tensor:
        threshold = self._deferred_among(arranged, alpha).threshold(self._deferred_level(alpha))
        return arranged.new_tensor([threshold, self._cutoff_of(arranged, alpha)])

    def _region(self, preds: Array, thresholds: Tensor, features: Array | None) -> Decisions:
        found, score = probabilities_of(self.score, preds, features), adaptive(self.score)
        thresholds = thresholds.to(found.best.device)
        accepted = found.best_probability > thresholds[:, 1]
        threshold = _set_thresholds(accepted, thresholds, score.lowest(preds, features=features))
        return Decisions(accepted, found, cast(LabelSets, score.region(preds, threshold, features=features)))

    def _covered(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        of_truth, probability, _, of_best = _table(scores).unbind(dim=1)
        return super()._covered(of_truth, _set_thresholds(probability > thresholds[:, 1], thresholds, of_best))

    def _accepted(self, scores: Tensor, alpha: float | None, groups: Array | None) -> Tensor:
        cutoffs = self._thresholds(alpha, groups, len(scores))[:, 1].to(scores.device)
        return (_table(scores)[:, _PROBABILITY] > cutoffs).double()

    def _shortfalls(self, arranged: Tensor, thresholds: Tensor, alpha: Fraction) -> list[str]:
        shortfalls = super()._shortfalls(arranged, thresholds, alpha)
        if thresholds[0] == math.inf and thresholds[1] > -math.inf:
            shortfalls.append(
                f"the sets of deferred rows need at least {rows_needed(self._deferred_level(alpha))} calibration rows "
                f"that are clearly deferred, but there are {len(self._deferred_among(arranged, alpha).sure)}: those "
                "sets are the whole space"
            )
        return shortfalls

    def _deferred_level(self, alpha: Fraction) -> Fraction:
        return alpha if self._deferred_alpha is None else exact_alpha(self._deferred_alpha)

    def _deferred_among(self, arranged: Tensor, alpha: Fraction) -> DeferredRows:
        scores, probability, wrong, _ = arranged.unbind(dim=1)
        return DeferredRows.of(scores, probability, wrong, float(alpha), self._risk)

    def _deferred_in(self, group: Group, alpha: Fraction) -> DeferredRows:
        if (group, alpha) not in self._known_thresholds:  # There are too few rows, so every p-value is 1.
            return DeferredRows(*torch.empty(2, 0, dtype=torch.float64, device="cpu"))
        if (group, alpha) not in self._deferred_rows:
            self._deferred_rows[group, alpha] = self._deferred_among(self._calibrated()[group], alpha)
        return self._deferred_rows[group, alpha]


def _table(scores: Tensor) -> Tensor:
    if len(scores) and scores.shape[1:] != (4,):
        raise ValueError(f"scores has shape {tuple(scores.shape)}, but must be [rows, 4], as `scores` returns")
    return scores.reshape(len(scores), 4)


def _set_thresholds(accepted: Tensor, thresholds: Tensor, of_best: Tensor) -> Tensor:
    return torch.where(accepted, of_best, thresholds[:, 0].maximum(of_best))


def _deferred_p_values(compared: list[DeferredRows], group_of_row: Tensor, scores: Tensor, rows: Tensor) -> Tensor:
    flat, groups = scores.cpu().reshape(-1), group_of_row[rows.cpu().reshape(-1)]
    p_values = torch.empty_like(flat)
    for number in groups.unique().tolist():
        p_values[groups == number] = compared[number].p_values(flat[groups == number])
    return p_values.reshape(scores.shape).to(scores.device)
