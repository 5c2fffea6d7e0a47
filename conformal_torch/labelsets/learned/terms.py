"""The terms of the joint model: which weight multiplies what, and how weights become costs.

A combination's log probability, up to the row's normaliser, is its base utility plus its bonus where that is positive.

    base   = its labels' features − repulsion of its pairs − a cost if it is empty − a convex cost of its size
    bonus  = its labels' features by size class + how often it was seen + its pairs, of either sign; 0 if never seen

The base has the form that the pairwise search needs, as long as the weights of its costs are not negative. It can
still attract: a pair that repels less than the others is drawn together, since label costs absorb the common part.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch

from conformal_torch.labelsets.learned._catalogue import (
    CLASS_FEATURES,
    FEATURES,
    LOGIT,
    MAX_ENTRY_COST,
    NEVER_SEEN,
    SIZE_CLASSES,
    STEPS_PER_NAT,
    SUMMARIES,
)
from conformal_torch.labelsets.learned.combinations import Combinations
from conformal_torch.labelsets.learned.model import JointModel, RowModel
from conformal_torch.labelsets.learned.stacking import NO_STACK, Stack
from conformal_torch.labelsets.learned.statistics import NEVER_TOGETHER, PAIR_FEATURES, REPULSIONS, LabelStatistics
from conformal_torch.labelsets.penalty import Penalty

_DEFAULT_WEIGHT = 2.0  # InteractionScore has the same default.
_ENTRY_FEATURES = 5 + PAIR_FEATURES


@dataclass(frozen=True)
class Weights:
    """The weights that fitting finds."""

    shared: np.ndarray
    """All labels share these, and `Terms` lays them out."""
    of_labels: np.ndarray
    """Each label has its own offset, and its own slope on its logit: `[c, 2]`."""
    stack: Stack
    normaliser: np.ndarray
    """The weights of a row's summaries come first, then the lowest and the highest sum allowed."""


