"""The drift alarm of a stored calibration, which `predict` and `evaluate` run on one table from its first row."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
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
_WORTH_TELLING = 100  # Silence over fewer rows says little.
_STRIDES = (1.0, 3.618, 9.618, 19.618, 45.618)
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
            self._moments[labelled] = ColumnMoments.start(columns, self._score.task == "labels")


class StoredAlarm:
    """Compares a table with the calibration rows. Any rank may `read` a shard, and one must `add` them in order."""

    def __init__(self, predictor: Predictor, *, with_labels: bool) -> None:
        self._predictor, self._with_labels, self._stored = predictor, with_labels, None
        if isinstance(reference := predictor.drift_reference, DriftReference):
            self._stored = (with_labels and reference.scores) or reference.outputs

    def read(self, rows: Rows, scores: Tensor | None = None) -> list[Any]:
        """Gives JSON values for `add`. Rows with labels come with the predictor's `scores` of them."""
        watch, score = self._stored, self._predictor.score
        if not len(rows):
            return []
        if watch is not None and not watch.with_labels:
            outputs = outputs_of(score, rows.preds)
            series, columns = output_series(score, outputs), outputs.numpy()
        elif scores is not None and scores.ndim == 1:
            known = ~scores.isnan().cpu().numpy()
            series = scores.cpu().numpy()[known, None]
            if watch is not None and watch.moments:
                columns = errors_of(score, outputs_of(score, rows.preds), rows.target)
                columns = columns if known.all() else columns[known]
        else:
            return []
        return [series.T.tolist(), watch and watch.moments and watch.moments.sums(columns).tolist()]

    def add(self, read: list[Any]) -> None:
        """Takes what `read` gave for the next shard."""
        for place, watch in enumerate(self._watches if read else ()):
            moments = watch.moments and replace(watch.moments, later=watch.moments.later + read[1])
            self._watches[place] = replace(watch.after(np.array(read[0]).T, FALSE_ALARM), moments=moments)

    def watching(self, shards: Iterable[Any], names: list[str], tell: Callable[[str], None]) -> Iterator[Any]:
        """Passes on the first of each pair, and adds the second. An alarm is told at once, as a pipe may not end."""
        found = None
        for passed, read in shards:
            yield passed
            if read and not (found and found.alarm_row):
                self.add(read)
                if (found := self.result(names)) and found.alarm_row:
                    tell(f"warning: {found.text} Check the coverage on labelled rows, with evaluate")
        if found and not found.alarm_row and self._watches[0].rows >= _WORTH_TELLING:
            tell(found.text)

    def result(self, names: list[str], dependence: float = 1.0) -> Drift | None:
        """Gives the finding, or None if the calibration holds nothing to compare these rows with.

        `dependence` is how many of these rows are worth one independent row.
        """
        apart = [each for each in self._watches if self._stored or dependence == 1 or each.stride >= 1.5 * dependence]
        if not apart:
            return None
        row = (watch := apart[0]).alarm_row(FALSE_ALARM)
        return Drift(row, watch.moved(names, 5) if row else [], watch.describe(names, FALSE_ALARM))

    @cached_property
    def _watches(self) -> list[Watch]:
        predictor = self._predictor
        if self._stored or not self._with_labels or predictor.needs_several_models:
            return [self._stored] if self._stored else []
        # Every calibration holds its scores, though not their order. So the new rows must show which stride suits.
        scores = predictor.join_scores(list(predictor._calibrated().values())).numpy()
        strides = [each for each in _STRIDES if scores.ndim == 1 and len(scores) >= each * FEWEST_ROWS]
        thinned = (np.sort(scores)[np.arange(each / 2, len(scores), each).astype(int), None] for each in strides)
        return [
            Watch(Martingales.start(kept, 0), None, True, each) for kept, each in zip(thinned, strides, strict=True)
        ]
