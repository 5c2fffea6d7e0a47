"""What the training labels say on their own: how common labels, pairs and whole combinations are."""

import math
from functools import cached_property

import numpy as np

from conformal_torch.labelsets.learned import _catalogue
from conformal_torch.labelsets.learned.combinations import Combinations
from conformal_torch.labelsets.learned.ising import couplings

MAX_ENTRIES = 20_000
MAX_ENTRY_LABELS = 250_000
"""All entries together hold at most this many labels, since scoring a row takes time in proportion."""
MAX_COUNTED_PAIRS = 20_000_000
"""Pairs are counted on evenly spaced rows when all rows hold more than this."""

REPULSIONS = 5
"""This many pair features come first. They are never negative, and lowest for the pairs that attract most."""
PAIR_FEATURES = REPULSIONS + 1
NEVER_TOGETHER = 4

_COMMON_LABELS = 1024
_COUPLED_LABELS, _COUPLED_CELLS = 256, 1_000_000
_LINKS = 24


class LabelStatistics:
    """The counts of labels, pairs and combinations in some `rows`. Nothing here is `[c, c]`."""

    def __init__(self, rows: Combinations, n_labels: int) -> None:
        self.n_labels = n_labels
        counts = np.bincount(rows.labels, minlength=n_labels)
        self.log_odds = np.log((counts + 0.5) / (len(rows) - counts + 0.5)).astype(np.float32)
        self._unseen = counts == 0
        self._choose_entries(rows)
        self._count_pairs(rows)

    def _choose_entries(self, rows: Combinations) -> None:
        entries, counts = rows[rows.sizes <= _catalogue.MAX_ENTRY_SIZE].distinct()
        commonest = np.argsort(-counts, kind="stable")[:MAX_ENTRIES]
        kept = np.sort(commonest[np.cumsum(entries.sizes[commonest]) <= MAX_ENTRY_LABELS])
        self.entries, self.entry_counts = entries[kept], counts[kept]

    def _count_pairs(self, rows: Combinations) -> None:
        c = self.n_labels
        stride = math.ceil((rows.sizes * (rows.sizes - 1) // 2).sum() / MAX_COUNTED_PAIRS)
        rows = rows[np.arange(0, len(rows), stride)] if stride > 1 else rows
        found = [np.empty(0, np.int64), *(keys.ravel() for _, keys in rows.pairs(c))]
        keys, together = np.unique(np.concatenate(found), return_counts=True)
        counts = self._counts = np.bincount(rows.labels, minlength=c).astype(np.float64)
        rate = 2 * together.sum() / max(counts.sum() ** 2 - (counts**2).sum(), 1)

        # That two labels never meet says more the more often chance would have joined them.
        common = np.sort(np.argsort(-counts, kind="stable")[:_COMMON_LABELS])
        first, second = np.triu(rate * np.outer(counts[common], counts[common]) > 0.2, 1).nonzero()
        missed = np.setdiff1d(common[first] * c + common[second], keys, assume_unique=True)
        keys, together = np.concatenate([keys, missed]), np.concatenate([together, np.zeros_like(missed)])
        order = np.argsort(keys, kind="stable")
        self.pair_keys, self._together = keys[order], together[order]
        self._expected = rate * counts[self.pair_keys // c] * counts[self.pair_keys % c]
        self._affinity = np.log((self._together + 1) / (self._expected + 1)).astype(np.float32)
        if len(self.entries):
            self._couple_commonest()

    def _couple_commonest(self) -> None:
        """Replaces mutual information by the better, but dense, Ising couplings among the commonest labels."""
        affordable = min(_COUPLED_LABELS, _COUPLED_CELLS // len(self.entries), np.count_nonzero(self._counts))
        coupled = np.sort(np.argsort(-self._counts, kind="stable")[:affordable])
        place = np.full(self.n_labels, -1)
        place[coupled] = np.arange(len(coupled))
        first, second = place[self.pair_keys // self.n_labels], place[self.pair_keys % self.n_labels]
        both = (first >= 0) & (second >= 0)
        if both.any():
            kept = place[self.entries.labels] >= 0
            sizes = np.bincount(self.entries.owners[kept], minlength=len(self.entries))
            rows = Combinations.of_sizes(sizes, place[self.entries.labels[kept]])
            self._affinity[both] = couplings(rows, self.entry_counts, len(coupled))[first[both], second[both]]

    @cached_property
    def pair_features(self) -> np.ndarray:
        """Each of `pair_keys` has a line of `PAIR_FEATURES`, made from its affinity. Other pairs share the last."""
        affinity, never = np.append(self._affinity, np.float32(0)), np.append(self._together, 0) == 0
        ramps = [np.clip(knot - affinity, 0, 1) for knot in (2, 1, 0)]
        return np.stack([*ramps, np.maximum(-1 - affinity, 0), never, np.maximum(affinity - 2, 0)], axis=1)

    def pair_sums(self, combinations: Combinations, values: np.ndarray) -> np.ndarray:
        """Sums `values`, which has the lines of `pair_features`, over the pairs in each combination."""
        sums = np.zeros((len(combinations), values.shape[1]), values.dtype)
        listed = np.append(self.pair_keys, -1)
        for chosen, keys in combinations.pairs(self.n_labels):
            places = np.searchsorted(self.pair_keys, keys)
            places[listed[places] != keys] = len(self.pair_keys)
            sums[chosen] = Combinations.of_sizes(np.full(len(chosen), keys.shape[1]), places.ravel()).sums(values)
        return sums

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """These are the arrays of a `RowModel` that need no fitting. native/model.h names the traits."""
        links, link_weights = self._links()
        return {
            "traits": np.stack([self.log_odds, self.log_odds - self.log_odds.mean(), self._unseen], axis=1),
            "link_starts": links.starts,
            "link_labels": links.labels,
            "link_weights": link_weights,
            "entry_starts": self.entries.starts,
            "entry_labels": self.entries.labels,
        }

    def _links(self) -> tuple[Combinations, np.ndarray]:
        """Returns for each label the others whose outputs say most about it, with their weights for features.h."""
        c, counts = self.n_labels, self._counts
        excess = np.abs(self._together - self._expected)
        telling = np.flatnonzero(excess > 1)
        first, second = np.divmod(self.pair_keys[telling], c)
        label, other, pair = np.concatenate([first, second]), np.concatenate([second, first]), np.tile(telling, 2)
        order = np.lexsort((-excess[pair] / np.sqrt(counts[other]), label))
        rank = np.arange(len(order)) - np.searchsorted(label[order], label[order])
        label, other, pair = (each[order[rank < _LINKS]] for each in (label, other, pair))

        together, affinity = self._together[pair], self._affinity[pair]
        attraction = np.maximum(affinity, 0)
        shares = [each / (np.bincount(label, each, c)[label] + 0.1) for each in (together, attraction)]
        weights = np.stack([together / (counts[other] + 1), *shares, attraction, np.maximum(-affinity, 0)], axis=1)
        return Combinations.of_sizes(np.bincount(label, minlength=c), other), weights.astype(np.float32)
