"""The drift alarm of a stored calibration, which `predict` and `evaluate` run on one table from its first row."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from conformal_torch.core.predictor import Predictor
from conformal_torch.core.rows import Rows
from conformal_torch.core.state import State, Storable
from conformal_torch.rules.martingale import Martingales
from conformal_torch.rules.movement import ColumnMoments, Movement
from conformal_torch.rules.watching import FEWEST_ROWS, Watch, errors_of, output_series, outputs_of

FALSE_ALARM = 0.01
_MOST_NAMED_COLUMNS = 10_000  # Each costs 112 bytes in the file, and time in every shard.


@dataclass(frozen=True)
class Drift:
    """What the drift alarm found."""

    alarm_row: int | None
    """How many rows had been read when the alarm sounded, or None if it did not."""
    moved: list[Movement]
    """The labels or targets that differ most from the calibration rows, if the alarm sounded."""
    text: str


@dataclass(frozen=True, eq=False)
class DriftReference(Storable, kind="drift_reference"):
    """What a calibration stores of its rows for the alarm: a few quantiles, and each column's mean and spread."""

    outputs: Watch
    scores: Watch | None
    """None for a rule that keeps several scores for each row."""

    def state(self) -> State:
        return vars(self)

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)


class ReferenceRows:
    """Collects a `DriftReference` from the calibration rows, batch after batch in their order."""

    def __init__(self, predictor: Predictor) -> None:
        self._score = predictor.score
        self._series: dict[bool, list[np.ndarray]] = {False: [], True: []}  # Without labels, and with them.
        self._moments: dict[bool, ColumnMoments] = {}

    def add(self, rows: Rows, scores: Tensor) -> None:
        """Takes a batch of calibration rows with the predictor's `scores` of them."""
        outputs = outputs_of(self._score, rows.preds)
        self._add(False, output_series(self._score, outputs), outputs.numpy())
        if scores.ndim == 1:
            known = ~scores.isnan().cpu().numpy()
            self._add(True, scores.cpu().numpy()[known, None], errors_of(self._score, outputs, rows.target)[known])

    def reference(self) -> DriftReference | None:
        """Gives the value for `Predictor.drift_reference`, which is None for fewer than ten rows."""
        watches = {
            labelled: Watch.start(np.concatenate(series), self._moments.get(labelled), labelled)
            for labelled, series in self._series.items()
            if sum(map(len, series)) >= FEWEST_ROWS
        }
        return DriftReference(watches[False], watches.get(True)) if watches else None

    def _add(self, labelled: bool, series: np.ndarray, columns: np.ndarray) -> None:
        self._series[labelled].append(series)
        if (moments := self._moments.get(labelled)) is not None:
            self._moments[labelled] = replace(moments, before=moments.before + moments.sums(columns))
        elif len(columns) and columns.shape[1] <= _MOST_NAMED_COLUMNS:
            self._moments[labelled] = ColumnMoments.start(columns)


class StoredAlarm:
    """Compares a table with the calibration rows. Any rank may `read` a shard, and one must `add` them in order."""

    def __init__(self, predictor: Predictor, *, with_labels: bool) -> None:
        self._predictor, self._watch = predictor, _watch_of(predictor, with_labels)

    def read(self, rows: Rows, scores: Tensor | None = None) -> list[Any]:
        """Gives JSON values for `add`. Rows with labels come with the predictor's `scores` of them."""
        watch, score = self._watch, self._predictor.score
        if watch is None or not len(rows):
            return []
        if not watch.with_labels:
            outputs = outputs_of(score, rows.preds)
            series, columns = output_series(score, outputs), outputs.numpy()
        else:
            assert scores is not None
            known = ~scores.isnan().cpu().numpy()
            series = scores.cpu().numpy()[known, None]
            if watch.moments:
                columns = errors_of(score, outputs_of(score, rows.preds), rows.target)[known]
        return [series.T.tolist(), watch.moments and watch.moments.sums(columns).tolist()]

    def add(self, read: list[Any]) -> None:
        """Takes what `read` gave for the next shard."""
        if read and (watch := self._watch) is not None:
            moments = watch.moments and replace(watch.moments, later=watch.moments.later + read[1])
            self._watch = replace(watch.after(np.array(read[0]).T, FALSE_ALARM), moments=moments)

    def result(self, names: list[str]) -> Drift | None:
        """Gives the finding, or None if the calibration holds nothing to compare these rows with."""
        if (watch := self._watch) is None:
            return None
        row = watch.alarm_row(FALSE_ALARM)
        return Drift(row, watch.moved(names, 5) if row else [], watch.describe(names, FALSE_ALARM))


def _watch_of(predictor: Predictor, with_labels: bool) -> Watch | None:
    if isinstance(reference := predictor.drift_reference, DriftReference):
        return (with_labels and reference.scores) or reference.outputs
    if not with_labels or predictor.needs_several_models or predictor.n_calibration < FEWEST_ROWS:
        return None
    # Every calibration holds its scores, though not their order.
    scores = predictor.join_scores(list(predictor._calibrated().values()))
    return Watch(Martingales.start(scores.numpy()[:, None], 0), None, True) if scores.ndim == 1 else None
