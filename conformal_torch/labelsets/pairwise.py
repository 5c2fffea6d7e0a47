"""The C++ search, for any score made of a cost for each label and a non-negative cost for each pair of labels."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.region import Size
from conformal_torch.labelsets import _search
from conformal_torch.labelsets.penalty import Penalty
from conformal_torch.labelsets.search import MEMORY_LIMIT, Count, Effort, Listing, Minima, Row, Search


def to_units(costs: Tensor) -> Tensor:
    """Rounds costs to int64 multiples of `_search.UNIT`, whose sums do not depend on their order."""
    units = costs.double() / _search.UNIT
    return units.clamp(-_search.MAX_UNITS, _search.MAX_UNITS).round().long()


class Interactions:
    """`weight` · μ and the costs of a combination's size, in the search's units. Build it once for a fitted score.

    `size_costs[k]` is added for the label that joins `k` others. It starts at 0 and never falls; the last repeats.
    """

    def __init__(self, penalty: Penalty, weight: float = 1.0, size_costs: Tensor | None = None) -> None:
        self._arguments = penalty, weight, size_costs
        self.native = _search.Interactions(
            to_units(penalty.diagonal * weight).numpy(),
            int(to_units(torch.tensor(penalty.rest * weight, dtype=torch.float64, device="cpu"))),
            penalty.starts.contiguous().numpy(),
            penalty.others.contiguous().numpy(),
            to_units(penalty.values * weight).numpy(),
            to_units(torch.zeros(1, device="cpu") if size_costs is None else size_costs).numpy(),
        )

    def __reduce__(self) -> tuple:
        # Trainers copy scores and send them to other processes, and `native` cannot travel.
        return type(self), self._arguments


@dataclass
class PackedListing(Listing):
    """Members as the search stored them: 16 bytes each, sharing the labels that they have in common."""

    blocks: list[list[np.ndarray]]
    places: np.ndarray
    """int64 `[B, 5]`: each row's thread, block, first record, members and stems."""

    def row(self, index: int) -> Row:
        return Row(*_search.unpack(self.blocks, self.places[index : index + 1], MEMORY_LIMIT // 4))

    def rows(self, index: np.ndarray) -> Row:
        return Row(*_search.unpack(self.blocks, self.places[index], MEMORY_LIMIT // 4))

    def scores(self, index: int) -> np.ndarray:
        return _search.unpack_scores(self.blocks, self.places[index : index + 1])


@dataclass
class PairwiseSearch(Search):
    """The search over rows that are given as a model's outputs, or as costs by `of_costs`."""

    interactions: Interactions
    values: np.ndarray
    """The outputs `[B, c]`. C++ turns them into costs row by row."""
    least_scores: np.ndarray
    """Only `of_costs` gives these a meaning."""
    probabilities: bool = False
    power: float = 0.0
    """A label costs |ŷ − y| to this power, or the log loss for a power of 0."""

    @classmethod
    def of_costs(cls, gains: Tensor, least_scores: Tensor, interactions: Interactions) -> Self:
        """Makes the search from int64 costs of either sign (see `to_units`).

        `gains` `[B, c]` is what a label costs on less what it costs off. `least_scores` `[B]` is the score with every
        label in its cheaper state and no interactions.
        """
        return cls(interactions, gains.contiguous().numpy(), least_scores.contiguous().numpy())

    def __post_init__(self) -> None:
        self.n_labels = self.values.shape[1]

    def __len__(self) -> int:
        return len(self.values)

    def select(self, rows: Tensor) -> Self:
        return replace(self, values=self.values[rows.numpy()], least_scores=self.least_scores[rows.numpy()])

    def score(self, target: Tensor, workers: int) -> Tensor:
        return torch.from_numpy(self._batch(workers).score(target.numpy()))

    def count(self, thresholds: Tensor, limit: int, effort: Effort) -> Count:
        found = self._batch(effort.workers).count(thresholds.numpy(), limit, effort.max_steps)
        return Count(*map(torch.from_numpy, found))

    def members(self, thresholds: Tensor, limit: int, algorithm: str, effort: Effort) -> Listing:
        request = thresholds.numpy(), limit, algorithm, effort.max_steps, effort.max_members, effort.whole_only
        blocks, places, complete, ranked, generated = self._batch(effort.workers).members(*request)
        return PackedListing(places[:, 3].copy(), complete, ranked, generated, blocks, places)

    def size(self, thresholds: Tensor, quick: bool, effort: Effort) -> Size:
        found = self._batch(effort.workers).size(thresholds.numpy(), quick, effort.max_steps)
        return Size(*map(torch.from_numpy, found))

    def minima(self, thresholds: Tensor | None, required: Tensor | None, effort: Effort) -> Minima:
        found = self._batch(effort.workers).minima(
            None if thresholds is None else thresholds.numpy(),
            None if required is None else required.contiguous().numpy(),
            effort.max_steps,
        )
        return Minima(*map(torch.from_numpy, found))

    def log_mass_bound(self, effort: Effort) -> Tensor:
        return torch.from_numpy(self._batch(effort.workers).log_mass_bound(effort.max_steps))

    def _batch(self, workers: int) -> _search.Batch:
        native = self.interactions.native
        return _search.Batch(native, self.values, self.least_scores, self.probabilities, self.power, workers)
