"""The base class of rules, which turn calibration scores into thresholds and p-values."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Generic, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.copies import SeenRows
from conformal_torch.core.errors import StaleCalibrationError, warn
from conformal_torch.core.fitted_rows import refuse_arrays
from conformal_torch.core.groups import Group, rows_by_group
from conformal_torch.core.inputs import Array, as_device, as_tensor, count_rows, refuse_rounded, refuse_rows
from conformal_torch.core.level import exact_alpha, rows_needed, too_few_rows
from conformal_torch.core.matching import Matcher, MatchesInputs, Method
from conformal_torch.core.names import Names
from conformal_torch.core.p_values import rank_among, rank_among_all
from conformal_torch.core.promise import Outcomes, Promise, SideShare
from conformal_torch.core.region import PValues, Region
from conformal_torch.core.remembered import RemembersUsage
from conformal_torch.core.score import Score
from conformal_torch.core.settings import Configured
from conformal_torch.core.state import State, Storable
from conformal_torch.core.trust import outputs_are_trusted

RegionT = TypeVar("RegionT", bound=Region, covariant=True)
_EVERYTHING = torch.tensor(math.inf, dtype=torch.float64, device="cpu")


class Predictor(MatchesInputs, RemembersUsage, Configured, Storable, ABC, Generic[RegionT]):
    """A calibration rule. It holds the calibration scores of each group, and gives regions at any level.

    A rule of your own has a name, as in `class MyRule(ct.Predictor, kind="my_rule")`, and defines
    `_threshold_of(sorted_scores, alpha)`. One that promises something other than coverage also sets `promise`.
    """

    promise: Promise = Promise()
    """What the rule keeps at least 1 − α, and how the size of its answers is measured."""

    covers_by_p_value: bool = False
    """Whether a row is covered exactly when its p-value is above α."""

    needs_several_models: bool = False
    """Whether `preds` holds the outputs of several models, which a Trainer or a table cannot give."""

    answers_every_level: bool = True
    """Whether one calibration serves every α, and not only `alpha`."""

    drift_reference: Storable | None = None
    """What the commands' drift alarm knows of the calibration rows; see `rules/watching.py`. Calibrating clears it."""

    table_rows: dict[str, Any] | None = None
    """Digests by which `evaluate` finds a table's held-out rows; see `io/held_out.py`. Calibrating clears them."""

    _check_outputs: Callable[[Array], None] | None = None  # The callback's check of the module that makes `preds`.
    _why_uncalibrated = "call calibrate(preds, target) first"

    def __init__(self, score: Score) -> None:
        if not isinstance(score, Score):
            raise ValueError(f"score must be a Score, such as InteractionScore() or EllipsoidScore(), got {score!r}")
        self.score = score
        self.fingerprint: list[str] | None = None
        """Identifies the weights that were calibrated; see `conformal_torch.weights`. Calibrating clears it."""
        self.metadata: dict[str, Any] = {}
        """JSON values that are saved with the calibration. The keys of `usage` are the package's own."""
        self._calibration: dict[Group, Tensor] | None = None
        self._calibrated_fits: list[int] = []
        self._known_thresholds: dict[tuple[Group, Fraction], Tensor] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.score).__name__}, n_calibration={self.n_calibration})"

    def scores(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        """All that calibration needs of these rows: float64 `[B, ...]`. Keep these rather than the outputs."""
        return self.score.score(preds, target, features=features)

    def join_scores(self, batches: Sequence[Tensor]) -> Tensor:
        """The `scores` of several batches as one tensor."""
        return torch.cat(list(batches)) if len(batches) else torch.empty(0, dtype=torch.float64, device="cpu")

    def calibrate(
        self, preds: Array, target: Array, *, features: Array | None = None, groups: Array | None = None
    ) -> Self:
        """Calibrates on rows that neither the model nor the score has learned from. Replaces any earlier calibration.

        With `groups` (a string or an integer per row), each group gets its own threshold and its own guarantee.
        """
        return self.calibrate_scores(self.scores(preds, target, features=features), groups=groups)

    def calibrate_scores(self, scores: Array, *, groups: Array | None = None) -> Self:
        """`calibrate`, from `scores` that were computed batch by batch."""
        scores = as_tensor(scores, "scores").to("cpu", torch.float64)
        rows = rows_by_group(groups, count_rows(scores, "scores"))
        self.score._check_calibration(scores)
        if self.score.drop_missing:
            known = ~scores.isnan() if scores.ndim == 1 else ~scores.isnan().flatten(1).any(dim=1)
            rows = {group: index[known[index]] for group, index in rows.items()}
        else:
            refuse_rows(scores.isnan(), "scores are NaN")
        self._calibration = {group: self._arrange(scores[index]) for group, index in rows.items()}
        self._calibrated_fits, self._known_thresholds = self._fits(), {}
        self.fingerprint = self.drift_reference = self.table_rows = self._check_outputs = None
        self.metadata = {key: value for key, value in self.metadata.items() if key != "forward_matches"}
        return self

    def predict(
        self,
        preds: Array,
        *,
        alpha: float | None = None,
        features: Array | None = None,
        groups: Array | None = None,
        non_empty: bool = False,
    ) -> RegionT:
        """Each row's region at level `alpha`. Nothing is searched until the region is asked.

        With `non_empty`, a region that would be empty holds the row's best output instead, which only adds coverage.
        """
        rows = count_rows(preds)
        thresholds = self._thresholds(alpha, groups, rows)
        if non_empty:
            thresholds = thresholds.maximum(self.lowest_thresholds(preds, features).cpu())
        region = self._region(preds, thresholds, features)
        region.promise, region._p_values = self.promise, self._ranking(groups, rows)
        return cast(RegionT, region)

    def covered(
        self, scores: Tensor, *, alpha: float | None = None, groups: Array | None = None, lowest: Tensor | None = None
    ) -> Tensor:
        """float64 `[B]`, from held-out rows' `scores`: what the rule keeps at least 1 − α. NaN for a missing target.

        With the rows' `lowest_thresholds` as `lowest`, it speaks of the regions that `non_empty` makes.
        """
        thresholds = self._thresholds(alpha, groups, len(scores)).to(scores.device)
        return self._covered(scores, thresholds if lowest is None else thresholds.maximum(lowest.to(scores.device)))

    def outcomes(
        self, scores: Tensor, *, alpha: float | None = None, groups: Array | None = None, lowest: Tensor | None = None
    ) -> Outcomes:
        """Gives what `promise.outcomes` gives for the rows' regions, from their `scores` alone."""
        return Outcomes.of(self.covered(scores, alpha=alpha, groups=groups, lowest=lowest))

    def side_shares(
        self, scores: Tensor, *, alpha: float | None = None, groups: Array | None = None, lowest: Tensor | None = None
    ) -> dict[str, SideShare]:
        """Gives, by the names under which they are logged, the shares that a rule reports beside its `promise`."""
        return {}

    def lowest_thresholds(self, preds: Array, features: Array | None = None) -> Tensor:
        """Gives each row's lowest threshold at which its region is not empty."""
        return self.score.lowest(preds, features=features)

    def p_value(
        self, preds: Array, target: Array, *, features: Array | None = None, groups: Array | None = None
    ) -> Tensor:
        """float64 `[B]`: (1 + number of calibration scores ≥ this score) / (n + 1). Above α, a target is covered."""
        self._calibrated()  # Says so before any row is scored.
        return self.p_value_of_scores(self.scores(preds, target, features=features), groups=groups)

    def p_value_of_scores(self, scores: Tensor, *, groups: Array | None = None) -> Tensor:
        """Gives `p_value` from the rows' `scores`."""
        if (ranking := self._ranking(groups, len(scores))) is None:
            raise ValueError(f"{type(self).__name__} has no p-values, because it keeps several scores for each row")
        return ranking(scores, torch.arange(len(scores), device="cpu"))

    def threshold(self, alpha: float | None = None, *, group: str | int | None = None) -> float:
        """The largest score that a region admits; inf when there are too few calibration rows.

        After calibrating with groups, name one. Without a name it is the threshold of all groups pooled.
        """
        if group is not None:
            return float(self._thresholds(alpha, [group], 1).max())
        calibration = self._calibrated()
        if None not in calibration:
            calibration = {None: self._arrange(self.join_scores(list(calibration.values())))}
        return float(self._group_thresholds(calibration, [None], alpha)[0].max())

    @property
    def n_calibration(self) -> int:
        """The number of calibration rows; 0 before `calibrate`."""
        return sum(len(scores) for scores in (self._calibration or {}).values())

    @property
    def group_sizes(self) -> dict[str, int]:
        """The number of calibration rows in each group; empty when calibrated without groups."""
        return {group: len(scores) for group, scores in (self._calibration or {}).items() if group is not None}

    @property
    def has_groups(self) -> bool:
        """Whether each group has a threshold of its own."""
        return None not in self._calibrated()

    def to(self, device: torch.device | str) -> Self:
        """Keeps what the score learned on `device`, and returns self. Results are always on the input's device."""
        self.score.to(as_device(device))
        return self

    def save(self, path: str | os.PathLike[str], *, store_rows: bool = False, force: bool = False) -> None:
        """Writes one safetensors file, atomically, that `conformal_torch.load` reads.

        A score that keeps its fitting rows is saved only with `store_rows`. A file that is not a calibration is
        replaced only with `force`.
        """
        from conformal_torch.core.storage import save  # Storage imports this module.

        save(self, path, store_rows=store_rows, force=force)

    def state(self) -> State:
        calibration = self._calibrated()
        self._remember_names(self._known_names())
        return {
            "score": self.score,
            "groups": list(calibration),
            "calibration_scores": list(calibration.values()),
            "fingerprint": self.fingerprint,
            "metadata": self.metadata,
            "drift_reference": self.drift_reference,
            "fitted_rows": {kind: seen.state() for kind, seen in (self.score._fitted_rows or {}).items()},
            "table_rows": self.table_rows,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        predictor = cls._uncalibrated(state)
        predictor._calibration = dict(zip(state["groups"], state["calibration_scores"], strict=True))
        predictor._calibrated_fits = predictor._fits()
        predictor.fingerprint, predictor.metadata = state["fingerprint"], state["metadata"]
        predictor.drift_reference, predictor.table_rows = state.get("drift_reference"), state.get("table_rows")
        fitted = {kind: SeenRows.from_state(seen) for kind, seen in state.get("fitted_rows", {}).items()}
        predictor.score._fitted_rows, predictor.score._fitted_names = fitted, predictor._known_names()
        return predictor

    @classmethod
    def _uncalibrated(cls, state: State) -> Self:
        return cls(state["score"])

    @abstractmethod
    def _threshold_of(self, arranged: Tensor, alpha: Fraction) -> Tensor:
        """Gives one group's threshold from its arranged scores, of which there are at least `_rows_needed`."""

    def _arrange(self, scores: Tensor) -> Tensor:
        """Puts one group's scores, still one entry a row, in the order that `_threshold_of` wants."""
        if scores.ndim != 1:
            raise ValueError(f"scores has shape {tuple(scores.shape)}, but must have one number a row")
        return scores.sort().values

    def _region(self, preds: Array, thresholds: Tensor, features: Array | None) -> Region:
        return self.score.region(preds, thresholds, features=features)

    def _covered(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        return (scores <= thresholds).double().masked_fill(scores.isnan(), math.nan)

    def _ranking(self, groups: Array | None, rows: int) -> PValues | None:
        calibration = self._calibrated()
        if calibration and next(iter(calibration.values())).ndim != 1:
            return None
        if groups is None and None in calibration:
            return rank_among_all(calibration[None])
        return rank_among(calibration, self._rows_by_group(groups, rows))

    def _level(self, alpha: float | None) -> Fraction:
        return exact_alpha(self.alpha if alpha is None else alpha)

    def _rows_needed(self, alpha: Fraction) -> int:
        return rows_needed(alpha)

    def _fits(self) -> list[int]:
        return [self.score._fit_count]

    def _calibrated(self) -> dict[Group, Tensor]:
        if self._calibration is None:
            raise ValueError(f"the predictor is not calibrated: {self._why_uncalibrated}")
        if self._calibrated_fits != self._fits():
            raise StaleCalibrationError("the score was fitted again after calibration: call calibrate again")
        return self._calibration

    def _rows_by_group(self, groups: Array | None, rows: int) -> dict[Group, Tensor]:
        grouped = self.has_groups
        if grouped and groups is None:
            raise ValueError("the predictor was calibrated with groups: pass groups= for these rows too")
        if not grouped and groups is not None:
            raise ValueError("groups were given, but the predictor was calibrated without: pass groups= to calibrate")
        return rows_by_group(groups, rows)

    def _thresholds(self, alpha: float | None, groups: Array | None, rows: int) -> Tensor:
        """float64 `[rows, ...]` on the CPU: each row gets its group's threshold."""
        calibration = self._calibrated()
        if groups is None and None in calibration:
            # NumPy takes a tenth of torch's time, which counts when a service asks for one row.
            (shared,) = self._group_thresholds(calibration, [None], alpha)
            values = np.empty((rows, *shared.shape))
            values[:] = shared.tolist()
            return torch.from_numpy(values)
        members = self._rows_by_group(groups, rows)
        found = self._group_thresholds(calibration, list(members), alpha)
        thresholds = torch.empty(
            rows, *torch.broadcast_shapes(*(each.shape for each in found)), dtype=torch.float64, device="cpu"
        )
        for index, threshold in zip(members.values(), found, strict=True):
            thresholds[index] = threshold
        return thresholds

    def _group_thresholds(
        self, calibration: dict[Group, Tensor], groups: list[Group], alpha: float | None
    ) -> list[Tensor]:
        level = self._level(alpha)
        if len(groups) == 1 and (known := self._known_thresholds.get((groups[0], level))) is not None:
            return [known]
        needed = self._rows_needed(level)
        sizes = {group: len(calibration.get(group, ())) for group in groups}
        too_small = {group: size for group, size in sizes.items() if size < needed}
        if too_small:
            warn(too_few_rows(too_small, needed, level, self.promise.without_rows))
        found = []
        for group in groups:
            threshold = _EVERYTHING if group in too_small else self._known_thresholds.get((group, level))
            if threshold is None:
                threshold = self._known_thresholds[group, level] = self._threshold_of(calibration[group], level)
            found.append(threshold)
        return found

    def _call(self, method: Method, arguments: dict[str, Any]) -> Any:
        calibrating = method.__name__ == "calibrate"
        if calibrating and self._calibration is not None and self._calibrated_fits != self._fits():
            self._forget_names()
        known = self._known_names()
        matcher = self._match(arguments, known, learns=calibrating or self._calibration is None)
        if calibrating:
            if self.score.task == "regression":
                refuse_rounded(as_tensor(arguments.get("target"), "target").dtype)
            self._refuse_fitted_rows(self.score, arguments.get("preds"), arguments.get("target"))
        elif (
            self._check_outputs is not None and method.__name__ in ("predict", "p_value") and not outputs_are_trusted()
        ):
            self._check_outputs(arguments.get("preds"))
        result = method(self, **arguments)
        if isinstance(result, Region):
            result._matcher = matcher
        elif calibrating or matcher.names != known:
            self._remember_names(matcher.names)
        return result

    def _match(self, arguments: dict[str, Any], known: Names, *, learns: bool = False) -> Matcher:
        """Replaces the arrays among `arguments` by plain ones, in the calibration's order."""
        matcher, rows = Matcher(known, learns, self.score, self.needs_several_models), None
        if "region" in arguments and isinstance(region := arguments["region"], Region):
            matcher.order, rows = (region._matcher or matcher).order, len(region)
        matcher.match(arguments, rows)
        return matcher

    def _refuse_fitted_rows(self, score: Score, preds: Array, target: Array) -> None:
        refuse_arrays(score._fitted_rows, preds, target, score.task)
