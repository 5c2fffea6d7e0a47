"""Conformal risk control for the share of true labels that a list misses."""

import bisect
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.columns import AnswerOptions, Column
from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.promise import Outcomes, Promise
from conformal_torch.core.region import Size, text_line
from conformal_torch.core.state import State
from conformal_torch.labelsets.checks import checked_target
from conformal_torch.rules.label_boxes import LabelBoxes
from conformal_torch.rules.label_costs import MissedLabelScore

_PADDING = -math.inf


class RecallPromise(Promise):
    """The promise that a list holds most of a row's true labels. Its size is the number of labels listed."""

    def outcomes(self, region: Any, target: Array) -> Outcomes:
        recall = region.recall(target)
        return Outcomes(recall, torch.ones_like(recall))

    def label_outcomes(self, region: Any, target: Tensor, outcomes: Outcomes) -> tuple[Tensor, Outcomes]:
        # A label is found or missed on its own, whatever happens to the rest of its row.
        row, label = target.nonzero(as_tuple=True)
        return label, Outcomes(region.possible[row, label].double(), outcomes.weight[row])

    def size(self, region: Any) -> Size:
        return Size.exactly(region.possible.sum(dim=1).double().log())


class RecallLists(LabelBoxes):
    """Each row's list of labels, which is `possible`."""

    promise = RecallPromise("recall", "a row's list holds on average {level} of its true labels", "labels", "list")

    def columns(self, options: AnswerOptions) -> dict[str, Column]:
        return {"labels": Column.labels(self.possible, options.names), "size": Column.of(self.possible.sum(dim=1))}

    def describe(self, options: AnswerOptions) -> list[str]:
        return [text_line("Labels", labels) for labels in self.columns(options)["labels"].values]


class RecallPredictor(Predictor[RecallLists], kind="recall_predictor"):
    """One list of labels per row, which misses on average at most a share α of the row's true labels.

    A label is listed when its output reaches a cutoff: the highest at which (Σ missed shares + 1) / (n + 1) ≤ α over
    the `n` calibration rows, in exact arithmetic. The guarantee needs the calibration rows and the new row to be
    exchangeable, and unseen by the model. It is about a mean over rows, in which a row without labels misses nothing;
    it does not say that a list holds all of a row's labels.

    `inputs` is `"logits"` or `"probabilities"`. `preds` and the 0/1 `target` are `[B, c]`. `predict` gives each row's
    list as `.possible` (bool `[B, c]`) or `.names(row)`.

    >>> predictor = RecallPredictor(inputs="probabilities", label_names=["fire", "smoke", "noise"])
    >>> _ = predictor.calibrate([[0.9, 0.4, 0.1]] * 19, [[1, 1, 0]] * 19)
    >>> predictor.predict([[0.5, 0.3, 0.8]], alpha=0.1).names(0)
    ['fire', 'noise']
    """

    score: MissedLabelScore
    promise = RecallLists.promise

    def __init__(self, inputs: str = "logits", label_names: Sequence[str] | None = None) -> None:
        super().__init__(MissedLabelScore(inputs, label_names))
        self._n_labels: int | None = None

    def scores(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        """float64 `[B, k]`: minus the outputs of each row's true labels, padded with −inf to the longest row."""
        outputs = self.score.outputs(preds)
        # In NumPy, whose masked copies are several times faster than torch's on the CPU.
        on = checked_target(target, *outputs.shape).numpy()
        lengths = on.sum(axis=1, keepdims=True)
        packed = np.full((len(on), lengths.max(initial=0)), _PADDING)
        costs, _ = self.score.costs(torch.from_numpy(outputs.cpu().numpy()[on]))
        packed[np.arange(packed.shape[1]) < lengths] = costs.numpy()
        return torch.from_numpy(packed).to(outputs.device)

    def join_scores(self, batches: Sequence[Tensor]) -> Tensor:
        filled = [batch for batch in batches if len(batch)]
        if not filled:
            return torch.empty(0, 0, dtype=torch.float64)
        width = max(batch.shape[1] for batch in filled)
        return torch.cat(
            [torch.nn.functional.pad(batch, (0, width - batch.shape[1]), value=_PADDING) for batch in filled]
        )

    def calibrate(
        self, preds: Array, target: Array, *, features: Array | None = None, groups: Array | None = None
    ) -> Self:
        super().calibrate(preds, target, features=features, groups=groups)
        self._n_labels = as_tensor(preds, "preds").shape[1]
        return self

    def calibrate_scores(self, scores: Array, *, groups: Array | None = None) -> Self:
        super().calibrate_scores(scores, groups=groups)
        self._n_labels = None  # The packed scores do not say.
        return self

    def lowest_thresholds(self, preds: Array, features: Array | None = None) -> Tensor:
        """With `non_empty`, a list that would be empty holds the label with the highest output, and any that tie."""
        return self.score.costs(self.score.outputs(preds).amax(dim=1))[0]

    def cutoff(self, alpha: float | None = None, *, group: str | int | None = None) -> float:
        """The lowest logit or probability that is listed, which is minus `threshold`."""
        return -self.threshold(alpha, group=group)

    def state(self) -> State:
        return {**super().state(), "n_labels": self._n_labels}

    @classmethod
    def _uncalibrated(cls, state: State) -> Self:
        predictor = cls(state["score"].inputs, state["score"].label_names)
        predictor._n_labels = state["n_labels"]
        return predictor

    def _region(self, preds: Array, thresholds: Tensor, features: Array | None) -> RecallLists:
        boxes = self.score.boxes(self.score.outputs(preds, self._n_labels), thresholds[:, None])
        return RecallLists(boxes.certain, boxes.possible, boxes.threshold, boxes.label_names)

    def _covered(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        missed = scores > thresholds[:, None]
        return 1 - missed.sum(dim=1).double() / (scores != _PADDING).sum(dim=1).clamp(min=1)

    def _arrange(self, scores: Tensor) -> Tensor:
        if scores.ndim != 2:
            raise ValueError(f"scores has shape {tuple(scores.shape)}, but must be [rows, k], as `scores` returns")
        return scores

    def _threshold_of(self, arranged: Tensor, alpha: Fraction) -> Tensor:
        padded = arranged.numpy()
        counted = padded != _PADDING
        lengths = counted.sum(axis=1)
        # By row length, because a float sum of thirds and sevenths can land on either side of what is allowed.
        by_length = {int(k): np.sort(padded[lengths == k][counted[lengths == k]]) for k in np.unique(lengths) if k}
        allowed = alpha * (len(padded) + 1) - 1

        def is_safe(threshold: float) -> bool:
            misses = {k: len(costs) - int(costs.searchsorted(threshold, "right")) for k, costs in by_length.items()}
            return sum(Fraction(count, k) for k, count in misses.items()) <= allowed

        candidates = np.sort(np.concatenate([[-math.inf], *by_length.values()]))
        return torch.tensor(candidates[bisect.bisect_left(candidates, True, key=is_safe)], dtype=torch.float64)
