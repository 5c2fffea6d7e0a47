"""The base of rules that make several promises at once, and so have several thresholds for each row."""

from abc import abstractmethod
from fractions import Fraction
from typing import Self

import torch
from torch import Tensor

from conformal_torch.core.errors import warn
from conformal_torch.core.groups import Group
from conformal_torch.core.inputs import Array
from conformal_torch.core.predictor import Predictor, RegionT
from conformal_torch.core.score import Score


class SeveralThresholds(Predictor[RegionT]):
    """A rule whose `_threshold_of` gives a vector. Its first entry is the `threshold`, and inf is safe for each."""

    def __init__(self, score: Score) -> None:
        super().__init__(score)
        self._known_shortfalls: dict[tuple[Group, Fraction], list[str]] = {}

    @property
    @abstractmethod
    def _n_thresholds(self) -> int:
        """The length of the vector."""

    @abstractmethod
    def _shortfalls(self, arranged: Tensor, thresholds: Tensor, alpha: Fraction) -> list[str]:
        """Words what the caller does not get from one group's rows, although the rule has rows enough to answer."""

    def calibrate_scores(self, scores: Array, *, groups: Array | None = None) -> Self:
        super().calibrate_scores(scores, groups=groups)
        self._known_shortfalls = {}
        return self

    def threshold(self, alpha: float | None = None, *, group: str | int | None = None) -> float:
        return float(self._thresholds_of_group(alpha, group)[0])

    def _rows_of_group(self, group: str | int | None) -> tuple[Group, Tensor]:
        """Gives a group's name and its arranged scores. No name stands for all groups pooled."""
        calibration = self._calibrated()
        if group is None and None not in calibration:
            return None, self._arrange(self.join_scores(list(calibration.values())))
        (name,) = self._rows_by_group(None if group is None else [group], 1)
        return name, calibration.get(name, torch.empty(0, 0, dtype=torch.float64, device="cpu"))

    def _thresholds_of_group(self, alpha: float | None, group: str | int | None) -> Tensor:
        name, arranged = self._rows_of_group(group)
        return self._group_thresholds({name: arranged}, [name], alpha)[0]

    def _thresholds(self, alpha: float | None, groups: Array | None, rows: int) -> Tensor:
        return super()._thresholds(alpha, groups, rows).reshape(rows, self._n_thresholds)

    def _group_thresholds(
        self, calibration: dict[Group, Tensor], groups: list[Group], alpha: float | None
    ) -> list[Tensor]:
        found, level = super()._group_thresholds(calibration, groups, alpha), self._level(alpha)
        for group, thresholds in zip(groups, found, strict=True):
            # A group with too few rows has a single inf, and has been warned of.
            if thresholds.ndim and (group, level) not in self._known_shortfalls:
                self._known_shortfalls[group, level] = self._shortfalls(calibration[group], thresholds, level)
            for shortfall in self._known_shortfalls.get((group, level), ()):
                warn(shortfall if group is None else f"in group {group!r}, {shortfall}")
        return [thresholds.expand(self._n_thresholds) for thresholds in found]
