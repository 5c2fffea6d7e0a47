"""Turns calibration scores into thresholds and p-values."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any, Generic, Protocol, Self, TypeVar, cast

import torch
from torch import Tensor

from conformal_torch.errors import StaleCalibrationError, warn
from conformal_torch.groups import Group, rows_by_group
from conformal_torch.inputs import Array, as_device, as_tensor, refuse_rows
from conformal_torch.level import conformal_rank, exact_alpha, rows_needed
from conformal_torch.protocols import Region, Score
from conformal_torch.state import State, Storable

_GROUPS_NAMED_IN_A_WARNING = 5
_RegionT = TypeVar("_RegionT", bound=Region, covariant=True)


class _ScoreOf(Protocol[_RegionT]):
    """Lets editors and type checkers see which kind of region a predictor gives."""

    def region(self, preds: Array, threshold: float | Array, *, features: Array | None = None) -> _RegionT: ...


class Predictor(Storable, ABC):
    """What all calibration rules share: the calibration scores, their groups, and storage."""

    # A rule says what it keeps of a calibration row (`scores`), which threshold those give (`_threshold_of`), and which
    # region that is (`predict`).

    def __init__(self, score: Score) -> None:
        if not isinstance(score, Score):
            raise ValueError(f"score must be a Score, such as InteractionScore() or EllipsoidScore(), got {score!r}")
        self.score = score
        self.fingerprint: list[str] | None = None
        """Identifies the weights that were calibrated; see `conformal_torch.weights`. Calibrating clears it."""
        self.metadata: dict[str, Any] = {}
        """JSON values that are saved with the calibration. The command and the callback add keys of their own."""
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
        return torch.cat(list(batches)) if len(batches) else torch.empty(0, dtype=torch.float64)

    def calibrate(
        self, preds: Array, target: Array, *, features: Array | None = None, groups: Array | None = None
    ) -> Self:
        """Calibrates on rows that neither the model nor the score has learned from. Replaces any earlier calibration.

        With `groups` (a string or an integer per row), each group gets its own threshold and its own guarantee.
        """
        scores = self.scores(preds, target, features=features)
        self._warn_if_fitted_on(self.score, preds, target)
        return self.calibrate_scores(scores, groups=groups)

    def calibrate_scores(self, scores: Array, *, groups: Array | None = None) -> Self:
        """`calibrate`, from `scores` that were computed batch by batch."""
        scores = as_tensor(scores, "scores").to("cpu", torch.float64)
        rows = rows_by_group(groups, self._count_rows(scores, "scores"))
        if self.score.drop_missing:
            known = ~scores.isnan() if scores.ndim == 1 else ~scores.isnan().flatten(1).any(dim=1)
            rows = {group: index[known[index]] for group, index in rows.items()}
        else:
            refuse_rows(scores.isnan(), "scores are NaN")
        self._calibration = {group: self._arrange(scores[index]) for group, index in rows.items()}
        self._calibrated_fits, self._known_thresholds = self._fits(), {}
        self.fingerprint = None
        return self

    @abstractmethod
    def predict(
        self, preds: Array, *, alpha: float = 0.1, features: Array | None = None, groups: Array | None = None
    ) -> Region:
        """Each row's region at level `alpha`."""

    @abstractmethod
    def covered(self, scores: Tensor, *, alpha: float = 0.1, groups: Array | None = None) -> Tensor:
        """float64 `[B]`, from held-out rows' `scores`: the quantity whose mean the rule keeps at least 1 − α."""

    def floors(self, preds: Array, features: Array | None) -> Tensor:
        """For `non_empty`: each row's lowest thresholds at which its region is not empty."""
        return self.score.lowest(preds, features=features)

    def covered_non_empty(self, scores: Tensor, floors: Tensor, alpha: float, groups: Array | None) -> Tensor:
        """`covered`, for regions made with `non_empty`, from the rows' `floors`."""
        return self.covered(scores.masked_fill(scores <= floors, -math.inf), alpha=alpha, groups=groups)

    def threshold(self, alpha: float = 0.1, *, group: str | int | None = None) -> float:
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

    def to(self, device: torch.device | str) -> Self:
        """Keeps what the score learned on `device`, and returns self. Results are always on the input's device."""
        self.score.to(as_device(device))
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file, atomically, that `conformal_torch.load` reads."""
        from conformal_torch.storage import save  # Storage imports this module.

        save(self, path)

    def state(self) -> State:
        calibration = self._calibrated()
        return {
            "score": self.score,
            "groups": list(calibration),
            "calibration_scores": list(calibration.values()),
            "fingerprint": self.fingerprint,
            "metadata": self.metadata,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        predictor = cls._uncalibrated(state)
        predictor._calibration = dict(zip(state["groups"], state["calibration_scores"], strict=True))
        predictor._calibrated_fits = predictor._fits()
        predictor.fingerprint, predictor.metadata = state["fingerprint"], state["metadata"]
        return predictor

    @classmethod
    def _uncalibrated(cls, state: State) -> Self:
        return cls(state["score"])

    @abstractmethod
    def _arrange(self, scores: Tensor) -> Tensor:
        """One group's scores, still one entry a row, in the order that `_threshold_of` wants."""

    @abstractmethod
    def _threshold_of(self, arranged: Tensor, alpha: Fraction) -> Tensor:
        """One group's threshold, given at least `_rows_needed` rows."""

    def _rows_needed(self, alpha: Fraction) -> int:
        return rows_needed(alpha)

    def _fits(self) -> list[int]:
        return [self.score._fit_count]

    def _calibrated(self) -> dict[Group, Tensor]:
        if self._calibration is None:
            raise ValueError("the predictor is not calibrated: call calibrate(preds, target) first")
        if self._calibrated_fits != self._fits():
            raise StaleCalibrationError("the score was fitted again after calibration: call calibrate again")
        return self._calibration

    def _rows_by_group(self, groups: Array | None, rows: int) -> dict[Group, Tensor]:
        grouped = None not in self._calibrated()
        if grouped and groups is None:
            raise ValueError("the predictor was calibrated with groups: pass groups= for these rows too")
        if not grouped and groups is not None:
            raise ValueError("groups were given, but the predictor was calibrated without: pass groups= to calibrate")
        return rows_by_group(groups, rows)

    def _thresholds(self, alpha: float, groups: Array | None, rows: int) -> Tensor:
        """float64 `[rows, ...]` on the CPU: each row gets its group's threshold."""
        members = self._rows_by_group(groups, rows)
        found = self._group_thresholds(self._calibrated(), list(members), alpha)
        thresholds = torch.empty(rows, *torch.broadcast_shapes(*(each.shape for each in found)), dtype=torch.float64)
        for index, threshold in zip(members.values(), found, strict=True):
            thresholds[index] = threshold
        return thresholds

    def _group_thresholds(self, calibration: dict[Group, Tensor], groups: list[Group], alpha: float) -> list[Tensor]:
        level = exact_alpha(alpha)
        needed = self._rows_needed(level)
        sizes = {group: len(calibration.get(group, ())) for group in groups}
        too_small = {group: size for group, size in sizes.items() if size < needed}
        if too_small:
            warn(_too_few_rows(too_small, needed, level))
        everything = torch.tensor(math.inf, dtype=torch.float64)
        for group in groups:
            if group not in too_small and (group, level) not in self._known_thresholds:
                self._known_thresholds[group, level] = self._threshold_of(calibration[group], level)
        return [self._known_thresholds.get((group, level), everything) for group in groups]

    @staticmethod
    def _count_rows(values: Array, name: str = "preds") -> int:
        tensor = as_tensor(values, name)
        if tensor.ndim == 0:
            raise ValueError(f"{name} is a single number, but must have one entry a row")
        return len(tensor)

    @staticmethod
    def _warn_if_fitted_on(score: Score, preds: Array, target: Array) -> None:
        if any(sample.matches(preds, target) for sample in score._fitted_rows):
            warn(
                "the score was fitted on the same rows that now calibrate it, which voids the coverage guarantee: "
                "fit and calibrate on different rows"
            )


