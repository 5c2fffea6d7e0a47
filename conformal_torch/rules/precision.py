"""Precision control: each label is a yes, a no, or one to check."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import torch
from torch import Tensor

from conformal_torch.core.columns import AnswerOptions, Column, records
from conformal_torch.core.inputs import Array
from conformal_torch.core.level import exact_alpha, rows_needed
from conformal_torch.core.promise import Outcomes, SideShare
from conformal_torch.core.region import Size, text_line
from conformal_torch.core.score import Score
from conformal_torch.core.state import State
from conformal_torch.rules import recall_bound
from conformal_torch.rules.error_limit import ErrorLimitPredictor, ErrorLimitPromise, second_level
from conformal_torch.rules.joint_model import probabilities_of
from conformal_torch.rules.label_boxes import LabelBoxes, true_labels
from conformal_torch.rules.precision_bound import MOST_ASSERTED, Assertion, assertion, flawless_rows_needed


@dataclass(frozen=True)
class PrecisionPromise(ErrorLimitPromise):
    """The promise that most asserted labels are true. An answer's size is the number of labels to check."""

    @classmethod
    def at(cls, confidence: float) -> Self:
        """Words the promise for one confidence."""
        statement = f"with {100 * confidence:g}% confidence, at least {{level}} of the asserted labels are true"
        return cls("precision", statement, "labels to check", "answer")

    def outcomes(self, region: Any, target: Array) -> Outcomes:
        labels = true_labels(region, target, region.certain)
        return _share(labels.mask((region.certain & labels.on).sum(dim=1).double()), region.certain.sum(dim=1))

    def label_outcomes(self, region: Any, target: Tensor, outcomes: Outcomes) -> tuple[Tensor, Outcomes]:
        # A label's precision is that of the rows in which it is asserted, true or not.
        labels = true_labels(region, target, region.certain)
        row, label = region.certain.nonzero(as_tuple=True)
        return label, Outcomes(labels.on[row, label].double(), (outcomes.weight[row] > 0).double())

    def size(self, region: Any) -> Size:
        return Size.exactly(region.undecided.sum(dim=1).double().log())


class LabelDecisions(LabelBoxes):
    """Each label of each row as a yes (`certain`), one to check (`undecided`), or a no (not `possible`)."""

    @property
    def accepted(self) -> Tensor:
        """bool `[B]`: the rows with no label to check. The promises are about labels, and not about these rows."""
        return ~self.undecided.any(dim=1)

    def columns(self, options: AnswerOptions) -> dict[str, Column]:
        return {
            "yes": Column.labels(self.certain, options.names),
            "check": Column.labels(self.undecided, options.names),
        }

    def describe(self, options: AnswerOptions) -> list[str]:
        answers = records(self.columns(options))
        return [f"{text_line('Yes', answer['yes'])}\n{text_line('Check', answer['check'])}" for answer in answers]


