"""Rescales the learned score for each row, so that easy and hard rows are covered about equally often.

A combination scores by how far it lies behind the row's best one, on a scale that widens with the best one's score.
That keeps the order within a row, so each question goes to the learned search, with the row's own threshold.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.region import Size
from conformal_torch.labelsets.learned._catalogue import STEPS_PER_NAT
from conformal_torch.labelsets.learned.search import LearnedSearch
from conformal_torch.labelsets.pairwise import Interactions
from conformal_torch.labelsets.search import Count, Effort, LabelProbabilities, Listing, Minima, Row, Search

# Nine true combinations in ten lie within about this many nats of the best one, plus the best one's own score.
_EASY_ROW_GAP = 4.0
# The budget is fixed because the best score is part of the score, which must not depend on a caller's `max_steps`.
_STEPS_TO_FIND_THE_BEST = 3_000_000


def _rescaled(scores: np.ndarray, best: np.ndarray) -> np.ndarray:
    return (scores - best) / _widths(best)


def _widths(best: np.ndarray) -> np.ndarray:
    return 1 + np.maximum(best, 0) / _EASY_ROW_GAP


@dataclass
class AdaptiveListing(Listing):
    """The learned search's listing, with its scores rescaled."""

    plain: Listing
    best: np.ndarray

    def row(self, index: int) -> Row:
        row = self.plain.row(index)
        return row._replace(scores=_rescaled(row.scores, self.best[index]))

    def rows(self, index: np.ndarray) -> Row:
        rows = self.plain.rows(index)
        return rows._replace(scores=_rescaled(rows.scores, self.best[index].repeat(self.counts[index])))

    def scores(self, index: int) -> np.ndarray:
        return _rescaled(self.plain.scores(index), self.best[index])


@dataclass
class AdaptiveSearch(Search):
    """The search of the adaptive score. `best` holds each row's lowest score in the `plain` search."""

    plain: LearnedSearch
    best: np.ndarray

    @classmethod
    def of(cls, plain: LearnedSearch) -> Self:
        return cls(plain, plain.lowest(Effort(torch.get_num_threads(), _STEPS_TO_FIND_THE_BEST)))

    @property
    def interactions(self) -> Interactions:
        return self.plain.interactions

    def restricted(self, interactions: Interactions, banned: np.ndarray | None) -> Self:
        """As for the plain search. Banned labels only narrow a question, so they leave each row's scale as it is."""
        plain = self.plain.restricted(interactions, banned)
        return self.of(plain) if banned is None else type(self)(plain, self.best)

    def __post_init__(self) -> None:
        self.n_labels = self.plain.n_labels

    def __len__(self) -> int:
        return len(self.best)

    def select(self, rows: Tensor) -> Self:
        return type(self)(self.plain.select(rows), self.best[rows.numpy()])

    def score(self, target: Tensor, workers: int) -> Tensor:
        return torch.from_numpy(_rescaled(self.plain.score(target, workers).numpy(), self.best))

    def count(self, thresholds: Tensor, limit: int, effort: Effort) -> Count:
        return self.plain.count(self._plain_thresholds(thresholds), limit, effort)

    def members(self, thresholds: Tensor, limit: int, algorithm: str, effort: Effort) -> Listing:
        found = self.plain.members(self._plain_thresholds(thresholds), limit, algorithm, effort)
        return AdaptiveListing(found.counts, found.complete, found.ranked, found.generated, found, self.best)

    def size(self, thresholds: Tensor, quick: bool, effort: Effort) -> Size:
        return self.plain.size(self._plain_thresholds(thresholds), quick, effort)

    def minima(self, thresholds: Tensor | None, required: Tensor | None, effort: Effort) -> Minima:
        found = self.plain.minima(None if thresholds is None else self._plain_thresholds(thresholds), required, effort)
        # A bound just above a threshold must stay above it. Scores are whole steps, so a bound may be rounded up.
        bounds = (np.ceil(each.numpy() * STEPS_PER_NAT) / STEPS_PER_NAT for each in (found.on, found.off))
        on, off = (torch.from_numpy(_rescaled(each, self.best[:, None])) for each in bounds)
        return Minima(on, off, found.complete)

    def best_guess(self, effort: Effort) -> tuple[Tensor, Tensor]:
        return self.plain.best_guess(effort)

    def label_probabilities(self, limit: int, effort: Effort) -> LabelProbabilities:
        return self.plain.label_probabilities(limit, effort)  # Only the plain scores are log probabilities.

    def _plain_thresholds(self, thresholds: Tensor) -> Tensor:
        """Returns the highest plain score that rescales to at most each threshold, so that ties stay exact."""
        steps = (thresholds * torch.from_numpy(_widths(self.best)) + torch.from_numpy(self.best)) * STEPS_PER_NAT
        nearest = steps.round().numpy() / STEPS_PER_NAT
        too_high = _rescaled(nearest, self.best) > thresholds.numpy()
        return torch.from_numpy(nearest - too_high / STEPS_PER_NAT)