class ConformalPredictor(Predictor, Generic[_RegionT], kind="conformal_predictor"):
    """Split conformal prediction: the threshold is the ⌈(n+1)(1−α)⌉-th smallest of `n` calibration scores.

    A new row's region holds its target with probability at least 1 − α, if the calibration rows and the new row are
    exchangeable and neither the model nor the score has learned from them.

    >>> import conformal_torch as ct
    >>> predictor = ct.ConformalPredictor(ct.InteractionScore(mu=torch.zeros(2, 2)))
    >>> predictor.calibrate_scores(torch.arange(1.0, 20.0)).threshold(alpha=0.1)
    18.0
    """

    def __init__(self, score: _ScoreOf[_RegionT]) -> None:
        super().__init__(cast(Score, score))

    def predict(
        self,
        preds: Array,
        *,
        alpha: float = 0.1,
        features: Array | None = None,
        groups: Array | None = None,
        non_empty: bool = False,
    ) -> _RegionT:
        """Each row's region at level `alpha`. Nothing is searched until the region is asked.

        With `non_empty`, a region that would be empty holds the row's best output instead, which only adds coverage.
        """
        rows = self._count_rows(preds)
        thresholds = self._thresholds(alpha, groups, rows)
        if non_empty:
            thresholds = torch.maximum(thresholds, self.floors(preds, features).cpu())
        region = self.score.region(preds, thresholds, features=features)
        region._p_values = self._ranking(groups, rows)
        return cast(_RegionT, region)

    def p_value(
        self, preds: Array, target: Array, *, features: Array | None = None, groups: Array | None = None
    ) -> Tensor:
        """float64 `[B]`: (1 + number of calibration scores ≥ this score) / (n + 1). Above α, a target is covered."""
        self._calibrated()  # Says so before any row is scored.
        return self.p_value_of_scores(self.scores(preds, target, features=features), groups=groups)

    def p_value_of_scores(self, scores: Tensor, *, groups: Array | None = None) -> Tensor:
        """`p_value`, from the rows' `scores`."""
        return self._ranking(groups, len(scores))(scores, torch.arange(len(scores)))

    def covered(self, scores: Tensor, *, alpha: float = 0.1, groups: Array | None = None) -> Tensor:
        """float64 `[B]`: 1 where a row with this score would be in its region, else 0. NaN for a missing target."""
        inside = scores <= self._thresholds(alpha, groups, len(scores)).to(scores.device)
        return inside.double().masked_fill(scores.isnan(), math.nan)

    def _arrange(self, scores: Tensor) -> Tensor:
        if scores.ndim != 1:
            raise ValueError(f"scores has shape {tuple(scores.shape)}, but must have one number a row")
        return scores.sort().values

    def _threshold_of(self, arranged: Tensor, alpha: Fraction) -> Tensor:
        return arranged[conformal_rank(len(arranged), alpha) - 1]

    def _ranking(self, groups: Array | None, rows: int) -> partial[Tensor]:
        calibration, unseen = self._calibrated(), torch.empty(0, dtype=torch.float64)
        members = self._rows_by_group(groups, rows)
        group_of_row = torch.empty(rows, dtype=torch.int64)
        for number, index in enumerate(members.values()):
            group_of_row[index] = number
        return partial(_p_values, [calibration.get(group, unseen) for group in members], group_of_row)