class PrecisionPredictor(ErrorLimitPredictor[LabelDecisions], kind="precision_predictor"):
    """Asserts the labels that are likely enough, and lists others to check.

    With probability `confidence` over the calibration rows, at most α of all the labels that it asserts (`.certain`)
    are wrong. The asserted labels and those to check (together `.possible`) miss on average at most `recall_alpha` of a
    row's true labels; by default that is the same α. Both bounds are exact in finite samples, if calibration rows and
    new rows are independent draws from one source, and neither the model nor the score has learned from them. The
    labels of one row may depend on each other in any way. That is paid for by a `cap` on the labels that a row asserts.

    `score` is a fitted score of labels, best `LearnedInteractionScore()`.

    >>> import conformal_torch as ct
    >>> score = ct.InteractionScore(mu=torch.zeros(3, 3))
    >>> predictor = PrecisionPredictor(score).calibrate([[6.0, -0.2, -6.0]] * 200, [[1, 0, 0], [1, 1, 0]] * 100)
    >>> answer = predictor.predict([[7.0, 0.0, -5.0]], alpha=0.1)
    >>> answer.certain.tolist(), answer.undecided.tolist()
    ([[True, False, False]], [[False, True, False]])
    """

    _n_thresholds, _nothing_decided = 3, "no label is asserted"

    def __init__(self, score: Score, confidence: float = 0.9, recall_alpha: float | None = None) -> None:
        super().__init__(score, confidence)
        self._recall_alpha = second_level(recall_alpha, "recall_alpha")
        self.promise = PrecisionPromise.at(self.confidence)

    @property
    def recall_alpha(self) -> float | None:
        """The share of a row's true labels that may be called a no. None stands for the error limit α."""
        return self._recall_alpha

    def cap(self, alpha: float | None = None, *, group: str | int | None = None) -> int:
        """The most labels that one row asserts. It grows with the calibration rows, up to 32."""
        return int(self._thresholds_of_group(alpha, group)[2].nan_to_num(posinf=0))

    def scores(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        """float64 `[B, 32 + k]`: the likeliest labels' probabilities, negative if wrong, then minus the true ones'."""
        probabilities = probabilities_of(self.score, preds, features).probabilities
        labels, (likeliest, columns) = true_labels(self.score, target, probabilities), _likeliest(probabilities)
        signed = torch.where(labels.on.gather(1, columns), likeliest, -likeliest)
        signed = torch.nn.functional.pad(labels.mask(signed), (0, MOST_ASSERTED - signed.shape[1]))
        return torch.cat([signed, recall_bound.true_costs(probabilities, labels)], dim=1)

    def join_scores(self, batches: Sequence[Tensor]) -> Tensor:
        return recall_bound.joined(batches)

    def outcomes(
        self, scores: Tensor, *, alpha: float | None = None, groups: Array | None = None, lowest: Tensor | None = None
    ) -> Outcomes:
        return _share(*self._counts(scores, alpha, groups))

    def side_shares(
        self, scores: Tensor, *, alpha: float | None = None, groups: Array | None = None, lowest: Tensor | None = None
    ) -> dict[str, SideShare]:
        (right, _), true = self._counts(scores, alpha, groups), scores[:, MOST_ASSERTED:] != recall_bound.PADDING
        recall = Outcomes.of(self.covered(scores, alpha=alpha, groups=groups, lowest=lowest))
        return {
            "asserted": SideShare("True labels asserted", _share(right, true.sum(dim=1))),
            "recall": SideShare("Recall of yes and check", recall, float(self._recall_level(self._level(alpha)))),
        }

    def lowest_thresholds(self, preds: Array, features: Array | None = None) -> Tensor:
        """With `non_empty`, a row whose labels would all be a no gets the likeliest one to check."""
        lowest = -probabilities_of(self.score, preds, features).probabilities.amax(dim=1, keepdim=True)
        return torch.nn.functional.pad(lowest, (0, 2), value=-math.inf)

    def state(self) -> State:
        return {**super().state(), "confidence": self.confidence, "recall_alpha": self._recall_alpha}

    @classmethod
    def _uncalibrated(cls, state: State) -> Self:
        return cls(state["score"], state["confidence"], state["recall_alpha"])

    def _arrange(self, scores: Tensor) -> Tensor:
        if len(scores) and (scores.ndim != 2 or scores.shape[1] < MOST_ASSERTED):
            raise ValueError(f"scores has shape {tuple(scores.shape)}, but must be [rows, 32 + k], as `scores` returns")
        return scores

    def _rows_needed(self, alpha: Fraction) -> int:
        return max(flawless_rows_needed(float(alpha), self._risk), rows_needed(self._recall_level(alpha)))

    def _cutoff_of(self, arranged: Tensor, alpha: Fraction) -> float:
        return self._assertion(arranged, alpha).cutoff

    def _threshold_of(self, arranged: Tensor, alpha: Fraction) -> Tensor:
        listed = recall_bound.threshold(arranged[:, MOST_ASSERTED:], self._recall_level(alpha))
        return arranged.new_tensor([listed, *self._assertion(arranged, alpha)])

    def _region(self, preds: Array, thresholds: Tensor, features: Array | None) -> LabelDecisions:
        probabilities = probabilities_of(self.score, preds, features).probabilities
        thresholds, (likeliest, columns) = thresholds.to(probabilities.device), _likeliest(probabilities)
        nothing = torch.zeros_like(probabilities, dtype=torch.bool)
        certain = nothing.scatter(1, columns, _asserted(likeliest, thresholds))
        possible = certain | (-probabilities <= thresholds[:, :1])
        return LabelDecisions.of(self.score, certain, possible, thresholds[:, 0].clone(), probabilities)

    def _covered(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        """Gives the recall of the labels that are a yes or to check."""
        signed, costs = scores[:, :MOST_ASSERTED], scores[:, MOST_ASSERTED:]
        unlisted_but_asserted = _asserted(signed, thresholds) & (-signed > thresholds[:, :1])
        return recall_bound.recall(costs, (costs > thresholds[:, :1]).sum(dim=1) - unlisted_but_asserted.sum(dim=1))

    def _counts(self, scores: Tensor, alpha: float | None, groups: Array | None) -> tuple[Tensor, Tensor]:
        """Gives each row's number of rightly asserted labels, which is NaN if one is unknown, and of all asserted."""
        signed = scores[:, :MOST_ASSERTED]
        asserted = _asserted(signed.abs(), self._thresholds(alpha, groups, len(scores)).to(scores.device))
        right = (asserted & (signed > 0)).sum(dim=1).double()
        return right.masked_fill(signed.isnan().any(dim=1), math.nan), asserted.sum(dim=1)

    def _assertion(self, arranged: Tensor, alpha: Fraction) -> Assertion:
        signed = arranged[:, :MOST_ASSERTED].numpy()
        return assertion(abs(signed), signed < 0, float(alpha), self._risk)

    def _recall_level(self, alpha: Fraction) -> Fraction:
        return alpha if self._recall_alpha is None else exact_alpha(self._recall_alpha)


def _likeliest(probabilities: Tensor) -> tuple[Tensor, Tensor]:
    # A stable sort, because `topk` breaks ties differently from batch to batch.
    values, columns = probabilities.sort(dim=1, descending=True, stable=True)
    return values[:, :MOST_ASSERTED], columns[:, :MOST_ASSERTED]


def _asserted(likeliest: Tensor, thresholds: Tensor) -> Tensor:
    places = torch.arange(likeliest.shape[1], device=likeliest.device)
    return (likeliest > thresholds[:, 1:2]) & (places < thresholds[:, 2:])


def _share(part: Tensor, whole: Tensor) -> Outcomes:
    """Gives outcomes whose weighted mean is the sum of `part` over the sum of `whole`."""
    return Outcomes.of(part / whole.clamp(min=1), whole)
