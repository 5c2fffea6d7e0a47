"""What the drift alarm reads of each row, and what it keeps of the rows that it has seen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.dependence import depends_on_neighbors, rows_per_independent_row
from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.score import Score
from conformal_torch.core.state import State, Storable
from conformal_torch.labelsets.checks import checked_labels, output_values
from conformal_torch.regression.checks import checked_preds
from conformal_torch.rules.martingale import Martingales
from conformal_torch.rules.movement import ColumnMoments, Movement

FEWEST_ROWS = 10
_REGRESSION_SERIES, _LABEL_BUNDLES = 16, 6
_LONGEST_STRIDE, _FEWEST_THINNED_ROWS = 40, 50
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True, eq=False)
class Watch(Storable, kind="watch"):
    """The evidence that later rows are unlike some reference rows. Its size is fixed, and `after` gives a new one."""

    martingales: Martingales
    moments: ColumnMoments | None
    with_labels: bool
    stride: float = 1.0
    """One row in this many is tested. It is above 1 where the reference rows depended on their neighbours."""
    rows: int = 0

    @classmethod
    def start(cls, series: np.ndarray, moments: ColumnMoments | None, with_labels: bool, seed: int = 0) -> Self:
        """Starts from the `[n, C]` series of the reference rows, in the order of their arrival."""
        stride = _stride(series)
        return cls(Martingales.start(series[_tested(0, len(series), stride)], seed), moments, with_labels, stride)

    def after(self, series: np.ndarray, false_alarm: float) -> Self:
        """Gives the watch that has also seen these rows. The evidence stops moving once it has sounded the alarm."""
        martingales = self.martingales
        if self.evidence(false_alarm) < 1:
            tested = series[_tested(self.rows, len(series), self.stride)]
            martingales = martingales.after(tested, self._goal(false_alarm))
        return replace(self, martingales=martingales, rows=self.rows + len(series))

    def evidence(self, false_alarm: float) -> float:
        """Gives the evidence of a change, as a share of what sounds the alarm."""
        return float(self.martingales.wealth.max() / self._goal(false_alarm))

    def alarm_row(self, false_alarm: float) -> int | None:
        """Says how many rows had been seen when the alarm sounded, if it has."""
        return math.ceil(self.martingales.rows * self.stride) if self.evidence(false_alarm) >= 1 else None

    def moved(self, names: Sequence[str] | None, limit: int) -> list[Movement]:
        """Lists the labels or targets that differ most from the reference rows."""
        return self.moments.movements(names, "error" if self.with_labels else "output", limit) if self.moments else []

    def describe(self, names: Sequence[str] | None, false_alarm: float) -> str:
        """Says in a sentence or two whether the alarm has sounded, and what moved most."""
        if (row := self.alarm_row(false_alarm)) is None:
            unseen = "" if self.with_labels else " The outputs alone cannot show that the truth has changed."
            return f"No drift alarm in {self.rows:,} rows.{unseen}"
        what = f"scores are {self.martingales.direction()} than" if self.with_labels else "outputs differ from"
        moved = f" Moved most: {'; '.join(map(str, self.moved(names, 3)))}." if self.moments else ""
        return f"Drift alarm at row {row:,} of {self.rows:,}: the {what} those of the calibration rows.{moved}"

    def state(self) -> State:
        # The count is a tensor, whose size in a file does not depend on its digits.
        return vars(self) | {"rows": torch.tensor([self.rows], device="cpu")}

    @classmethod
    def from_state(cls, state: State) -> Self:
        settings: State = state | {"rows": int(state["rows"])}
        return cls(**settings)

    def _goal(self, false_alarm: float) -> float:
        # The series depend on one another, so each gets its share of the false alarms.
        return len(self.martingales.cuts) / false_alarm


def outputs_of(score: Score, preds: Array, width: int | None = None) -> Tensor:
    """float64 `[B, c]` on the CPU: each label's probability, or each target's prediction."""
    given = as_tensor(preds, "preds")
    if score.task == "regression":
        if score.inputs == "quantiles" and given.ndim == 3:  # The middle of two quantiles stands for them.
            given = given.double().mean(dim=2)
        return checked_preds(given.flatten(1) if given.ndim > 2 else given, width).cpu()
    values = output_values(given, width or given.shape[-1], getattr(score, "stated_inputs", score.inputs))
    outputs = torch.from_numpy(values).double()
    return outputs.sigmoid() if score.inputs == "logits" else outputs


def errors_of(score: Score, outputs: Tensor, target: Array) -> np.ndarray:
    """`[B, c]`: the truth minus the `outputs_of` the same rows."""
    if score.task == "regression":
        truth = as_tensor(target, "target").cpu().reshape(outputs.shape)
    elif not hasattr(target, "toarray") and (classes := as_tensor(target, "target")).ndim == 1:
        truth = classes.cpu()[:, None] == torch.arange(outputs.shape[1], device="cpu")
    elif np.shape(target)[-1] != outputs.shape[1]:  # The truth of a hierarchy's parents says nothing of one label.
        truth = outputs
    else:
        truth = checked_labels(target, *outputs.shape, drop_missing=score.drop_missing).on
    errors = (truth if truth.dtype == torch.bool else truth.double()).numpy().astype(np.float64)
    errors -= outputs.numpy()
    return errors


def output_series(score: Score, outputs: Tensor) -> np.ndarray:
    """`[B, C]`: the few numbers of each row that the alarm watches where there are no labels."""
    if score.task == "regression":
        return _bundled(outputs.numpy(), _REGRESSION_SERIES)
    chances = outputs.numpy()
    doubt, count = np.minimum(chances, 1 - chances).sum(axis=1), chances.sum(axis=1)
    # Rounded, because the last bits of a sigmoid depend on the batch, and would tell equal rows apart.
    return np.column_stack([doubt, count, _bundled(chances, _LABEL_BUNDLES)]).astype(np.float32)


def _bundled(outputs: np.ndarray, bundles: int) -> np.ndarray:
    """Sums every `bundles`-th column, so that the cost and the lost power do not grow with the columns."""
    return np.column_stack([outputs[:, first::bundles].sum(axis=1) for first in range(min(bundles, outputs.shape[1]))])


def _stride(series: np.ndarray) -> float:
    longest = min(_LONGEST_STRIDE, len(series) // _FEWEST_THINNED_ROWS)
    if longest < 2 or not depends_on_neighbors(series):
        return 1.0
    ranks = (np.sort(column).searchsorted(column).astype(float) for column in series.T)
    run = max(rows_per_independent_row(each - each.mean(), float(each.var())) for each in ranks)
    # Not a whole number, or it could test only one hour of the day, or one of several series that take turns.
    return min(math.ceil(1.5 * run), longest - 1) + _GOLDEN


def _tested(rows_before: int, rows: int, stride: float) -> np.ndarray | slice:
    return slice(None) if stride == 1 else np.diff(np.arange(rows_before, rows_before + rows + 1) // stride) > 0
