"""The two things that every method provides: a score, and the region of everything that scores low enough."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from conformal_torch.inputs import Array
from conformal_torch.rows import RowSample, sample_rows
from conformal_torch.state import Storable

PValues = Callable[[Tensor, Tensor], Tensor]
"""Maps scores, and the row that each belongs to (int64, of the same shape), to p-values."""


@dataclass(frozen=True)
class Size:
    """The size of each row's region, and how well it is known. All fields are `[B]`."""

    log_size: Tensor
    """Natural log of the count or the volume; −inf when empty."""
    exact: Tensor
    """False where `log_size` is an estimate or a bound."""
    standard_error: Tensor
    """Of `log_size`, so 0.05 means about 5% of the size. 0 where exact, inf where only a bound is known."""


class Region(ABC):
    """For each of `B` rows, the outputs whose score is at most that row's threshold."""

    threshold: Tensor
    """float64 `[B]`. Where it is +inf, the region is everything."""

    drop_missing: bool = False
    """Whether a target may be missing (NaN). `contains` is False for such a row, and metrics leave it out."""

    _p_values: PValues | None = None  # Set by the predictor that made the region.

    def __len__(self) -> int:
        return len(self.threshold)

    @abstractmethod
    def contains(self, target: Array) -> Tensor:
        """bool `[B]`: whether each row's region holds its target. Decided from the score, without a search."""

    @abstractmethod
    def log_size(self) -> Tensor:
        """float64 `[B]`: natural log of the count or the volume; −inf when empty. `size` says how well it is known."""

    @abstractmethod
    def bounds(self) -> tuple[Tensor, Tensor]:
        """`(lower, upper)`: a box around each row's region."""

    def size(self) -> Size:
        """`log_size`, with whether it is exact and its standard error."""
        log_size = self.log_size()
        return Size(log_size, torch.ones_like(log_size, dtype=torch.bool), torch.zeros_like(log_size))

    def quick_size(self) -> Size:
        """`size` for statistics over many rows, where the errors of estimates average out and time matters more."""
        return self.size()


class Score(Storable, ABC):
    """Says how strange a candidate output is, given a model's output. Lower is more plausible.

    Any fixed score keeps the guarantee, provided that it learned nothing from the calibration rows.

    A score of your own defines `score`, `region`, `is_fitted` and `_fit`, which `fit` calls. To be saved, it also has
    a name, as in `class MyScore(ct.Score, kind="my_score")`, a `state()` that gives a dict of tensors and JSON values,
    and a class method `from_state(state)`.
    """

    learns_from_preds: bool = True
    """Whether `fit` needs the model's outputs. If so, it has to be fitted again whenever the weights change."""

    takes_train_target: bool = False
    """Whether `fit` also takes the training rows' labels, as `train_target`."""

    drop_missing: bool = False
    """Whether a target may be missing (NaN). Such a row scores NaN, and fitting and calibration leave it out."""

    _fit_count = 0
    _fitted_rows: tuple[RowSample, ...] = ()

    def fit(self, *, target: Array, preds: Array | None = None, features: Array | None = None) -> Self:
        """Learns from rows that are not calibration rows, and returns self. After an error the old fit remains."""
        self._fit(target=target, preds=preds, features=features)
        return self._record_fit(preds, target)

    def _record_fit(self, preds: Array | None, target: Array, train_target: Array | None = None) -> Self:
        """Lets a predictor notice that its calibration is outdated, or that it gets the rows of the fit."""
        self._fit_count += 1
        self._fitted_rows = (sample_rows(preds if self.learns_from_preds else None, target),)
        if train_target is not None:
            self._fitted_rows += (sample_rows(None, train_target),)
        return self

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

    def to(self, device: torch.device | str) -> Self:
        """Keeps what was learned on `device`, to save a copy on each call, and returns self. Results do not change."""
        return self
