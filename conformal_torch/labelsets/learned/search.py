"""The search for the learned score: the pairwise search, united with a pass over the combinations seen in training."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.region import Size
from conformal_torch.labelsets._search import TooMany
from conformal_torch.labelsets.learned.model import JointModel, RowModel
from conformal_torch.labelsets.pairwise import Interactions, PairwiseSearch
from conformal_torch.labelsets.search import Count, Effort, Listing, Minima, Row, Search

_EXACT_COUNTS = 30.0  # Below e^30, a count can be recovered from its logarithm.


@dataclass
class MergedListing(Listing):
    """A listing that holds both searches' members, and merges them when a row is asked for."""

    model: RowModel
    base: Listing
    limit: int
    starts: np.ndarray
    """Row `r` has `entries[starts[r] : starts[r + 1]]` of the catalogue, with these `entry_scores`."""
    entries: np.ndarray
    entry_scores: np.ndarray

    def row(self, index: int) -> Row:
        return self.rows(np.array([index]))

    def rows(self, index: np.ndarray) -> Row:
        places = np.empty((len(index), 3), np.int64)
        places.T[:] = self.starts[index], self.starts[index + 1], self.base.counts[index]
        return Row(*self.model.merge(self.entries, self.entry_scores, self.base.rows(index), places, self.limit))


@dataclass
class LearnedSearch(Search):
    """The learned score's search of a batch. It keeps no costs, which are large and quick to make again."""

    model: JointModel
    outputs: np.ndarray
    interactions: Interactions
    banned: np.ndarray | None = None
    """bool `[c]`: `minima` ignores the entries that hold one of these labels."""

    def __post_init__(self) -> None:
        self.n_labels = self.outputs.shape[1]

    def __len__(self) -> int:
        return len(self.outputs)

    def select(self, rows: Tensor) -> Self:
        return replace(self, outputs=self.outputs[rows.numpy()])

    def restricted(self, interactions: Interactions, banned: np.ndarray | None) -> Self:
        """The search with higher `interactions`, which leave every entry's cost as it is unless it is `banned`."""
        return replace(self, interactions=interactions, banned=banned)

    def lowest(self, effort: Effort) -> np.ndarray:
        """Each row's lowest score, or the lowest that was found within the work budget."""
        costs, best = self.model.catalogue(self.outputs, effort.workers).lowest()
        better = self._base(*costs).members(torch.from_numpy(best), 1, "auto", effort)
        rows = better.counts.nonzero()[0]
        best[rows] = better.rows(rows).scores
        return best

    def score(self, target: Tensor, workers: int) -> Tensor:
        costs, scores = self.model.catalogue(self.outputs, workers).score(target.numpy())
        return torch.from_numpy(np.minimum(self._base(*costs).score(target, workers).numpy(), scores))

    def _search_catalogue(self, thresholds: Tensor, limit: int, effort: Effort) -> tuple[Search, np.ndarray, list]:
        """Returns the base search, how many members the catalogue adds to it, and each row's `limit` best entries."""
        most = min(2 * effort.max_members, sys.maxsize)  # A row may find one entry more than it lists.
        found = self.model.catalogue(self.outputs, effort.workers).members(thresholds.numpy(), limit, most)
        if found is None:
            raise TooMany
        costs, added, *best = found
        return self._base(*costs), added, best

    def count(self, thresholds: Tensor, limit: int, effort: Effort) -> Count:
        base, added, _ = self._search_catalogue(thresholds, 0, effort)
        count = base.count(thresholds, limit, effort)
        return Count(*map(torch.from_numpy, _within(limit, count.value.numpy() + added, count.complete.numpy())))

    def members(self, thresholds: Tensor, limit: int, algorithm: str, effort: Effort) -> Listing:
        base, added, (starts, entries, scores) = self._search_catalogue(thresholds, limit + 1, effort)
        # Where the catalogue alone overflows the limit, the base search need only look for better members.
        if (overflows := starts[1:] - starts[:-1] > limit).any():
            thresholds, added[overflows] = thresholds.clone(), limit + 1
            thresholds.numpy()[overflows] = scores[starts[1:][overflows] - 1]
        found = base.members(thresholds, limit, algorithm, effort)
        counts, complete = _within(limit, found.counts + added, found.complete)
        flags = counts, complete, found.ranked, found.generated + self.model.n_entries
        listing = MergedListing(*flags, self.model.rows, found, limit, starts, entries, scores)
        # A search that was cut short may have missed members that the catalogue has.
        for row in (~found.ranked).nonzero()[0].tolist():
            listing.counts[row] = len(listing.row(row).scores)
        return listing

    def size(self, thresholds: Tensor, quick: bool, effort: Effort) -> Size:
        base, added, _ = self._search_catalogue(thresholds, 0, effort)
        size = base.size(thresholds, quick, effort)
        log_sizes, exact, errors = size.log_size.tolist(), size.exact.tolist(), size.standard_error.tolist()
        # One row at a time, because vectorised logarithms differ in the last bit by position in the batch.
        for row, more in enumerate(added.tolist()):
            if more and log_sizes[row] < _EXACT_COUNTS:
                count = round(math.exp(log_sizes[row])) if exact[row] else math.exp(log_sizes[row])
                log_sizes[row] = math.log(count + more)
                if errors[row] < math.inf:
                    errors[row] *= count / (count + more)
        return Size(size.log_size.new_tensor(log_sizes), size.exact, size.standard_error.new_tensor(errors))

    def minima(self, thresholds: Tensor | None, required: Tensor | None, effort: Effort) -> Minima:
        costs, on, off = self.model.catalogue(self.outputs, effort.workers).minima(
            np.full(len(self), math.inf) if thresholds is None else thresholds.numpy(),
            np.full(len(self), -1) if required is None else required.contiguous().numpy(),
            np.empty(0, bool) if self.banned is None else self.banned,
        )
        found = self._base(*costs).minima(thresholds, required, effort)
        return Minima(found.on.minimum(torch.from_numpy(on)), found.off.minimum(torch.from_numpy(off)), found.complete)

    def log_mass_bound(self, effort: Effort) -> Tensor:
        costs, added = self.model.catalogue(self.outputs, effort.workers).added_mass()
        return torch.from_numpy(np.logaddexp(self._base(*costs).log_mass_bound(effort).numpy(), added))

    def _base(self, gains: np.ndarray, least_scores: np.ndarray) -> PairwiseSearch:
        """Prepares the search of the base score, from the costs that a pass over the catalogue returned."""
        return PairwiseSearch(self.interactions, gains, least_scores)


def _within(limit: int, totals: np.ndarray, complete: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns counts that stop at `limit`, and whether they are still complete."""
    return np.minimum(totals, limit), complete & (totals <= limit)
