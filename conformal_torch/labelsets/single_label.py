"""The score of a classifier that picks exactly one class for each row, as a softmax does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor, refuse_rows
from conformal_torch.core.region import Size
from conformal_torch.core.score import BEYOND_REACH
from conformal_torch.core.settings import true_or_false
from conformal_torch.core.state import State
from conformal_torch.labelsets.checks import dense_or_coo
from conformal_torch.labelsets.converted_sets import ConvertedSets
from conformal_torch.labelsets.score import LabelScore
from conformal_torch.labelsets.search import Count, Effort, LabelProbabilities, Listing, Minima, Row, Search
from conformal_torch.labelsets.sets import LabelSets

_LARGEST_LOGIT = 1e100  # Infinite logits stop here, so that every class has a finite score.
_NOT_ONE_LABEL = BEYOND_REACH  # It is finite, so that a threshold which reaches it shows its cause.
_ADVICE = "for any number of labels a row, use LearnedInteractionScore or InteractionScore (--score learned)"


def one_hot(target: Array, n_classes: int, drop_missing: bool) -> Tensor:
    """Turns class numbers into a 0/1 matrix, with −1 throughout a row whose class is unknown. A matrix stays."""
    target = dense_or_coo(target, "target")
    if target.shape[1:] not in ((), (1,)):
        return target
    numbers = target.to_dense().reshape(-1).double()
    unknown = numbers.isnan() | (numbers == -1) | (numbers == -100)
    if not drop_missing:
        advice = "fill them in, or create the score with drop_missing=True to leave such rows out"
        refuse_rows(unknown, "target has unknown classes (NaN, -1 or -100)", advice)
    on = numbers[:, None] == torch.arange(n_classes, device="cpu")
    problem = f"target has values other than the class numbers 0 to {n_classes - 1}"
    refuse_rows(~on.any(dim=1) & ~unknown, problem, "number the classes from 0, in the order of the outputs")
    return on.to(torch.int8).masked_fill(unknown[:, None], -1) if unknown.any() else on


class SingleLabelScore(LabelScore, kind="single_label_score"):
    """−log of a class's probability, for outputs `[B, c]` of which exactly one is true. Logits go through a softmax.

    Each member of a set is one class, so `size()` counts classes and the possible labels of `bounds()` are the set.
    A target holds class numbers `[B]`, or is one-hot `[B, c]`. The score learns nothing, and needs no `fit`.

    Args:
        inputs: `"logits"` or `"probabilities"`. Without it they are logits, and plain probabilities are refused.
        label_names: a name for each class.
        drop_missing: Leaves rows with an unknown class (NaN, −1 or −100) out of calibration.
        strict: whether a row with no true label, or with several, is refused. If not, it counts as a miss, and only
            a level that such rows put out of reach is refused.

    >>> sets = SingleLabelScore(label_names=["cat", "dog", "fish"]).region([[1.0, 2.0, -3.0]], threshold=2.0)
    >>> sets.members().names(0), sets.contains([2])
    ([['dog'], ['cat']], tensor([False]))
    """

    learns_from_preds = False
    one_label_a_row = True

    def __init__(
        self,
        inputs: str | None = None,
        label_names: Sequence[str] | None = None,
        drop_missing: bool = False,
        strict: bool = True,
    ) -> None:
        super().__init__(inputs, label_names, drop_missing)
        self.strict = true_or_false(strict, "strict")
        self._n_classes: int | None = None

    @property
    def n_labels(self) -> int | None:
        """The number of classes: that of `label_names`, or else that of the first rows that were scored."""
        return self._n_classes if self.label_names is None else len(self.label_names)

    @property
    def is_fitted(self) -> bool:
        return True

    def _fit(self, *, target: Array, preds: Array | None, features: Array | None) -> None:
        self._n_classes = None

    def answer_target(self, target: Array, n_outputs: int) -> Tensor:
        """Turns class numbers into a one-hot matrix, with −1 throughout a row whose class is unknown."""
        return one_hot(target, n_outputs, self.drop_missing)

    def score(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        """Scores each row's true class, as float64 `[B]`."""
        preds = as_tensor(preds, "preds")
        search = self._checked_search(preds, copy=False)
        labels = self.checked_labels(self.answer_target(target, search.n_labels), len(search), search.n_labels)
        odd = labels.mask(labels.on.sum(dim=1) != 1, False)
        if self.strict:
            refuse_rows(odd, "SingleLabelScore needs one true label a row, but target has none or several", _ADVICE)
        if len(search):  # So a calibration refuses the outputs of a model with other classes.
            self._n_classes = search.n_labels
        return labels.mask(search.score(labels.on, 1).masked_fill(odd, _NOT_ONE_LABEL)).to(preds.device)

    def region(self, preds: Array, threshold: float | Array, *, features: Array | None = None) -> LabelSets:
        """Each row's classes that score at most `threshold` (one number, or `[B]`)."""
        sets = super().region(preds, threshold)
        if not self.strict and (sets.threshold == _NOT_ONE_LABEL).any():
            raise ValueError(
                "too many calibration rows have no label, or several, for sets of single classes to reach this level: "
                f"raise alpha or, {_ADVICE}"
            )
        return ConvertedSets(sets, partial(self.answer_target, n_outputs=sets._search.n_labels))

    def _checked_search(self, preds: Tensor, *, copy: bool) -> Search:
        if preds.shape != (0,) and (preds.ndim != 2 or preds.shape[1] < 2):
            raise ValueError(
                f"preds has shape {tuple(preds.shape)}, but must have shape (rows, classes), with at least 2 classes. "
                "For a model with one logit, use InteractionScore"
            )
        return self._search(self.checked_outputs(preds, self.n_labels or max(preds.shape[-1], 2)).numpy())

    def _search(self, outputs: np.ndarray) -> Search:
        values = outputs.astype(np.float64)
        if self.inputs == "probabilities":
            return ClassSearch(0.0 - np.log(values.clip(min=np.finfo(np.float64).smallest_subnormal)))
        values = values.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        gaps = values.max(axis=1, keepdims=True) - values
        return ClassSearch(gaps + np.log(np.exp(-gaps).sum(axis=1, keepdims=True)))

    def state(self) -> State:
        return {**self.shared_state(), "strict": self.strict, "n_classes": self._n_classes}

    @classmethod
    def from_state(cls, state: State) -> Self:
        score = cls(**cls.shared_arguments(state), strict=state["strict"])
        score._n_classes = state["n_classes"]
        return score


