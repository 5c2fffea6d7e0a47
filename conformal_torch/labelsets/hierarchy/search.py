"""The exact search in which no child comes without its parent. It searches among tips, which tree.py explains."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.region import Size
from conformal_torch.labelsets import _search
from conformal_torch.labelsets.hierarchy.tree import Tree
from conformal_torch.labelsets.learned.adaptive import AdaptiveSearch
from conformal_torch.labelsets.learned.search import LearnedSearch
from conformal_torch.labelsets.pairwise import Interactions, PairwiseSearch
from conformal_torch.labelsets.penalty import Penalty
from conformal_torch.labelsets.search import Count, Effort, LabelProbabilities, Listing, Minima, Row, Search

TipSearch = PairwiseSearch | LearnedSearch | AdaptiveSearch

_BAN = _search.MAX_UNITS * _search.UNIT
# Gains and the adaptive scale take something off a ban. So every score from here on counts as infinite.
_RULED_OUT = _BAN / 256


def without_kin(interactions: Interactions, tree: Tree) -> Interactions:
    """Adds a ban on every pair of a label and its ancestor."""
    penalty, weight, size_costs = interactions._arguments
    c, (below, above) = len(penalty), tree.kin
    listed = np.repeat(np.arange(c), penalty.starts.diff().numpy()) * c + penalty.others.numpy()
    values = penalty.values.numpy() * weight if len(penalty.values) else np.zeros(len(listed))
    keys, first = np.unique(np.concatenate([below * c + above, above * c + below, listed]), return_index=True)
    values = np.concatenate([np.full(2 * len(below), _BAN), values])[first]
    arrays = np.searchsorted(keys, np.arange(c + 1) * c), (keys % c).astype(np.int32), values
    banned = Penalty(penalty.diagonal * weight, penalty.rest * weight, *map(torch.from_numpy, arrays))
    return Interactions(banned, 1.0, size_costs)


def restricted(search: TipSearch, interactions: Interactions, banned: np.ndarray | None = None) -> TipSearch:
    """Gives `search` other interactions. If they ban single labels, `banned` marks those."""
    if isinstance(search, PairwiseSearch):
        return replace(search, interactions=interactions)
    return search.restricted(interactions, banned)


def _shown(scores: np.ndarray) -> np.ndarray:
    return np.where(scores < _RULED_OUT, scores, math.inf)


def _below_the_ban(thresholds: Tensor) -> Tensor:
    return thresholds.where(thresholds == math.inf, thresholds.clamp(max=math.nextafter(_RULED_OUT, 0)))


@dataclass
class TreeListing(Listing):
    """A listing of tips, which gives whole combinations."""

    tips: Listing
    tree: Tree

    def row(self, index: int) -> Row:
        return self.rows(np.array([index]))

    def rows(self, index: np.ndarray) -> Row:
        (starts, labels, scores), c = self.tips.rows(index), len(self.tree.parent)
        firsts = np.arange(len(starts)) * c
        cells = self.tree.combinations(firsts[:-1].repeat(np.diff(starts)) + labels)
        return Row(np.searchsorted(cells, firsts), (cells % c).astype(np.int32), _shown(scores))

    def scores(self, index: int) -> np.ndarray:
        return _shown(self.tips.scores(index))


@dataclass
class TreeSearch(Search):
    """A search of combinations, by a search of their `tips` whose interactions are `without_kin`."""

    tips: TipSearch
    tree: Tree

    def __post_init__(self) -> None:
        self.n_labels = self.tips.n_labels

    def __len__(self) -> int:
        return len(self.tips)

    def select(self, rows: Tensor) -> Self:
        return replace(self, tips=self.tips.select(rows))

    def score(self, target: Tensor, workers: int) -> Tensor:
        tips = np.zeros(target.shape, bool)
        tips.flat[self.tree.tips(np.flatnonzero(target.numpy()))] = True
        return torch.from_numpy(_shown(self.tips.score(torch.from_numpy(tips), workers).numpy()))

    def count(self, thresholds: Tensor, limit: int, effort: Effort) -> Count:
        return self.tips.count(_below_the_ban(thresholds), limit, effort)

    def members(self, thresholds: Tensor, limit: int, algorithm: str, effort: Effort) -> Listing:
        found = self.tips.members(_below_the_ban(thresholds), limit, algorithm, effort)
        return TreeListing(found.counts, found.complete, found.ranked, found.generated, found, self.tree)

    def size(self, thresholds: Tensor, quick: bool, effort: Effort) -> Size:
        return self.tips.size(_below_the_ban(thresholds), quick, effort)

    def minima(self, thresholds: Tensor | None, required: Tensor | None, effort: Effort) -> Minima:
        """With `required`, a parent's `off` is only a lower bound."""
        thresholds = None if thresholds is None else _below_the_ban(thresholds)
        if required is None:
            on, off, complete = (each.numpy() for each in self.tips.minima(thresholds, None, effort))
        else:
            on, off, complete = self._minima_with(required.tolist(), thresholds, effort)
        best = np.minimum(on[:, 0], off[:, 0])
        # A label is on when it or a descendant is a tip.
        np.minimum.at(on.T, self.tree.kin[1], on.T[self.tree.kin[0]])
        if required is None:
            # Leaving a parent out costs nothing if no best combination, or no member, has it.
            matters = on <= (best if thresholds is None else thresholds.numpy())[:, None]
            for parent, branch in self.tree.branches.items():
                off[:, parent] = best
                if len(rows := np.flatnonzero(matters[:, parent])):
                    found = self._minima_without(branch, torch.from_numpy(rows), thresholds, effort)
                    off[rows, parent] = found.on[:, 0].minimum(found.off[:, 0]).numpy()
                    complete[rows] &= found.complete.numpy()
        return Minima(*map(torch.from_numpy, (_shown(on), _shown(off), complete)))

    def log_mass_bound(self, effort: Effort) -> Tensor:
        return self.tips.log_mass_bound(effort)

    def best_guess(self, effort: Effort) -> tuple[Tensor, Tensor]:
        if isinstance(self.tips, AdaptiveSearch):
            return replace(self, tips=self.tips.plain).best_guess(effort)
        return super().best_guess(effort)

    def label_probabilities(self, limit: int, effort: Effort) -> LabelProbabilities:
        if isinstance(self.tips, AdaptiveSearch):  # Only the plain scores are log probabilities.
            return replace(self, tips=self.tips.plain).label_probabilities(limit, effort)
        return super().label_probabilities(limit, effort)

    def _minima_with(self, required: list[int], thresholds: Tensor | None, effort: Effort) -> list[np.ndarray]:
        """Finds the minima of tips among the combinations that have each row's label, by trying its whole branch."""
        on, off = np.full((2, len(self), self.n_labels), math.inf)
        complete = np.ones(len(self), bool)
        branches = [self.tree.branches.get(label, [label]) for label in required]
        for place in range(max(map(len, branches), default=0)):
            rows = np.flatnonzero([len(branch) > place for branch in branches])
            index, tips = torch.from_numpy(rows), torch.from_numpy(np.array([branches[row][place] for row in rows]))
            found = self.tips.select(index).minima(None if thresholds is None else thresholds[index], tips, effort)
            on[rows], off[rows] = np.minimum(on[rows], found.on.numpy()), np.minimum(off[rows], found.off.numpy())
            complete[rows] &= found.complete.numpy()
        return [on, off, complete]

    def _minima_without(self, branch: np.ndarray, rows: Tensor, thresholds: Tensor | None, effort: Effort) -> Minima:
        penalty, weight, size_costs = self.tips.interactions._arguments
        banned = np.isin(np.arange(self.n_labels), branch)
        penalty = replace(penalty, diagonal=penalty.diagonal.masked_fill(torch.from_numpy(banned), _BAN))
        search = restricted(self.tips.select(rows), Interactions(penalty, weight, size_costs), banned)
        return search.minima(None if thresholds is None else thresholds[rows], None, effort)
