"""What all scores of label combinations share."""

import math
from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor, row_thresholds
from conformal_torch.labelsets.checks import output_values
from conformal_torch.labelsets.classifier_score import ClassifierScore
from conformal_torch.labelsets.search import LabelProbabilities, Search
from conformal_torch.labelsets.sets import LabelSets


class LabelScore(ClassifierScore):
    """A score of whole label combinations. A subclass supplies `n_labels`, `_fit` and `_search`."""

    @property
    @abstractmethod
    def n_labels(self) -> int | None:
        """The number of labels, which is None before `fit`."""

    @abstractmethod
    def _search(self, outputs: np.ndarray) -> Search:
        """The search over checked outputs: contiguous float32 or float64 `[B, c]`, which it may keep."""

    @property
    def is_fitted(self) -> bool:
        return self.n_labels is not None

    def score(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        """Scores each row's 0/1 labels `[B, c]`, dense or sparse, against its outputs. Returns float64 `[B]`."""
        preds = as_tensor(preds, "preds")
        search = self._checked_search(preds, copy=False)
        labels = self.checked_labels(target, len(search), search.n_labels)
        return labels.mask(search.score(labels.on, torch.get_num_threads())).to(preds.device)

    def region(self, preds: Array, threshold: float | Array, *, features: Array | None = None) -> LabelSets:
        """Each row's label combinations that score at most `threshold` (one number, or `[B]`)."""
        preds = as_tensor(preds, "preds")
        # Copied, because the search runs later, when the caller may have reused its buffer.
        search = self._checked_search(preds, copy=True)
        thresholds = row_thresholds(threshold, len(search), preds.device)
        return LabelSets(search, thresholds, self.label_names, self.drop_missing)

    def lowest(self, preds: Array, *, features: Array | None = None) -> Tensor:
        """float64 `[B]`: the score of each row's best combination, or of the best one found within the work budget."""
        sets = self.region(preds, math.inf)
        best = sets.members(limit=1)._listing
        return torch.from_numpy(best.rows(np.arange(len(sets))).scores).to(sets.threshold.device)

    def label_probabilities(self, preds: Array, limit: int = 256) -> LabelProbabilities:
        """Each label's probability, and each row's best combination with its own. It needs no calibration."""
        return self.region(preds, math.inf).label_probabilities(limit)

    def _checked_search(self, preds: Tensor, *, copy: bool) -> Search:
        if (n_labels := self.n_labels) is None:
            raise ValueError(f"the {type(self).__name__} is not fitted: call fit(target=...) first")
        return self._search(output_values(preds, n_labels, self.stated_inputs, copy=copy))
