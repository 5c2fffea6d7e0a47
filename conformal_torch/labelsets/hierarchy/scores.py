"""The two scores that use each label's parent. Both fit another score to outputs and labels that they transform."""

import copy
import math
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor, refuse_rows
from conformal_torch.core.score import Score
from conformal_torch.core.state import State
from conformal_torch.labelsets.checks import checked_labels, checked_names, dense_or_coo, label_lists
from conformal_torch.labelsets.converted_sets import ConvertedSets
from conformal_torch.labelsets.hierarchy.search import TipSearch, TreeSearch, restricted, without_kin
from conformal_torch.labelsets.hierarchy.tree import Families, Tree, checked_parents, descendants
from conformal_torch.labelsets.interaction import InteractionScore
from conformal_torch.labelsets.learned.score import LearnedInteractionScore
from conformal_torch.labelsets.pairwise import Interactions
from conformal_torch.labelsets.score import LabelScore
from conformal_torch.labelsets.search import Search
from conformal_torch.labelsets.sets import LabelSets
from conformal_torch.labelsets.single_label import SingleLabelScore, one_hot

_LARGEST_LOGIT = 700.0  # Its odds are still finite.


def _twin(score: Any, inputs: str | None, label_names: list[str] | None) -> LabelScore:
    """Copies a score of labels, with two of its arguments replaced."""
    twin = copy.copy(score)
    if isinstance(twin, LabelScore):
        LabelScore.__init__(twin, inputs, label_names, score.drop_missing)
    else:
        twin.stated_inputs, twin.inputs, twin.label_names = inputs, inputs or "logits", label_names
    return twin


class _ScoreWithParents(LabelScore):
    """What both scores share. `inputs`, `label_names` and `drop_missing` are those of `base`."""

    def __init__(self, base: LabelScore, parents: Mapping[Any, Any]) -> None:
        # AutoScore is no LabelScore, but has the same three arguments and gives the same sets.
        is_of_labels = isinstance(base, Score) and base.task == "labels" and hasattr(base, "stated_inputs")
        if not is_of_labels or isinstance(base, _ScoreWithParents):
            raise ValueError(f"base must be a score of labels, such as LearnedInteractionScore(), got {base!r}")
        super().__init__(base.stated_inputs, base.label_names, base.drop_missing)
        self.base = base
        self.parents = checked_parents(parents)
        self.learns_from_preds, self.takes_train_target = base.learns_from_preds, base.takes_train_target
        self._labels: list[str] | None = None
        self._fitted: LabelScore | None = None
        if self.label_names is not None:
            self._arrange(self.label_names)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base!r}, parents of {len(self.parents):,} labels)"

    @property
    def n_labels(self) -> int | None:
        return None if self._labels is None else len(self._labels)

    @property
    def is_fitted(self) -> bool:
        return self._fitted is not None

    def fit_summary(self) -> str | None:
        return None if self._fitted is None else self._fitted.fit_summary()

    def with_adaptive(self, adaptive: bool = True) -> Self:
        """Gives the same fit with this setting of the learned score's `adaptive`. Other scores have no such setting."""
        twin, inner = copy.copy(self), self._inner()
        twin._fitted = inner.with_adaptive(adaptive) if hasattr(inner, "with_adaptive") else inner
        return twin

    @abstractmethod
    def _arrange(self, labels: list[str]) -> None:
        """Finds the parents among these labels, and sets `_labels`."""

    @abstractmethod
    def _inner_cells(self, cells: np.ndarray, name: str) -> tuple[np.ndarray, list[str]]:
        """Turns the cells of true labels into those that `base` is fitted on, and gives their columns' names."""

    @abstractmethod
    def _inner_logits(self, logits: np.ndarray) -> np.ndarray:
        """Turns the model's logits into those that `base` reads."""

    def _fit(
        self, *, target: Array, preds: Array | None, features: Array | None, train_target: Array | None = None
    ) -> None:
        lists = label_lists(target, drop_missing=self.drop_missing)
        new = copy.copy(self)  # After an error, the old fit remains.
        new._arrange(checked_names(self.label_names, lists.n_labels) or list(map(str, range(lists.n_labels))))
        inner_target, names = new._inner_target(target, "target")
        logits = None
        if preds is not None and self.learns_from_preds:
            logits = new._logits(self.checked_outputs(preds, lists.n_labels))
            if lists.unknown is not None and len(lists.unknown) == len(logits):
                logits = logits[~lists.unknown]
        train = None if train_target is None else new._inner_target(train_target, "train_target")[0]
        new._fitted = _twin(self.base, "logits", names).fit(target=inner_target, preds=logits, train_target=train)
        vars(self).update(vars(new))

    def _inner_target(self, target: Array, name: str) -> tuple[Tensor, list[str]]:
        """Transforms labels to fit on. They stay sparse, since there may be very many."""
        lists = label_lists(target, name, drop_missing=self.drop_missing)
        if lists.n_labels != self.n_labels:
            raise ValueError(f"{name} has {lists.n_labels} labels, but target has {self.n_labels}")
        sizes = lists.starts.diff().numpy()
        cells = np.repeat(np.arange(len(sizes)) * lists.n_labels, sizes) + lists.labels.numpy()
        cells, names = self._inner_cells(cells, name)
        places, ones = map(torch.from_numpy, (np.stack(np.divmod(cells, len(names))), np.ones(len(cells), np.uint8)))
        shape = len(sizes), len(names)
        return torch.sparse_coo_tensor(places, ones, shape, device="cpu", check_invariants=True), names

    def _logits(self, outputs: Tensor) -> Tensor:
        values = outputs.numpy().astype(np.float64)
        if self.inputs == "probabilities":
            with np.errstate(divide="ignore"):
                values = np.log(values) - (0 if isinstance(self.base, SingleLabelScore) else np.log1p(-values))
        return torch.from_numpy(self._inner_logits(values.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)))

    def _inner(self) -> LabelScore:
        if self._fitted is None:
            raise ValueError(f"the {type(self).__name__} is not fitted: call fit(target=...) first")
        return self._fitted

    def state(self) -> State:
        # A list, because labels have dots and a state's keys name its tensors.
        parents = [list(pair) for pair in self.parents.items()]
        return {**self.shared_state(), "parents": parents, "labels": self._labels, "fitted": self._inner()}

    @classmethod
    def from_state(cls, state: State) -> Self:
        score = cls(_twin(state["fitted"], state["inputs"], state["label_names"]), dict(state["parents"]))
        score._arrange(state["labels"])
        score._fitted = state["fitted"]
        return score