@dataclass
class ClassListing(Listing):
    """Each row's best classes and their scores, as `[B, limit]`. The first `counts` of them are members."""

    classes: np.ndarray
    class_scores: np.ndarray

    def row(self, index: int) -> Row:
        return self.rows(np.array([index]))

    def rows(self, index: np.ndarray) -> Row:
        listed = np.arange(self.classes.shape[1]) < self.counts[index, None]
        return Row(np.arange(listed.sum() + 1), self.classes[index][listed], self.class_scores[index][listed])


@dataclass
class ClassSearch(Search):
    """The search among single classes, whose `scores` are float64 `[B, c]`. It needs no work budget."""

    scores: np.ndarray

    def __post_init__(self) -> None:
        self.n_labels = self.scores.shape[1]

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, rows: Tensor) -> Self:
        return type(self)(self.scores[rows.numpy()])

    def score(self, target: Tensor, workers: int) -> Tensor:
        """Anything but one class scores NaN, so that not even the set of all classes holds it."""
        on = target.numpy()
        return torch.from_numpy(np.where(on.sum(axis=1) == 1, self.scores[np.arange(len(on)), on.argmax(1)], math.nan))

    def count(self, thresholds: Tensor, limit: int, effort: Effort) -> Count:
        counts = self._counts(thresholds)
        return Count(torch.from_numpy(counts.clip(max=limit)), torch.from_numpy(counts <= limit))

    def members(self, thresholds: Tensor, limit: int, algorithm: str, effort: Effort) -> Listing:
        counts, complete = (each.numpy() for each in self.count(thresholds, limit, effort))
        classes = self.scores.argsort(axis=1, kind="stable")[:, : counts.max(initial=0)].astype(np.int32)
        ranked, generated = np.ones_like(complete), np.full_like(counts, self.n_labels)
        return ClassListing(counts, complete, ranked, generated, classes, np.take_along_axis(self.scores, classes, 1))

    def size(self, thresholds: Tensor, quick: bool, effort: Effort) -> Size:
        with np.errstate(divide="ignore"):
            return Size.exactly(torch.from_numpy(np.log(self._counts(thresholds), dtype=np.float64)))

    def minima(self, thresholds: Tensor | None, required: Tensor | None, effort: Effort) -> Minima:
        on = self.scores.copy()
        if required is not None:
            on[np.arange(self.n_labels) != required.numpy()[:, None]] = math.inf
        best, second = np.partition(on, 1, axis=1)[:, :2].T[:, :, None]
        off = np.where(on == best, second, best)
        return Minima(*map(torch.from_numpy, (on, off, np.ones(len(self), bool))))

    def label_probabilities(self, limit: int, effort: Effort) -> LabelProbabilities:
        """Normalises over all classes, so nothing is left out."""
        weights = np.exp(self.scores.min(axis=1, keepdims=True) - self.scores)
        shares = weights / weights.sum(axis=1, keepdims=True)
        best = np.arange(self.n_labels) == self.scores.argmin(axis=1)[:, None]
        fields = shares, np.zeros(len(self)), best, shares[best], np.ones(len(self), bool)
        return LabelProbabilities(*map(torch.from_numpy, fields))

    def _counts(self, thresholds: Tensor) -> np.ndarray:
        return (self.scores <= thresholds.numpy()[:, None]).sum(axis=1)