class Terms:
    """The layout of the shared weights. The cost of size bends upwards at each of `knots`."""

    def __init__(self, knots: np.ndarray, probabilities: bool, scale: float = 1.0, shift: float = 0.0) -> None:
        self.knots, self._inputs = knots, (probabilities, scale, shift)
        widths = [FEATURES, REPULSIONS, 1, len(knots), SIZE_CLASSES * CLASS_FEATURES, _ENTRY_FEATURES]
        places = [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]
        self.labels, self.pairs, self.empty, self.sizes, self.classes, self.entry = places
        self.costs = slice(self.pairs.start, self.sizes.stop)
        self.bonus = slice(self.classes.start, self.entry.stop)
        self.width = self.entry.stop

    @classmethod
    def for_sizes(cls, sizes: np.ndarray, probabilities: bool) -> Self:
        """Returns terms whose knots suit combinations of these sizes."""
        usual = np.quantile(np.append(sizes, 1), [0.5, 0.8, 0.95, 0.995]).astype(np.int64)
        return cls(np.unique([1, 2, *np.maximum(usual, 1)]), probabilities)

    def rescaled(self, scale: float, shift: float) -> Self:
        """Returns terms that read `scale` times the logits that these terms read, plus `shift`."""
        probabilities, old_scale, old_shift = self._inputs
        return type(self)(self.knots, probabilities, scale * old_scale, scale * old_shift + shift)

    def default(self, n_labels: int) -> Weights:
        """Returns the weights that give `InteractionScore()`."""
        shared = np.zeros(self.width)
        shared[[LOGIT, NEVER_SEEN, self.pairs.start + NEVER_TOGETHER]] = 1.0, -_DEFAULT_WEIGHT, _DEFAULT_WEIGHT
        return Weights(shared, np.zeros((n_labels, 2)), NO_STACK, np.zeros(SUMMARIES + 2))

    def features(
        self, statistics: LabelStatistics, candidates: Combinations, entries: np.ndarray, label_sums: np.ndarray
    ) -> np.ndarray:
        """Returns float32 `[N, width]`, from each candidate's catalogue entry (or −1) and its summed label features."""
        sizes, pairs = candidates.sizes, statistics.pair_sums(candidates, statistics.pair_features)
        features = np.zeros((len(candidates), self.width), np.float32)
        features[:, self.labels] = label_sums
        features[:, self.pairs] = -pairs[:, :REPULSIONS]
        features[sizes == 0, self.empty] = -1
        features[:, self.sizes] = -np.maximum(sizes[:, None] - self.knots, 0)

        seen = np.flatnonzero(entries >= 0)
        first = self.classes.start + CLASS_FEATURES * (np.clip(sizes[seen], 1, SIZE_CLASSES) - 1)
        features[seen[:, None], first[:, None] + np.arange(CLASS_FEATURES)] = label_sums[seen, :CLASS_FEATURES]
        counts = statistics.entry_counts[entries[seen]]
        frequency = [np.ones(len(seen)), counts > 1, np.log(counts), np.log(counts) ** 2, sizes[seen] == 0]
        features[seen, self.entry] = np.column_stack([*frequency, pairs[seen]])
        return features

    def row_model(self, statistics: LabelStatistics, weights: Weights, *, with_entry_costs: bool = True) -> RowModel:
        """Builds what scores a row. Entry costs can be left out where only features and log odds are wanted."""
        shared, entries = weights.shared, statistics.entries
        base_costs = costs = np.zeros(len(entries))
        if with_entry_costs:
            base_costs = self._base_costs(statistics, shared)
            no_labels = np.zeros((len(entries), FEATURES), np.float32)
            features = self.features(statistics, entries, np.arange(len(entries)), no_labels)
            costs = base_costs - _steps((features[:, self.entry] * shared[self.entry]).sum(axis=1))
        limit = MAX_ENTRY_COST * STEPS_PER_NAT
        of_labels = weights.of_labels.copy()
        of_labels[weights.stack.labels, 0] += weights.stack.offsets
        arrays = statistics.arrays | {
            "weights": shared[self.labels].astype(np.float32),
            "label_weights": of_labels.astype(np.float32),
            "stacked": weights.stack.labels,
            "stack_weights": weights.stack.weights.astype(np.float32),
            "class_weights": shared[self.classes].astype(np.float32),
            "normaliser": weights.normaliser.astype(np.float32),
            "entry_costs": costs.clip(-limit, limit).astype(np.int32),
            "entry_base_costs": base_costs.astype(np.int64),
        }
        return RowModel(*self._inputs, arrays)

    def joint_model(self, statistics: LabelStatistics, weights: Weights) -> JointModel:
        """Builds the finished model. Its costs are whole steps, because both searches must agree on them exactly."""
        steps = _steps(weights.shared)
        empty_cost = int(steps[self.empty.start])
        increases = np.zeros(self.knots[-1] + 1)
        increases[self.knots] = steps[self.sizes]
        increases[1] += empty_cost
        size_costs = torch.from_numpy(increases.cumsum() / STEPS_PER_NAT)
        penalty = _penalty(statistics, self._pair_costs(statistics, weights.shared) / STEPS_PER_NAT)
        return JointModel(self.row_model(statistics, weights), penalty, size_costs, empty_cost)

    def _pair_costs(self, statistics: LabelStatistics, shared: np.ndarray) -> np.ndarray:
        return _steps((statistics.pair_features[:, :REPULSIONS] * shared[self.pairs]).sum(axis=1))

    def _base_costs(self, statistics: LabelStatistics, shared: np.ndarray) -> np.ndarray:
        """Returns the part of each catalogue entry's base score that does not depend on the row, in steps."""
        sizes, steps = statistics.entries.sizes, _steps(shared)
        of_size = np.maximum(sizes[:, None] - self.knots, 0) @ steps[self.sizes] + steps[self.empty] * (sizes == 0)
        return of_size + statistics.pair_sums(statistics.entries, self._pair_costs(statistics, shared)[:, None])[:, 0]


def _penalty(statistics: LabelStatistics, costs: np.ndarray) -> Penalty:
    """Builds the sparse matrix from a cost for each line of `statistics.pair_features`."""
    c, differs = statistics.n_labels, costs[:-1] != costs[-1]
    keys = statistics.pair_keys[differs]
    keys = np.concatenate([keys, keys % c * c + keys // c])
    order = keys.argsort()
    listed = Combinations.of_cells(keys[order], c, c)
    values = np.tile(costs[:-1][differs], 2)[order]
    diagonal, *arrays = map(torch.from_numpy, (np.zeros(c), listed.starts, listed.labels, values))
    return Penalty(diagonal, float(costs[-1]), *arrays)


def _steps(nats: np.ndarray) -> np.ndarray:
    return np.rint(nats * STEPS_PER_NAT)
