"""An alarm for rows that no longer look like the calibration rows."""

import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np

from conformal_torch.core import storage
from conformal_torch.core.errors import StaleCalibrationError
from conformal_torch.core.inputs import Array, count_rows, refuse_rows
from conformal_torch.core.matching import Matcher, MatchesInputs, Method
from conformal_torch.core.names import Names, places_of
from conformal_torch.core.score import Score
from conformal_torch.core.settings import Configured, whole_number
from conformal_torch.core.state import State, Storable
from conformal_torch.rules.movement import ColumnMoments, Movement
from conformal_torch.rules.watching import FEWEST_ROWS, Watch, errors_of, output_series, outputs_of


class DriftMonitor(MatchesInputs, Configured, Storable, kind="drift_monitor"):
    """Sounds when new rows stop looking like the calibration rows. It may be read after every batch, for ever.

    If the calibration rows and the new ones are exchangeable, the chance that it ever sounds is at most `false_alarm`.
    If the calibration rows depend on their neighbours, as in a time series, it tests only rows that lie far enough
    apart. The rate is then approximate, and the alarm slower.

    With labels it watches each row's score. Without, it watches the outputs, and cannot see a change of the truth
    that leaves the outputs as they were. It may then also sound at a change that does no harm to coverage.

    Args:
        score: A fitted score that has not learned from the calibration rows.
        false_alarm: The chance of a false alarm over the whole run.
        names: A name for each label or target, for `moved`. The default is those of the score or of the columns,
            and these may be given in any order. Other names go by position.
        seed: The seed of the random numbers that break ties. The global random state is neither read nor changed.

    >>> import torch
    >>> import conformal_torch as ct
    >>> errors, preds = torch.randn(4, 500, 2, generator=torch.Generator().manual_seed(0)), torch.zeros(500, 2)
    >>> score = ct.EllipsoidScore().fit(preds=preds, target=errors[0])
    >>> monitor = ct.DriftMonitor(score, names=["load", "heat"]).calibrate(preds, errors[1])
    >>> monitor.update(preds, errors[2]).alarm
    False
    >>> monitor.update(preds, errors[3] + torch.tensor([0, 2])).alarm, monitor.moved()[0].name
    (True, 'heat')
    """

    score: Score
    names: list[str] | None
    false_alarm: float
    seed: int
    _fit_count: int

    def __init__(
        self, score: Score, false_alarm: float = 0.01, *, names: Sequence[str] | None = None, seed: int = 0
    ) -> None:
        if not isinstance(score, Score):
            raise ValueError(f"score must be a Score, such as InteractionScore() or EllipsoidScore(), got {score!r}")
        if not isinstance(false_alarm, Real) or not 1e-30 <= float(false_alarm) < 1:
            raise ValueError(f"false_alarm must be a chance from 1e-30 to below 1, such as 0.01, got {false_alarm!r}")
        if isinstance(names, str):
            raise ValueError(f"names must be a list with one name for each label or target, got {names!r}")
        self.score, self.false_alarm, self.seed = score, float(false_alarm), whole_number(seed, "seed", 0)
        self.names = None if names is None else [str(name) for name in names]
        self._watch: Watch | None = None
        self._columns: Names | None = None
        self._fit_count = score._fit_count

    def calibrate(self, preds: Array, target: Array | None = None, *, features: Array | None = None) -> Self:
        """Takes the rows that later ones are compared with, in the order of their arrival, and silences the alarm.

        Without `target`, the monitor watches the outputs alone.
        """
        if (rows := count_rows(preds)) >= FEWEST_ROWS:
            series, columns = self._read(preds, target, features, None)
            rows = len(series)
        if rows < FEWEST_ROWS:
            raise ValueError(f"a DriftMonitor needs at least {FEWEST_ROWS} calibration rows, but got {rows}")
        if self.names is not None and len(self.names) != columns.shape[1]:
            raise ValueError(f"there are {len(self.names)} names, but {columns.shape[1]} labels or targets")
        moments = ColumnMoments.start(columns, self.score.task == "labels")
        self._watch = Watch.start(series, moments, target is not None, self.seed)
        self._fit_count = self.score._fit_count
        return self

    def update(self, preds: Array, target: Array | None = None, *, features: Array | None = None) -> Self:
        """Watches further rows, each once and in the order of their arrival, and returns self."""
        watch = self._calibrated()
        if watch.with_labels != (target is not None):
            raise ValueError(
                f"the monitor was calibrated {'with' if watch.with_labels else 'without'} target=, so update must be "
                "called alike. To watch both the labels and the outputs alone, use two monitors"
            )
        if self._fit_count != self.score._fit_count:
            raise StaleCalibrationError("the score was fitted again after calibration: call calibrate again")
        if count_rows(preds):
            assert watch.moments is not None
            series, columns = self._read(preds, target, features, len(watch.moments.pivot))
            self._watch = replace(watch.after(series, self.false_alarm), moments=watch.moments.fading_into(columns))
        return self

    @property
    def alarm(self) -> bool:
        """Whether the alarm has sounded. It stays on until `calibrate` is called again."""
        return self.alarm_row is not None

    @property
    def alarm_row(self) -> int | None:
        """How many rows had been watched when the alarm sounded, or None while it is silent."""
        return self._calibrated().alarm_row(self.false_alarm)

    @property
    def evidence(self) -> float:
        """The evidence of a change, as a share of what sounds the alarm. It stops moving once it reaches 1."""
        return self._calibrated().evidence(self.false_alarm)

    @property
    def rows(self) -> int:
        """How many rows it has watched since calibration."""
        return self._calibrated().rows

    def moved(self, limit: int = 5) -> list[Movement]:
        """Lists the labels or targets that differ most in the latest few hundred rows. It tests nothing."""
        return self._calibrated().moved(self._output_names(), whole_number(limit, "limit", 0))

    def describe(self) -> str:
        """Says in a sentence or two whether the alarm has sounded, and what moved most."""
        return self._calibrated().describe(self._output_names(), self.false_alarm)

    def save(self, path: str | os.PathLike[str], *, store_rows: bool = False, force: bool = False) -> None:
        """Writes a file, atomically, that `DriftMonitor.load` reads. Its options are as for a predictor."""
        storage.save(self, path, store_rows=store_rows, force=force)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a monitor that `save` wrote. It goes on as the saved one would have."""
        return storage.load_as(cls, path, "drift monitor")

    def state(self) -> State:
        return {"settings": self.settings, "watch": self._calibrated(), "columns": self._columns}

    @classmethod
    def from_state(cls, state: State) -> Self:
        monitor = cls(**state["settings"])
        monitor._watch, (*names, shape) = state["watch"], state["columns"]
        monitor._columns = Names(*names, shape and tuple(shape))  # type: ignore[call-arg]
        return monitor

    def _call(self, method: Method, arguments: dict[str, Any]) -> Any:
        calibrating = method.__name__ == "calibrate"
        known = self.score._known_names() if calibrating or self._columns is None else self._columns
        matcher = Matcher(known, calibrating, self.score)
        matcher.match(arguments)
        if calibrating:
            _in_column_order(self.names, matcher.names)
        result = method(self, **arguments)
        self._columns = matcher.names
        return result

    def _output_names(self) -> list[str] | None:
        return _in_column_order(self.names, self._columns or Names())

    def _calibrated(self) -> Watch:
        if self._watch is None:
            raise ValueError("the monitor is not calibrated: call calibrate(preds, target) first")
        return self._watch

    def _read(
        self, preds: Array, target: Array | None, features: Array | None, width: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gives the series that the alarm watches, and each label's or target's error or output."""
        outputs = outputs_of(self.score, preds, width)
        if target is None:
            return output_series(self.score, outputs), outputs.numpy()
        scores = self.score.score(preds, target, features=features).cpu()
        if not self.score.drop_missing:
            refuse_rows(scores.isnan(), "scores are NaN")
        known = ~scores.isnan().numpy()
        return scores.numpy()[known, None], errors_of(self.score, outputs, target)[known]


def _in_column_order(names: list[str] | None, columns: Names) -> list[str] | None:
    """Gives each column the name that is its own, or else the one in its place. It raises where those two conflict."""
    if names is None:
        return columns.outputs
    for known in (each for each in (columns.outputs, columns.targets) if each and len(each) == len(names)):
        places = places_of(known, names)
        if None not in places:
            return [names[place] for place in places if place is not None]
        if any(place not in (None, at) for at, place in enumerate(places)):
            raise ValueError(
                f"names is {names}, but the columns are {known}: list the names in that order, or leave names out"
            )
    return names