def _p_values(sorted_scores: list[Tensor], group_of_row: Tensor, scores: Tensor, rows: Tensor) -> Tensor:
    # On the CPU, because a GPU divides by multiplying with the reciprocal, which can lift a p-value above α.
    flat, groups = scores.cpu().reshape(-1), group_of_row[rows.cpu().reshape(-1)]
    p_values = torch.empty_like(flat)
    by_group = groups.argsort().split(groups.bincount(minlength=len(sorted_scores)).tolist()) if len(flat) else ()
    for calibration, index in zip(sorted_scores, by_group, strict=False):
        n = len(calibration)
        p_values[index] = (1 + n - torch.searchsorted(calibration, flat[index])).double() / (n + 1)
    return p_values.masked_fill(flat.isnan(), math.nan).reshape(scores.shape).to(scores.device)


def _too_few_rows(sizes: dict[Group, int], needed: int, alpha: Fraction) -> str:
    need = f"alpha={float(alpha)} needs at least {needed} calibration rows"
    if None in sizes:
        return f"{need}, but there are {sizes[None]}: every region is the whole space"
    named = [f"{group!r} has {size}" for group, size in list(sizes.items())[:_GROUPS_NAMED_IN_A_WARNING]]
    more = f" and {len(sizes) - len(named)} more have too few" if len(sizes) > len(named) else ""
    return f"{need} in each group, but group {', '.join(named)}{more}: their regions are the whole space"
