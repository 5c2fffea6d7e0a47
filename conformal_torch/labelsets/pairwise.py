"""The C++ search, for any score made of a cost for each label and a non-negative cost for each pair of labels."""

import sys
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.region import Size
from conformal_torch.labelsets import _search
from conformal_torch.labelsets.penalty import Penalty
from conformal_torch.labelsets.search import MEMORY_LIMIT, Count, Effort, Listing, Minima, Row, Search

_FEW_MEMBERS = 2**23  # 128 MiB


def to_units(costs: Tensor) -> Tensor:
    """Costs as int64 multiples of `_search.UNIT`, whose sums do not depend on their order."""
    units = costs.double() / _search.UNIT
    return units.clamp(-_search.MAX_UNITS, _search.MAX_UNITS).round().long()


class Interactions:
    """`weight` · μ and the costs of a combination's size, in the search's units. Build it once for a fitted score.

    `size_costs[k]` is added for the label that joins `k` others. It starts at 0 and never falls; the last repeats.
    """

    def __init__(self, penalty: Penalty, weight: float = 1.0, size_costs: Tensor | None = None) -> None:
        self.n_labels = len(penalty)
        self._arrays = (
            to_units(penalty.diagonal * weight).numpy(),
            int(to_units(torch.tensor(penalty.rest * weight, dtype=torch.float64))),
            penalty.starts.contiguous().numpy(),
            penalty.others.contiguous().numpy(),
            to_units(penalty.values * weight).numpy(),
            to_units(torch.zeros(1) if size_costs is None else size_costs).numpy(),
        )
        self.native = _search.Interactions(*self._arrays)

    def __getstate__(self) -> object:
        return self.n_labels, self._arrays  # Trainers copy scores, and send them to the processes that they spawn.

    def __setstate__(self, state: tuple) -> None:
        self.n_labels, self._arrays = state
        self.native = _search.Interactions(*self._arrays)


@dataclass(frozen=True)
class PackedListing(Listing):
    """Members as the search stored them: 16 bytes each, sharing the labels that they have in common."""

    blocks: list[list[np.ndarray]]
    places: np.ndarray
    """int64 `[B, 5]`: each row's thread, block, first record, members and stems."""

    def row(self, index: int) -> Row:
        starts, labels = _search.unpack_labels(*self._records(index), MEMORY_LIMIT // 4)
        return Row(starts, labels, self.scores(index))

    def scores(self, index: int) -> np.ndarray:
        return _search.unpack_scores(self._records(index)[0])

    def _records(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        thread, block, first, members, stems = self.places[index].tolist()
        records = self.blocks[thread][block][first : first + members + stems]
        return records[:members], records[members:]


@dataclass(frozen=True)
class PairwiseSearch(Search):
    """Made by `of_outputs` or `of_costs`."""

    interactions: Interactions
    values: np.ndarray
    floors: np.ndarray
    probabilities: bool = False
    power: float = 0.0

    @classmethod
    def of_outputs(cls, outputs: Tensor, interactions: Interactions, *, probabilities: bool, power: float) -> Self:
        """Labels cost |ŷ − y| to this `power`, or the log loss for a power of 0. Costs are made row by row, in C++."""
        return cls(interactions, outputs.numpy(), np.zeros(len(outputs), np.int64), probabilities, power)

    @classmethod
    def of_costs(cls, gains: Tensor, floors: Tensor, interactions: Interactions) -> Self:
        """From int64 costs (see `to_units`), of either sign.

        `gains` `[B, c]` is what a label costs on less what it costs off. `floors` `[B]` is the score with every label
        in its cheaper state and no interactions.
        """
        return cls(interactions, gains.contiguous().numpy(), floors.contiguous().numpy())

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_labels", self.interactions.n_labels)

    def __len__(self) -> int:
        return len(self.values)

    def select(self, rows: Tensor) -> Self:
        return replace(self, values=self.values[rows.numpy()], floors=self.floors[rows.numpy()])

    def score(self, target: Tensor, workers: int) -> Tensor:
        return torch.from_numpy(self._batch(workers).score(target.numpy()))

    def count(self, thresholds: Tensor, limit: int, effort: Effort) -> Count:
        return Count(
            *map(torch.from_numpy, self._batch(effort.workers).count(thresholds.numpy(), limit, effort.max_steps))
        )

    def members(self, thresholds: Tensor, limit: int, algorithm: str, effort: Effort) -> Listing:
        return self._members(thresholds, limit, algorithm, effort, sys.maxsize)

    def members_if_few(self, thresholds: Tensor, limit: int, algorithm: str, effort: Effort) -> Listing | None:
        try:
            return self._members(thresholds, limit, algorithm, effort, _FEW_MEMBERS)
        except _search.TooMany:
            return None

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

    def _members(self, thresholds: Tensor, limit: int, algorithm: str, effort: Effort, too_many: int) -> Listing:
        found = self._batch(effort.workers).members(thresholds.numpy(), limit, algorithm, effort.max_steps, too_many)
        blocks, places, complete, ranked, generated = found
        fields = [torch.from_numpy(each) for each in (places[:, 3].copy(), complete, ranked, generated)]
        return PackedListing(fields[0], fields[1], fields[2], fields[3], blocks, places)

    def _batch(self, workers: int) -> _search.Batch:
        native = self.interactions.native
        return _search.Batch(native, self.values, self.floors, self.probabilities, self.power, workers)
