"""Recall control: one list of labels for each row, which misses few of the true ones."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Self

import torch
from torch import Tensor

from conformal_torch.core.columns import AnswerOptions, Column
from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.level import rows_needed
from conformal_torch.core.promise import Outcomes, Promise, SideShare
from conformal_torch.core.region import Size, text_line
from conformal_torch.core.score import Score
from conformal_torch.core.state import State
from conformal_torch.rules import recall_bound
from conformal_torch.rules.joint_model import joint_score, probabilities_of
from conformal_torch.rules.label_boxes import LabelBoxes, true_labels
from conformal_torch.rules.label_costs import MissedLabelScore
from conformal_torch.rules.label_groups import LabelGroups
from conformal_torch.rules.recall_bound import PADDING
from conformal_torch.rules.several_thresholds import SeveralThresholds

_GROUPS_NAMED_IN_A_WARNING = 5


class RecallPromise(Promise):
    """The promise that a list holds most of a row's true labels. Its size is the number of labels listed."""

    def outcomes(self, region: Any, target: Array) -> Outcomes:
        return Outcomes.of(region.recall(target))

    def label_outcomes(self, region: Any, target: Tensor, outcomes: Outcomes) -> tuple[Tensor, Outcomes]:
        # A label is found or missed on its own, whatever happens to the rest of its row.
        row, label = true_labels(region, target, region.possible).on.nonzero(as_tuple=True)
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


