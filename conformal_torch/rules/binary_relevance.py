"""One conformal predictor per label, joined by the union bound."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Self

from torch import Tensor

from conformal_torch.core.inputs import Array
from conformal_torch.core.level import conformal_rank, rows_needed
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.state import State
from conformal_torch.rules.label_boxes import LabelBoxes
from conformal_torch.rules.label_costs import LabelErrorScore


class BinaryRelevancePredictor(Predictor[LabelBoxes], kind="binary_relevance_predictor"):
    """Calls each of `c` labels present, absent or undecided, by a conformal predictor of its own at level α / c.

    Each label's true value is allowed with probability at least 1 − α / c, so the whole label set is in the box with
    probability at least 1 − α, if the calibration rows and the new row are exchangeable and unseen by the model. Both
    are means over all rows: a rare label may be missed in most of the rows that have it. It needs c / α − 1
    calibration rows, keeps `c` numbers for each, and its boxes are far larger than `InteractionScore`'s sets.

    The arguments are those of `InteractionScore`. `preds` and the 0/1 `target` are `[B, c]`. `predict` gives each row's
    `.certain` and `.possible` labels, and as `.threshold` the largest of the labels' own.

    >>> predictor = BinaryRelevancePredictor(inputs="probabilities")
    >>> _ = predictor.calibrate([[0.9, 0.3]] * 19, [[1, 1]] * 19)
    >>> boxes = predictor.predict([[0.95, 0.5]], alpha=0.1)
    >>> boxes.certain.tolist(), boxes.possible.tolist()
    ([[True, False]], [[True, True]])
    """

    score: LabelErrorScore

    def __init__(
        self, inputs: str | None = None, label_names: Sequence[str] | None = None, drop_missing: bool = False
    ) -> None:
        super().__init__(LabelErrorScore(inputs, label_names, drop_missing))

    def scores(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        """float64 `[B, c]`: each label's error |ŷ − y|, or for logits its logit."""
        return self.score.label_scores(preds, target)

    def lowest_thresholds(self, preds: Array, features: Array | None = None) -> Tensor:
        """With `non_empty`, a label that would be allowed neither value takes the likelier one, so no box is empty."""
        return self.score.cheaper_costs(self.score.outputs(preds, self.score.n_labels))

    def _region(self, preds: Array, thresholds: Tensor, features: Array | None) -> LabelBoxes:
        return self.score.boxes(self.score.outputs(preds, self._n_labels()), thresholds)

    def _covered(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        if not len(scores):
            return scores.new_empty(0).double()
        return (scores <= thresholds).all(dim=1).double().masked_fill(scores.isnan().any(dim=1), math.nan)

    @classmethod
    def _uncalibrated(cls, state: State) -> Self:
        return cls(**state["score"].shared_state())

    def _thresholds(self, alpha: float | None, groups: Array | None, rows: int) -> Tensor:
        thresholds = super()._thresholds(alpha, groups, rows)
        return thresholds if thresholds.ndim == 2 else thresholds[:, None]  # One inf a row, if no group is usable.

    def _n_labels(self) -> int | None:
        return next((scores.shape[1] for scores in self._calibrated().values() if len(scores)), self.score.n_labels)

    def _arrange(self, scores: Tensor) -> Tensor:
        if len(scores) and (scores.ndim != 2 or self.score.n_labels not in (None, scores.shape[1])):
            raise ValueError(f"scores has shape {tuple(scores.shape)}, but must have one column for each label")
        return scores.sort(dim=0).values

    def _rows_needed(self, alpha: Fraction) -> int:
        return rows_needed(alpha / (self._n_labels() or 1))

    def _threshold_of(self, arranged: Tensor, alpha: Fraction) -> Tensor:
        return arranged[conformal_rank(len(arranged), alpha / arranged.shape[1]) - 1]