class ParentScore(_ScoreWithParents, kind="parent_score"):
    """Answers with the labels' parents, such as arXiv's archives in place of its categories.

    It takes the model's outputs and true labels as they are. A parent is true when any of its children is, and a set
    holds the row's combination of true parents with the usual guarantee. Such sets are far shorter.

    Args:
        base: the score to use among the parents, with the model's `label_names` and `inputs`. `fit` fits a copy of it.
        parents: each label's parent, by name. Where parents have parents, the answer is the topmost one. A label
            without a parent stands for itself. Labels without names go by their numbers.

    >>> import conformal_torch as ct
    >>> base = ct.InteractionScore(label_names=["cat", "dog", "oak"])
    >>> score = ParentScore(base, {"cat": "animal", "dog": "animal", "oak": "plant"})
    >>> sets = score.fit(target=[[1, 0, 0], [0, 1, 1]]).region([[1.0, 1.0, -4.0]], threshold=1.0)
    >>> sets.members().names(0), sets.contains([[0, 1, 0]])
    ([['animal']], tensor([True]))
    """

    def _arrange(self, labels: list[str]) -> None:
        self._families, self._labels = Families.of(self.parents, labels), labels
        if isinstance(self.base, SingleLabelScore):  # It needs no fit.
            if len(self._families.names) < 2:
                raise ValueError(f"all classes have the parent {self._families.names[0]!r}, so nothing is left to ask")
            self._fitted = _twin(self.base, "logits", self._families.names)

    def _fit(
        self, *, target: Array, preds: Array | None, features: Array | None, train_target: Array | None = None
    ) -> None:
        if isinstance(self.base, SingleLabelScore) and self.label_names is not None:
            self._arrange(self.label_names)
        else:
            if c := len(self.label_names or ()) or (preds is not None and as_tensor(preds, "preds").shape[1:].numel()):
                target = _as_matrix(self.base, target, c)
                train_target = None if train_target is None else _as_matrix(self.base, train_target, c)
            super()._fit(target=target, preds=preds, features=features, train_target=train_target)

    def answer_names(self, names: list[str]) -> list[str]:
        """Gives the parents' names."""
        return names if self._labels is None else self._families.names

    def label_stand_ins(self) -> dict[str, str]:
        return {} if self._labels is None else descendants(self.parents, self._labels)

    def answer_target(self, target: Array, n_outputs: int) -> Tensor:
        """Turns true labels into true parents, with −1 throughout a row that has an unknown label."""
        return _true_parents(self.base, self._families, target)

    def score(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        """Scores each row's true labels `[B, c]`, or its true parents, as float64 `[B]`."""
        return self._inner().score(self._parent_logits(preds), _true_parents(self.base, self._families, target))

    def region(self, preds: Array, threshold: float | Array, *, features: Array | None = None) -> LabelSets:
        """Each row's combinations of parents that score at most `threshold` (one number, or `[B]`)."""
        sets = self._inner().region(self._parent_logits(preds), threshold)
        return ConvertedSets(sets, partial(_true_parents, self.base, self._families))

    def _parent_logits(self, preds: Array) -> Tensor:
        preds = as_tensor(preds, "preds")
        return self._logits(self.checked_outputs(preds, len(self._families.of_label))).to(preds.device)

    def _inner_cells(self, cells: np.ndarray, name: str) -> tuple[np.ndarray, list[str]]:
        return self._families.cells(cells), self._families.names

    def _inner_logits(self, logits: np.ndarray) -> np.ndarray:
        return self._families.pooled(logits)

    def _search(self, outputs: np.ndarray) -> Search:
        return self.region(outputs, math.inf)._search


def _as_matrix(base: LabelScore, target: Array, n_labels: int) -> Tensor:
    """Reads class numbers too, if `base` is a single-label score or may become one."""
    if isinstance(base, InteractionScore | LearnedInteractionScore):
        return dense_or_coo(target, "target")
    return one_hot(target, n_labels, base.drop_missing)


def _true_parents(base: LabelScore, families: Families, target: Array) -> Tensor:
    c, width = len(families.of_label), len(families.names)
    target = _as_matrix(base, target, c)
    # As many parents as labels are in the labels' order, so the two readings never differ.
    if target.shape[1:] == (width,):
        return target
    labels = checked_labels(target, len(target) if target.ndim else 1, c, drop_missing=base.drop_missing)
    on = np.zeros((len(labels.on), width), bool)
    on.flat[families.cells(np.flatnonzero(labels.on.numpy()))] = True
    return torch.from_numpy(on) if labels.unknown is None else labels.mask(torch.from_numpy(on).to(torch.int8), -1)


class HierarchyScore(_ScoreWithParents, kind="hierarchy_score"):
    """Rules out every combination that has a child without its parent, where the model has outputs for both.

    Such a combination scores inf, and fitting and calibrating refuse true labels that are one. Any other is scored by
    `base`, on its most specific labels. The search stays exact.

    Args:
        base: an `InteractionScore` or a `LearnedInteractionScore`, with the model's `label_names` and `inputs`. `fit`
            fits a copy of it.
        parents: each child's parent, by name. Both must be labels. Labels without names go by their numbers.

    >>> import conformal_torch as ct
    >>> score = HierarchyScore(ct.InteractionScore(label_names=["animal", "cat"]), {"cat": "animal"})
    >>> score.fit(target=[[1, 1], [1, 0]]).region([[0.5, 2.0]], threshold=100.0).members().names(0)
    [['animal', 'cat'], [], ['animal']]
    """

    def __init__(self, base: LabelScore, parents: Mapping[Any, Any]) -> None:
        if not isinstance(base, InteractionScore | LearnedInteractionScore):
            raise ValueError(
                "to require parents, the score must be an InteractionScore or a LearnedInteractionScore "
                f"(--score interaction or learned), got {base!r}"
            )
        super().__init__(base, parents)

    def _arrange(self, labels: list[str]) -> None:
        self._tree, self._labels = Tree.of(self.parents, labels), labels
        self._interactions: Interactions | None = None

    def _check_calibration(self, scores: Tensor) -> None:
        if scores.ndim == 1:
            refuse_rows(scores.isposinf(), "a true label lacks its parent", "add the parents, or mend the hierarchy")

    def _inner_cells(self, cells: np.ndarray, name: str) -> tuple[np.ndarray, list[str]]:
        self._tree.refuse_orphans(cells, name)
        return self._tree.tips(cells), self._tree.names

    def _inner_logits(self, logits: np.ndarray) -> np.ndarray:
        return self._tree.tip_logits(logits)

    def _search(self, outputs: np.ndarray) -> Search:
        tips = cast(TipSearch, self._inner()._search(self._logits(torch.from_numpy(outputs)).numpy()))
        if self._interactions is None:
            self._interactions = without_kin(tips.interactions, self._tree)
        return TreeSearch(restricted(tips, self._interactions), self._tree)
