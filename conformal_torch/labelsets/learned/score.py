"""The score that gives the smallest label sets: minus the log of a fitted probability of the whole combination."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.settings import true_or_false, whole_number
from conformal_torch.core.state import State
from conformal_torch.labelsets.checks import LabelLists, checked_names, label_lists
from conformal_torch.labelsets.learned.adaptive import AdaptiveSearch
from conformal_torch.labelsets.learned.combinations import Combinations
from conformal_torch.labelsets.learned.fitting import fit_model
from conformal_torch.labelsets.learned.model import JointModel
from conformal_torch.labelsets.learned.search import LearnedSearch
from conformal_torch.labelsets.score import LabelScore
from conformal_torch.labelsets.search import Search

MAX_LABELS = 1_000_000
MAX_LABELS_IN_A_ROW = 1_000
"""A row may have at most this many labels on, because fitting visits each pair of them."""


class LearnedInteractionScore(LabelScore, kind="learned_interaction_score"):
    """A score that estimates −log P(combination | outputs), with a joint model that corrects the outputs `[B, c]`.

    The model recalibrates each label, in the light of the labels related to it, and adds terms for pairs, for the
    number of labels, and for how often the exact combination occurs. Its search is exact. With few fitting rows it
    stays close to `InteractionScore()`.

    `fit` takes `preds` and `target` of held-out rows and, if there are any, the training rows' labels as
    `train_target`. Labels may be sparse (torch or SciPy).
    The guarantee holds however well the model fits, provided that no calibration row was used to fit it.

    Args:
        inputs: `"logits"` or `"probabilities"`. Without it they are logits, and plain probabilities are refused.
        label_names: a name for each column.
        seed: for the combinations that `fit` samples. The global random state is neither read nor changed.
        adaptive: whether to cover easy and hard rows about equally often. Easy rows then get smaller sets and hard
            rows larger ones, no set is empty, and scores are no longer log probabilities.
        drop_missing: Leaves rows with an unknown label (NaN, −1 or −100) out of fitting and calibration.

    >>> import torch
    >>> labels = torch.tensor([[1, 1, 0], [0, 0, 1]]).repeat(200, 1)
    >>> logits = 2.0 * labels - 1 + torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    >>> score = LearnedInteractionScore(label_names=["cat", "dog", "fish"])
    >>> score = score.fit(preds=logits[:300], target=labels[:300], train_target=labels[300:])
    >>> score.region([[1.0, -0.2, -1.0]], threshold=2.0).members().names(0)
    [['cat', 'dog']]
    """

    takes_train_target = True

    def __init__(
        self,
        inputs: str | None = None,
        label_names: Sequence[str] | None = None,
        seed: int = 0,
        adaptive: bool = False,
        drop_missing: bool = False,
    ) -> None:
        super().__init__(inputs, label_names, drop_missing)
        self.seed = whole_number(seed, "seed", 0, None)
        self._adaptive = true_or_false(adaptive, "adaptive")
        self._model: JointModel | None = None

    @property
    def adaptive(self) -> bool:
        """Whether the score is adaptive. A change would void a calibration, so `with_adaptive` makes a new score."""
        return self._adaptive

    def with_adaptive(self, adaptive: bool = True) -> Self:
        """Returns a score with the same fit and this setting of `adaptive`. It needs a calibration of its own."""
        twin = copy.copy(self)
        twin._adaptive = true_or_false(adaptive, "adaptive")
        return twin

    @property
    def n_labels(self) -> int | None:
        return None if self._model is None else len(self._model.penalty)

    def _fit(
        self, *, target: Array, preds: Array | None, features: Array | None, train_target: Array | None = None
    ) -> None:
        if preds is None:
            raise ValueError(
                "LearnedInteractionScore learns from outputs on held-out rows: call fit(preds=..., target=..., "
                "train_target=...). With labels alone, use InteractionScore"
            )
        preds, labels = as_tensor(preds, "preds"), label_lists(target, drop_missing=self.drop_missing)
        shape = (len(labels.starts) - 1 if labels.unknown is None else len(labels.unknown), labels.n_labels)
        if preds.shape != shape:
            raise ValueError(f"target has shape {shape}, but preds has shape {tuple(preds.shape)}")
        checked_names(self.label_names, labels.n_labels)
        outputs = self.checked_outputs(preds, labels.n_labels).numpy()
        if labels.unknown is not None:
            outputs = outputs[~labels.unknown.numpy()]
        truth, train = _combinations(labels, "target"), _other_rows(train_target, labels, self.drop_missing)
        # The last bits of matrix products vary with the number of threads, and the fit must not.
        with threadpool_limits(1, user_api="blas"):
            self._model = fit_model(outputs, truth, train, self.inputs == "probabilities", self.seed)

    def _search(self, outputs: np.ndarray) -> Search:
        assert self._model is not None
        search = LearnedSearch(self._model, outputs, self._model.interactions)
        return AdaptiveSearch.of(search) if self._adaptive else search

    def state(self) -> State:
        checked_names(self.label_names, self.n_labels)
        return {**self.shared_state(), "seed": self.seed, "model": self._model, "adaptive": self._adaptive}

    @classmethod
    def from_state(cls, state: State) -> Self:
        score = cls(seed=state["seed"], adaptive=state.get("adaptive", False), **cls.shared_arguments(state))
        score._model = state["model"]
        return score


def _other_rows(train_target: Array | None, target: LabelLists, drop_missing: bool) -> Combinations:
    if train_target is not None:
        train = label_lists(train_target, "train_target", drop_missing=drop_missing)
        if train.n_labels != target.n_labels:
            raise ValueError(f"train_target has {train.n_labels} labels, but target has {target.n_labels}")
        # Counted twice, every fitting row would look like a repeat of an earlier one.
        if not (train.starts.equal(target.starts) and train.labels.equal(target.labels)):
            return _combinations(train, "train_target")
    return Combinations(np.zeros(1, np.int64), np.empty(0, np.int32))


def _combinations(lists: LabelLists, name: str) -> Combinations:
    combinations = Combinations(lists.starts.numpy(), lists.labels.numpy())
    if lists.n_labels > MAX_LABELS:
        problem = f"{name} has {lists.n_labels:,} labels, and the limit is {MAX_LABELS:,}"
    elif (largest := combinations.sizes.max(initial=0)) > MAX_LABELS_IN_A_ROW:
        row = combinations.sizes.argmax()
        problem = f"row {row} of {name} has {largest:,} labels on, and the limit is {MAX_LABELS_IN_A_ROW:,}"
    else:
        return combinations
    raise ValueError(f"{problem} for LearnedInteractionScore: use InteractionScore")
