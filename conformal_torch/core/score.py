"""The base class of scores, which say how strange a candidate output is."""

from abc import ABC, abstractmethod
from typing import Any, Literal, Self

import torch
from torch import Tensor

from conformal_torch.core.fitted_rows import FittedRows, fitted_rows
from conformal_torch.core.inputs import Array
from conformal_torch.core.matching import Matcher, MatchesInputs, Method
from conformal_torch.core.names import Names
from conformal_torch.core.region import Region
from conformal_torch.core.settings import Configured
from conformal_torch.core.state import Storable

Task = Literal["labels", "regression"]

BEYOND_REACH = 1e300
"""From here up, a score is that of a truth which no answer can hold, such as two labels among single classes."""


class Score(MatchesInputs, Configured, Storable, ABC):
    """Says how strange a candidate output is, given a model's output. Lower is more plausible.

    Any fixed score keeps the guarantee, provided that it learned nothing from the calibration rows.

    A score of your own defines `score`, `region`, `is_fitted` and `_fit`, which `fit` calls. To be saved, it also has
    a name, as in `class MyScore(ct.Score, kind="my_score")`, a `state()` that gives a dict of tensors and JSON values,
    and a class method `from_state(state)`.
    """

    task: Task = "regression"
    """Whether the outputs are a classifier's, `"labels"`, or a regressor's, `"regression"`."""

    inputs: str = "logits"
    """What a classifier's `preds` are: `"logits"` or `"probabilities"`."""

    label_names: list[str] | None = None
    """A classifier's labels, in the order of the columns."""

    learns_from_preds: bool = True
    """Whether `fit` needs the model's outputs. If so, it has to be fitted again whenever the weights change."""

    needs_features: bool | None = None
    """Whether every call needs `features`. With None, they are passed on where there are any."""

    takes_train_target: bool = False
    """Whether `_fit` also takes the training rows' labels, as `train_target`. Other scores ignore them."""

    one_label_a_row: bool = False
    """Whether a classifier's outputs are for classes, of which exactly one is true."""

    fills_features: bool = False
    """Whether `features` may have gaps (NaN)."""

    needs_held_out_rows: bool = False
    """Whether the model's training rows, on which it errs too little, would mislead the fit."""

    drop_missing: bool = False
    """Whether a target may be missing (NaN). Such a row scores NaN, and fitting and calibration leave it out."""

    follows_errors: bool = False
    """Whether labels move the score. If so, it defines `followed`, `running_state` and `with_running_state`."""

    _fit_count = 0
    _fitted_rows: FittedRows | None = None
    _fitted_names = Names()

    @property
    def penalises_pairs(self) -> bool:
        """Whether `plots.penalty_matrix` has something to show of this score."""
        return False

    def fit(
        self,
        *,
        target: Array,
        preds: Array | None = None,
        features: Array | None = None,
        train_target: Array | None = None,
    ) -> Self:
        """Learns from rows that are not calibration rows, and returns self. After an error the old fit remains.

        `train_target` holds the labels of other rows, such as the model's training rows, for a score that takes them.
        """
        more = {"train_target": train_target} if self.takes_train_target else {}
        self._fit(target=target, preds=preds, features=features, **more)
        # These let a predictor notice that its calibration is outdated, or that it gets the rows of the fit.
        self._fit_count += 1
        self._fitted_rows = fitted_rows(preds, target, more.get("train_target"), self.task)
        self._rows_were_stored = False
        return self

    def fit_summary(self) -> str | None:
        """Gives a sentence on what the fit decided, if it decided anything."""
        return None

    @abstractmethod
    def _fit(self, *, target: Array, preds: Array | None, features: Array | None) -> None:
        """Replaces, and never changes in place, what was learned: regions made earlier still refer to it."""

    @property
    @abstractmethod
    def is_fitted(self) -> bool:
        """Whether `score` and `region` can be called."""

    @abstractmethod
    def score(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        """float64 `[B]`, on the device of `preds`."""

    @abstractmethod
    def region(self, preds: Array, threshold: float | Array, *, features: Array | None = None) -> Region:
        """The region at a given threshold (one number, or `[B]`), without calibration."""

    def lowest(self, preds: Array, *, features: Array | None = None) -> Tensor:
        """float64 `[B]`: the score of each row's best output, so a threshold at which its region is not empty."""
        return self.score(preds, preds, features=features)

    def answer_names(self, names: list[str]) -> list[str]:
        """Gives the names that regions answer with, from those of the model's outputs. They are usually the same."""
        return names

    def label_stand_ins(self) -> dict[str, str]:
        """Gives, for each name that only answers have, a label of the model that means the same as a true label."""
        return {}

    def answer_target(self, target: Array, n_outputs: int) -> Array:
        """Gives `target` in the form that regions answer in, such as class numbers as 0/1 labels. That form stays."""
        return target

    def followed(self, preds: Array, target: Array) -> Self:
        """Gives a copy that has also seen these rows, in their order. This score stays as it is."""
        return self

    def running_state(self) -> Tensor:
        """float64 `[k]` on the CPU: all that `followed` changes."""
        return torch.empty(0, dtype=torch.float64, device="cpu")

    def with_running_state(self, state: Tensor) -> Self:
        """Gives a copy as it was when `running_state` gave `state`."""
        return self

    def to(self, device: torch.device | str) -> Self:
        """Keeps what was learned on `device`, to save a copy on each call, and returns self. Results do not change."""
        return self

    def _check_calibration(self, scores: Tensor) -> None:
        """Raises if the scores of the calibration rows show that the score does not suit them."""

    def _known_names(self) -> Names:
        return Names(self.label_names, *self._fitted_names[1:]) if self.label_names else self._fitted_names

    def _call(self, method: Method, arguments: dict[str, Any]) -> Any:
        fitting = method.__name__ == "fit"
        matcher = Matcher(Names(self.label_names) if fitting else self._known_names(), True, self, fitting=fitting)
        matcher.match(arguments)
        result = method(self, **arguments)
        if fitting:
            self._fitted_names = matcher.names
        elif isinstance(result, Region):
            result._matcher = matcher
        return result
