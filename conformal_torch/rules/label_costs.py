"""Scores that price each label on its own, and take a label set's worst label."""

import math
from abc import abstractmethod
from typing import Self

import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor, row_thresholds
from conformal_torch.core.state import State
from conformal_torch.labelsets.classifier_score import ClassifierScore
from conformal_torch.rules.label_boxes import LabelBoxes, true_labels

_LARGEST = torch.finfo(torch.float64).max


class PerLabelScore(ClassifierScore):
    """The largest of a label set's per-label costs. There is nothing to fit."""

    learns_from_preds = False

    @property
    def n_labels(self) -> int | None:
        """The number of label names, if they were given."""
        return None if self.label_names is None else len(self.label_names)

    @property
    def is_fitted(self) -> bool:
        return True

    def fit(
        self,
        *,
        target: Array,
        preds: Array | None = None,
        features: Array | None = None,
        train_target: Array | None = None,
    ) -> Self:
        """Learns nothing, so it neither outdates a calibration nor uses up rows."""
        return self

    def _fit(self, *, target: Array, preds: Array | None, features: Array | None) -> None:
        pass

    def outputs(self, preds: Array, n_labels: int | None = None) -> Tensor:
        """`preds`, checked, as floats `[B, c]`."""
        given = as_tensor(preds, "preds")
        expected = self.n_labels or n_labels
        if expected is None and (given.ndim != 2 or given.shape[1] == 0):
            raise ValueError(f"preds has shape {tuple(given.shape)}, but must have shape (rows, labels)")
        return self.checked_outputs(given, expected or given.shape[1]).to(given.device)

    @abstractmethod
    def costs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each label's cost when present, and when absent. Both are float64, and broadcast to `outputs`."""

    def cheaper_costs(self, outputs: Tensor) -> Tensor:
        """float64 `[B, c]`: what each label's likelier value costs."""
        return torch.minimum(*self.costs(outputs))

    def label_scores(self, preds: Array, target: Array) -> Tensor:
        """float64 `[B, c]`: what each label's true value costs."""
        outputs = self.outputs(preds)
        labels = true_labels(self, target, outputs)
        return labels.mask(torch.where(labels.on, *self.costs(outputs)))

    def score(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        return self.label_scores(preds, target).amax(dim=1)

    def lowest(self, preds: Array, *, features: Array | None = None) -> Tensor:
        return self.cheaper_costs(self.outputs(preds)).amax(dim=1)

    def region(self, preds: Array, threshold: float | Array, *, features: Array | None = None) -> LabelBoxes:
        outputs = self.outputs(preds)
        return self.boxes(outputs, row_thresholds(threshold, len(outputs), outputs.device)[:, None])

    def boxes(self, outputs: Tensor, thresholds: Tensor) -> LabelBoxes:
        """The region of checked `outputs`, for `thresholds` of shape `[B, 1]` or `[B, c]`."""
        present, absent = self.costs(outputs)
        thresholds = thresholds.to(outputs.device)
        certain = (absent > thresholds).expand_as(outputs).contiguous()
        return LabelBoxes.of(self, certain, present <= thresholds, thresholds.amax(dim=1))

    def state(self) -> State:
        return self.shared_state()

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**cls.shared_arguments(state))


class LabelErrorScore(PerLabelScore, kind="label_error_score"):
    """A label costs |ŷ − y|. For logits it costs the logit of that, which ranks alike and never saturates."""

    def costs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        absent = _finite_copy(outputs)
        return (-absent if self.inputs == "logits" else 1 - absent), absent


class MissedLabelScore(PerLabelScore, kind="missed_label_score"):
    """A present label costs minus its output. An absent one never counts, because listing it misses nothing."""

    def costs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        present = _finite_copy(outputs).neg_()
        return present, present.new_full((), -math.inf)


def _finite_copy(outputs: Tensor) -> Tensor:
    # Infinite costs are reserved: −inf for a label that does not count, +inf for the whole space.
    return outputs.to(torch.float64, copy=True).clamp_(-_LARGEST, _LARGEST)
