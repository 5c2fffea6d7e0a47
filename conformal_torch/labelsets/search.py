"""What `LabelSets` asks of a score: a search over one batch of rows. All tensors here are on the CPU."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from conformal_torch.core.region import Size

MEMORY_LIMIT = 2 * 2**30
"""The most bytes that one result may take."""


@dataclass(frozen=True)
class Effort:
    """What one call may spend."""

    workers: int
    max_steps: int
    """The work budget of each row. A step looks at one candidate label, so no result depends on the machine's speed."""
    max_members: int = sys.maxsize
    """A listing raises `_search.TooMany` when its rows have this many members in all."""


class Count(NamedTuple):
    """The number of members in each row's set."""

    value: Tensor
    """int64 `[B]`; a lower bound where not `complete`."""
    complete: Tensor
    """bool `[B]`: False where the set is larger than the limit, or the work budget ran out."""


class Minima(NamedTuple):
    """For each label, the lowest score of a combination with it on and with it off: float64 `[B, c]`."""

    on: Tensor
    off: Tensor
    complete: Tensor
    """bool `[B]`: False where the work budget ran out, so that some entries are only lower bounds."""

    def bounds(self, thresholds: Tensor) -> tuple[Tensor, Tensor]:
        """bool `[B, c]` twice: the labels in every member, and in some member."""
        possible = self.on <= thresholds[:, None]
        return possible & (self.off > thresholds[:, None]), possible


class Row(NamedTuple):
    """One row's members, best first. Member `k` has the ascending `labels[starts[k] : starts[k + 1]]`."""

    starts: np.ndarray
    labels: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class Listing(ABC):
    """The members that a search found. The fields are `[B]` and mean what they do in `Members`."""

    counts: Tensor
    complete: Tensor
    ranked: Tensor
    generated: Tensor

    @abstractmethod
    def row(self, index: int) -> Row:
        """Unpacks one row."""

    def scores(self, index: int) -> np.ndarray:
        """The scores of one row's members. A subclass may have them without unpacking the labels."""
        return self.row(index).scores


class Search(ABC):
    """A score with the model's outputs for `B` rows filled in. `thresholds` are contiguous float64 `[B]`."""

    n_labels: int

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def select(self, rows: Tensor) -> Self:
        """The search over these rows (int64) alone."""

    @abstractmethod
    def score(self, target: Tensor, workers: int) -> Tensor:
        """The score of each row's target, which is contiguous bool `[B, c]`, as float64 `[B]`."""

    @abstractmethod
    def count(self, thresholds: Tensor, limit: int, effort: Effort) -> Count:
        """Counts up to `limit` members a row."""

    @abstractmethod
    def members(self, thresholds: Tensor, limit: int, algorithm: str, effort: Effort) -> Listing:
        """The `limit` best members of each row. With a threshold of inf it finds at least one, whatever the budget."""

    @abstractmethod
    def size(self, thresholds: Tensor, quick: bool, effort: Effort) -> Size:
        """Counts each set if that takes at most `effort.max_steps`, else estimates; if `quick`, with less work."""

    @abstractmethod
    def minima(self, thresholds: Tensor | None, required: Tensor | None, effort: Effort) -> Minima:
        """Finds each label's lowest score with it on and with it off.

        With `thresholds`, an entry need only be on the right side of its row's threshold.
        `required` (int64 `[B]`) names for each row a label that every combination must have.
        """