class RecallPredictor(SeveralThresholds[RecallLists], kind="recall_predictor"):
    """One list of labels per row, which misses on average at most a share α of the row's true labels.

    A label is listed when its output reaches a cutoff: the highest at which (Σ missed shares + 1) / (n + 1) ≤ α over
    the `n` calibration rows, in exact arithmetic. The guarantee needs the calibration rows and the new row to be
    exchangeable, and unseen by the model. It is about a mean over rows, in which a row without labels misses nothing;
    it does not say that a list holds all of a row's labels. `preds` and the 0/1 `target` are `[B, c]`. `predict` gives
    each row's list as `.possible` (bool `[B, c]`) or `.names(row)`.

    Args:
        inputs: `"logits"` or `"probabilities"`, to rank labels by the model's own outputs. Or the `score`.
        label_names: a name for each column.
        drop_missing: whether to leave out the rows that have an unknown label.
        label_groups: `{name: labels}`, or a list of labels that are each a group. Among the rows that have a label of
            a group, a list misses on average at most α of the row's labels in that group.
        label_alphas: `{name: alpha}`, for groups that have a level of their own.
        score: a fitted score of labels, to rank them by its probabilities, which gives shorter lists. It brings its
            own `inputs`, `label_names` and `drop_missing`.

    >>> predictor = RecallPredictor(inputs="probabilities", label_names=["fire", "smoke", "noise"])
    >>> _ = predictor.calibrate([[0.9, 0.4, 0.1]] * 19, [[1, 1, 0]] * 19)
    >>> predictor.predict([[0.5, 0.3, 0.8]], alpha=0.1).names(0)
    ['fire', 'noise']
    """

    promise = RecallLists.promise

    def __init__(
        self,
        inputs: str | Score | None = None,
        label_names: Sequence[str] | None = None,
        drop_missing: bool = False,
        *,
        label_groups: Mapping[str, Sequence[str]] | Sequence[str] | None = None,
        label_alphas: Mapping[str, float] | None = None,
        score: Score | None = None,
    ) -> None:
        if isinstance(inputs, Score):
            inputs, score = None, inputs
        if score is None:
            super().__init__(MissedLabelScore(inputs, label_names, drop_missing))
        else:
            super().__init__(joint_score(score, "RecallPredictor"))
            other_names = label_names is not None and list(map(str, label_names)) != score.label_names
            if other_names or inputs not in (None, score.inputs) or drop_missing > score.drop_missing:
                raise ValueError("with a score, give inputs, label_names and drop_missing to the score")
        self._groups = LabelGroups.checked(label_groups, label_alphas)
        self._n_labels: int | None = None
        if self.score.label_names is not None:  # A training gives the names only later.
            self._group_columns()

    @property
    def label_groups(self) -> dict[str, list[str]] | None:
        """The labels of each group that has a promise of its own."""
        return self._groups.members or None

    @property
    def label_alphas(self) -> dict[str, float] | None:
        """The levels of the label groups that have their own."""
        return self._groups.alphas or None

    def scores(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        """float64 `[B, k]`: minus the outputs of each row's true labels, padded with −inf to the longest row.

        With label groups, each is followed by its label's number.
        """
        if isinstance(self.score, MissedLabelScore):
            outputs = self.score.outputs(preds)
        else:
            outputs = probabilities_of(self.score, preds, features).probabilities
        costs = recall_bound.true_costs(outputs, labels := true_labels(self.score, target, outputs))
        if not self._group_columns():
            return costs
        numbers = recall_bound.packed(labels.on.nonzero()[:, 1].cpu().numpy(), labels)
        return torch.stack([costs, numbers], dim=2).flatten(1)

    def join_scores(self, batches: Sequence[Tensor]) -> Tensor:
        return recall_bound.joined(batches)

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

    def side_shares(
        self, scores: Tensor, *, alpha: float | None = None, groups: Array | None = None, lowest: Tensor | None = None
    ) -> dict[str, SideShare]:
        thresholds, shares = self._thresholds(alpha, groups, len(scores)).to(scores.device), {}
        missed = self._missed(scores, thresholds if lowest is None else thresholds.maximum(lowest.to(scores.device)))
        known = ~scores.isnan().any(dim=1)
        for name, costs in zip(self._groups.members, self._costs_by_label_group(scores), strict=True):
            present = costs != PADDING
            recall = Outcomes.of(recall_bound.recall(costs, (missed & present).sum(dim=1)), present.any(dim=1) & known)
            level = float(self._groups.level(name, self._level(alpha)))
            shares[f"recall_of_{name}"] = SideShare(f"Recall of {name}", recall, level)
        return shares

    def lowest_thresholds(self, preds: Array, features: Array | None = None) -> Tensor:
        """With `non_empty`, a list that would be empty holds the label with the highest output, and any that tie."""
        return self._costs(preds, features)[0].amin(dim=1, keepdim=True)

    def cutoff(self, alpha: float | None = None, *, group: str | int | None = None) -> float:
        """The lowest output that is listed, or with a score the lowest probability. A label group's may be lower."""
        return -self.threshold(alpha, group=group)

    def examples_missing(self, alpha: float | None = None, *, group: str | int | None = None) -> dict[str, int]:
        """How many more calibration rows with one of its labels each label group needs. 0 is enough."""
        return self._examples_missing(self._rows_of_group(group)[1], self._level(alpha))

    def state(self) -> State:
        groups = {"label_groups": self.label_groups, "label_alphas": self.label_alphas} if self._groups else {}
        return {**super().state(), "n_labels": self._n_labels, **groups}

    @classmethod
    def _uncalibrated(cls, state: State) -> Self:
        score = state["score"]
        ranking = score.shared_state() if isinstance(score, MissedLabelScore) else {"score": score}
        predictor = cls(**ranking, label_groups=state.get("label_groups"), label_alphas=state.get("label_alphas"))
        predictor._n_labels = state["n_labels"]
        return predictor

    @property
    def _n_thresholds(self) -> int:
        return 1 + len(self._groups)

    def _costs(self, preds: Array, features: Array | None) -> tuple[Tensor, Tensor | None]:
        """Gives what it costs to list each label, and the score's probabilities if there is a score."""
        if isinstance(self.score, MissedLabelScore):
            return self.score.costs(self.score.outputs(preds, self._n_labels))[0], None
        probabilities = probabilities_of(self.score, preds, features).probabilities
        return -probabilities, probabilities

    def _group_columns(self) -> list[Tensor]:
        return self._groups.columns(self.score.answer_names(self.score.label_names or []) or None)

    def _true_costs(self, scores: Tensor) -> Tensor:
        return scores[:, 0::2] if self._groups else scores

    def _costs_by_label_group(self, scores: Tensor) -> list[Tensor]:
        costs, labels = scores[:, 0::2], scores[:, 1::2]
        return [costs.masked_fill(~torch.isin(labels, each.to(labels)), PADDING) for each in self._group_columns()]

    def _missed(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        """Says of each true label whether it is above every threshold that applies to it."""
        missed = self._true_costs(scores) > thresholds[:, :1]
        for place, costs in enumerate(self._costs_by_label_group(scores), start=1):
            missed &= (costs == PADDING) | (costs > thresholds[:, place, None])
        return missed

    def _region(self, preds: Array, thresholds: Tensor, features: Array | None) -> RecallLists:
        costs, probabilities = self._costs(preds, features)
        thresholds = thresholds.to(costs.device)
        listed = costs <= thresholds[:, :1]
        for place, columns in enumerate(self._group_columns(), start=1):
            listed[:, columns] |= costs[:, columns] <= thresholds[:, place, None]
        return RecallLists.of(self.score, torch.zeros_like(listed), listed, thresholds[:, 0].clone(), probabilities)

    def _covered(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        return recall_bound.recall(self._true_costs(scores), self._missed(scores, thresholds).sum(dim=1))

    def _arrange(self, scores: Tensor) -> Tensor:
        if scores.ndim != 2 or (self._groups and scores.shape[1] % 2):
            raise ValueError(f"scores has shape {tuple(scores.shape)}, but must be [rows, k], as `scores` returns")
        return scores

    def _threshold_of(self, arranged: Tensor, alpha: Fraction) -> Tensor:
        thresholds = [recall_bound.threshold(self._true_costs(arranged), alpha)]
        for name, costs in zip(self._groups.members, self._costs_by_label_group(arranged), strict=True):
            examples = costs[(costs != PADDING).any(dim=1)]
            thresholds.append(recall_bound.threshold(examples, self._groups.level(name, alpha)))
        return arranged.new_tensor(thresholds)

    def _examples_missing(self, arranged: Tensor, alpha: Fraction) -> dict[str, int]:
        return {
            name: max(0, rows_needed(self._groups.level(name, alpha)) - int((costs != PADDING).any(dim=1).sum()))
            for name, costs in zip(self._groups.members, self._costs_by_label_group(arranged), strict=True)
        }

    def _shortfalls(self, arranged: Tensor, thresholds: Tensor, alpha: Fraction) -> list[str]:
        if thresholds.max() < math.inf:
            return []
        short = [
            f"{name!r} needs {rows} more" for name, rows in self._examples_missing(arranged, alpha).items() if rows
        ]
        named, more = short[:_GROUPS_NAMED_IN_A_WARNING], len(short) - _GROUPS_NAMED_IN_A_WARNING
        return [
            f"too few calibration rows have a label of some label groups: {', '.join(named)}"
            f"{f', and {more} more groups have too few' if more > 0 else ''}. Until then their labels are in every list"
        ]
