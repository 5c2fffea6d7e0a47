"""The score that picks and fits the one with the smallest regions."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from conformal_torch.auto.comparison import FEWEST_ROWS, OBJECTIVES, Choice
from conformal_torch.auto.labels import choose_labels
from conformal_torch.auto.regression import choose_regression
from conformal_torch.core.errors import warn
from conformal_torch.core.inputs import Array, as_device
from conformal_torch.core.score import Score, Task
from conformal_torch.core.settings import true_or_false, whole_number
from conformal_torch.core.state import State
from conformal_torch.labelsets.checks import checked_inputs, checked_names
from conformal_torch.regression.limits import Limit, Limits

_OWN_SETTINGS = {"labels": ("inputs", "label_names"), "regression": ("lower_limit", "upper_limit")}
_LOG_LARGEST_FLOAT = 709.0


class AutoScore(Score, kind="auto_score"):
    """Compares the package's scores on the fitting rows, and becomes the one whose regions are smallest.

    Each candidate is measured on consecutive blocks of rows that it was not fitted on, so keep rows that have a time
    order in that order. No calibration row takes part, so the guarantee stands. With fewer than 60 fitting rows it is
    `EllipsoidScore()` or `InteractionScore()`, and warns. A saved score holds no fitting rows.

    For regression it tries ellipsoids and boxes, both fixed and learned. They learn from `features`, which may have any
    units and gaps (NaN), or from `preds` where there are none. It moves the centres where the model is biased.

    For labels it tries the default score and the learned one, plain and adaptive, and `fit` also takes `train_target`.
    If every row has exactly one label, it is `SingleLabelScore()`.

    Args:
        task: `"regression"` or `"labels"`.
        objective: `"mean_log_size"` makes the typical region small. `"mean_size"` makes the mean small, which covers
            hard rows less often.
        seed: The seed of the candidates' training. The global random state is neither read nor changed.
        inputs: For labels, whether `preds` are `"logits"` or `"probabilities"`. Without it they are logits.
        label_names: For labels, a name for each column.
        lower_limit: For regression, the least that the targets can be: one number, or one for each.
        upper_limit: For regression, the most that they can be.
        drop_missing: Leaves rows with a missing target or an unknown label out of fitting and calibration.

    >>> errors = torch.rand(90, 6, generator=torch.Generator().manual_seed(0)) - 0.5
    >>> score = AutoScore("regression").fit(preds=torch.zeros(90, 6), target=errors)
    >>> score.comparison["box"] < score.comparison["ellipsoid"]
    True
    """

    needs_held_out_rows = fills_features = True

    def __init__(
        self,
        task: Task,
        *,
        objective: str = "mean_log_size",
        seed: int = 0,
        inputs: str | None = None,
        label_names: Sequence[str] | None = None,
        lower_limit: Limit = None,
        upper_limit: Limit = None,
        drop_missing: bool = False,
    ) -> None:
        if task not in tuple(_OWN_SETTINGS):
            raise ValueError(f'task must be "regression" or "labels", got {task!r}')
        if objective not in OBJECTIVES:
            raise ValueError(f"objective must be {' or '.join(OBJECTIVES)}, got {objective!r}")
        self.task, self.objective, self.seed = task, objective, whole_number(seed, "seed", 0)
        self.stated_inputs = None if inputs is None else checked_inputs(inputs)
        self.inputs, self.label_names = self.stated_inputs or "logits", checked_names(label_names)
        limits = Limits.of(lower_limit, upper_limit)
        self.lower_limit, self.upper_limit = limits.lower, limits.upper
        self.drop_missing = true_or_false(drop_missing, "drop_missing")
        for other, names in _OWN_SETTINGS.items():
            if other != task and (given := [name for name in names if name in self.changed_settings()]):
                raise ValueError(f"{given[0]} is for {other}, but the task is {task}")
        self.takes_train_target = task == "labels"
        self.needs_features = False if task == "labels" else None
        self._choice: Choice | None = None

    def __getattr__(self, name: str) -> Any:
        # What only label scores have, such as `label_probabilities`, is the chosen one's.
        if name.startswith("_") or self.task != "labels" or self._choice is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._choice.score, name)

    @property
    def settings(self) -> State:
        return super().settings | {"inputs": self.stated_inputs}

    @property
    def is_fitted(self) -> bool:
        return self._choice is not None

    @property
    def choice(self) -> str:
        """The name of the candidate that won."""
        return self._chosen().name

    @property
    def comparison(self) -> dict[str, float]:
        """Each candidate's size on the held-out blocks: its number of combinations, or the m-th root of its volume."""
        logs = self._chosen().log_sizes
        return {name: math.exp(log) if log < _LOG_LARGEST_FLOAT else math.inf for name, log in logs.items()}

    @property
    def bias(self) -> Tensor | None:
        """float64 `[m]`: what is added to all predictions, if that made the regions smaller."""
        inputs = self._chosen().inputs
        return None if inputs is None else inputs.bias

    @property
    def penalises_pairs(self) -> bool:
        return self._choice is not None and self._choice.score.penalises_pairs

    def fit_summary(self) -> str:
        """Says in a sentence what was chosen, and how the candidates compared."""
        if self.choice == "single-label":
            return "AutoScore chose single-label, because every row has exactly one label"
        if not self.comparison:
            return (
                f"AutoScore needs {FEWEST_ROWS} fitting rows to compare scores, so it is the plain {self.choice} score"
            )
        sizes = ", ".join(
            f"{name} {size:,.0f}" if 100 <= size < 1e6 else f"{name} {size:.3g}"
            for name, size in self.comparison.items()
        )
        average = "mean" if self.objective == "mean_size" else "typical"
        measure = "set size" if self.task == "labels" else "width"
        moved = "" if self.bias is None else ", and corrects the model's bias"
        return f"AutoScore chose {self.choice}{moved} ({average} {measure} on held-out fitting rows: {sizes})"

    def _fit(
        self, *, target: Array, preds: Array | None, features: Array | None, train_target: Array | None = None
    ) -> None:
        settings = {name: self.settings[name] for name in (*_OWN_SETTINGS[self.task], "drop_missing")}
        if self.task == "labels":
            self._keep(choose_labels(preds, target, train_target, self.objective, self.seed, **settings))
        else:
            self._keep(choose_regression(preds, target, features, self.objective, self.seed, **settings))
        if not self.comparison and self.choice != "single-label":
            warn(self.fit_summary())

    def score(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        return self._chosen().score.score(target=target, **self._inputs(preds, features))

    def region(self, preds: Array, threshold: float | Array, *, features: Array | None = None) -> Any:
        """Gives the chosen score's regions: `Ellipsoids`, `Boxes` or `LabelSets`."""
        return self._chosen().score.region(threshold=threshold, **self._inputs(preds, features))

    def lowest(self, preds: Array, *, features: Array | None = None) -> Tensor:
        return self._chosen().score.lowest(**self._inputs(preds, features))

    def answer_target(self, target: Array, n_outputs: int) -> Any:
        return self._chosen().score.answer_target(target, n_outputs)

    def to(self, device: torch.device | str) -> Self:
        if (choice := self._choice) is not None:
            inputs = choice.inputs and choice.inputs.to(as_device(device))
            self._choice = replace(choice, score=copy.copy(choice.score).to(device), inputs=inputs)
        return self

    def state(self) -> State:
        return {"settings": self.settings, "choice": None if self._choice is None else vars(self._choice)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        score = cls(**state["settings"])
        if state["choice"] is not None:
            score._keep(Choice(**state["choice"]))
        return score

    def _keep(self, choice: Choice) -> None:
        self._choice = choice
        self.needs_features = choice.inputs is not None and choice.inputs.feature_means is not None

    def _chosen(self) -> Choice:
        if self._choice is None:
            raise ValueError("the score is not fitted: call fit(preds=, target=) on rows that will not calibrate it")
        return self._choice

    def _inputs(self, preds: Array, features: Array | None) -> dict[str, Any]:
        inputs = self._chosen().inputs
        return {"preds": preds} if inputs is None else inputs(preds, features)
