"""What `LabelSets` asks of a score: a search over one batch of rows. All tensors here are on the CPU.

Searches and listings are never changed. They are not frozen, because that shows in the time of a call on one row.
"""

import math
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.region import Size
from conformal_torch.labelsets import _search

MEMORY_LIMIT = 2 * 2**30
"""The most bytes that one result may take."""


@dataclass(slots=True)
class Effort:
    """What one call may spend."""

    workers: int
    max_steps: int
    """The work budget of each row. A step looks at one candidate label, so no result depends on the machine's speed."""
    max_members: int = sys.maxsize
    """A listing raises `_search.TooMany` when its rows have this many members in all."""
    whole_only: bool = False
    """Whether a listing may leave out a row that it cannot list whole, since the caller will not show a part."""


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
        limits = thresholds.numpy()[:, None]
        possible = self.on.numpy() <= limits
        return torch.from_numpy(possible & (self.off.numpy() > limits)), torch.from_numpy(possible)


class LabelProbabilities(NamedTuple):
    """What each row's best combinations say when each has a probability in proportion to exp(−score)."""

    probabilities: Tensor
    """float64 `[B, c]`: each label's probability. One that none of them has gets that of its own best combination."""
    left_out: Tensor
    """float64 `[B]`: an upper bound on the share of all the other combinations, and so on each probability's error."""
    best: Tensor
    """bool `[B, c]`: the best combination."""
    best_probability: Tensor
    """float64 `[B]`: the probability of the best combination."""
    complete: Tensor
    """bool `[B]`: False where the work budget ran out. Then better combinations may be among those left out."""


class Row(NamedTuple):
    """One row's members, best first. Member `k` has the ascending int32 `labels[starts[k] : starts[k + 1]]`."""

    starts: np.ndarray
    labels: np.ndarray
    scores: np.ndarray


@dataclass
class Listing(ABC):
    """The members that a search found. The fields are `[B]` and mean what they do in `Members`."""

    counts: np.ndarray
    complete: np.ndarray
    ranked: np.ndarray
    generated: np.ndarray

    @abstractmethod
    def row(self, index: int) -> Row:
        """Unpacks one row."""

    def rows(self, index: np.ndarray) -> Row:
        """Unpacks these rows (int64), one after another. A subclass may do so without a Python call for each."""
        nothing = Row(np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0))
        starts, labels, scores = zip(nothing, *map(self.row, index.tolist()), strict=True)
        sizes = np.concatenate([[0], *(each[1:] - each[:-1] for each in starts)])
        return Row(sizes.cumsum(), np.concatenate(labels), np.concatenate(scores))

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

    def log_mass_bound(self, effort: Effort) -> Tensor:
        """An upper bound on the log of the sum of exp(−score) over all combinations, as float64 `[B]`."""
        return torch.full((len(self),), math.inf, dtype=torch.float64, device="cpu")

    def best_guess(self, effort: Effort) -> tuple[Tensor, Tensor]:
        """Each row's best combination as bool `[B, c]`, and its score, which is lower where the model is surer."""
        listing = self.members(torch.from_numpy(np.full(len(self), math.inf)), 1, "auto", effort)
        starts, labels, scores = listing.rows(np.arange(len(self)))
        best = np.zeros((len(self), self.n_labels), dtype=bool)
        best[np.arange(len(self)).repeat(np.diff(starts)), labels] = True
        return torch.from_numpy(best), torch.from_numpy(scores)

    def label_probabilities(self, limit: int, effort: Effort) -> LabelProbabilities:
        """Normalises exp(−score) over each row's `limit` best combinations."""
        listing = self.members(torch.from_numpy(np.full(len(self), math.inf)), limit, "auto", effort)
        counts, (starts, labels, scores) = listing.counts, listing.rows(np.arange(len(self)))
        first = counts.cumsum() - counts
        lowest, highest = scores[first], scores[first + counts - 1]
        weights = _exp(lowest.repeat(counts) - scores)
        totals, sums = _search.sum_by_label(counts, starts, labels, weights, self.n_labels)
        # Rare labels would otherwise all tie at 0.
        own_best = np.maximum(self.minima(None, None, effort).on.numpy(), highest[:, None])
        sums = np.where(sums > 0, sums, _exp(lowest[:, None] - own_best))
        listed_share = totals * _exp(-lowest - self.log_mass_bound(effort).numpy())
        left_out = np.where(listing.complete, 0, (1 - listed_share).clip(0))
        is_best = np.zeros(len(scores))
        is_best[first] = 1
        best = _search.sum_by_label(counts, starts, labels, is_best, self.n_labels)[1] > 0
        fields = sums / totals[:, None], left_out, best, 1 / totals, listing.ranked
        return LabelProbabilities(*map(torch.from_numpy, fields))


def _exp(values: np.ndarray) -> np.ndarray:
    return _search.exp_of_negatives(values.clip(max=0).ravel()).reshape(values.shape)
