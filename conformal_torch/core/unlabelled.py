"""Tells rows that nobody has labelled yet from rows that truly have no label.

A row is without labels at most as often as its likeliest label is wrong, however the labels depend on each other. So
rows on which the model is sure are rarely empty. Each test bounds a binomial tail by Chernoff's inequality.
"""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

FALSE_REFUSALS = 1e-5
"""The most often that each of the tests here speaks against a sound table."""

_SURE = np.array([0.5, 0.75, 0.9, 0.97])
_FEWEST_EMPTY = 10
# A model may be wrong twice as often as it says, and on a further 5% of rows.
_OVERCONFIDENCE, _NOISE = 2.0, 0.05
_MORE_THAN_TRAINING = 0.1


@dataclass
class LabelCounts:
    """What the tests need of some rows. It adds up over batches, and `vars` gives JSON values."""

    rows: int = 0
    empty: int = 0
    sure: list[list[float]] = field(default_factory=lambda: np.zeros((len(_SURE), 5)).tolist())
    """For each level of sureness: the rows that reach it, the empty ones among them, the sum of their chances to be
    empty, the labels of labelled rows that reach it, and the wrong ones among those."""

    @classmethod
    def of(cls, preds: np.ndarray, target: np.ndarray, inputs: str) -> Self:
        """Counts rows with `preds` `[B, c]`, which are `inputs`, and a bool `target` `[B, c]`."""
        empty, are_logits = np.asarray(~target.any(axis=1)), inputs == "logits"
        rows, labels = np.divmod(np.flatnonzero(preds >= (0 if are_logits else 0.5)), preds.shape[1])
        chances = preds[rows, labels].astype(np.float64)
        chances = 1 / (1 + np.exp(-chances)) if are_logits else chances
        best = np.zeros(len(preds))
        np.maximum.at(best, rows, chances)
        sure_rows, sure_labels = best >= _SURE[:, None], (chances >= _SURE[:, None]) & ~empty[rows]
        parts = sure_rows, sure_rows & empty, sure_rows * (1 - best), sure_labels, sure_labels & ~target[rows, labels]
        return cls(len(preds), int(empty.sum()), np.stack([part.sum(axis=1) for part in parts], axis=1).tolist())

    def __add__(self, other: "LabelCounts") -> "LabelCounts":
        return LabelCounts(self.rows + other.rows, self.empty + other.empty, np.add(self.sure, other.sure).tolist())

    def looks_unlabelled(self, training: "LabelCounts | None" = None) -> str | None:
        """Gives the reason to think that the empty rows are not labelled yet, if there is one."""
        if self.empty < _FEWEST_EMPTY:
            return None
        share = self.empty / self.rows
        if training is not None and training.rows:
            usual, pooled = training.empty / training.rows, (training.empty + self.empty) / (training.rows + self.rows)
            if share > usual + _MORE_THAN_TRAINING and _tail(self.empty, self.rows, pooled) < FALSE_REFUSALS:
                return f"only {usual:.0%} of the training rows have none"
            if share <= usual + _MORE_THAN_TRAINING:
                return None
        if self._overrates_labels():
            return None
        for level, (rows, empty, chances, labels, wrong) in zip(_SURE, self.sure, strict=True):
            # Truly empty rows thin out where a model is sure, even one that is too sure. Unlabelled rows do not.
            if empty < _FEWEST_EMPTY or 2 * empty / rows < share:
                continue
            allowed = _NOISE + _OVERCONFIDENCE * max(chances / rows, wrong / max(labels, 1))
            if _tail(empty, rows, allowed) < FALSE_REFUSALS / len(_SURE):
                return f"the model gives a label at least {level:.0%} for {int(empty):,} of them"
        return None

    def _overrates_labels(self) -> bool:
        """Whether the labelled rows show that the model's sureness means little, as after weighting the positives."""
        (rows, empty, chances, labels, wrong), *surer = self.sure
        if 2 * wrong > labels:
            return True
        # Were the model right, someone has looked at this share of the rows, and no more of the surer ones have labels.
        looked_at = (rows - empty) / max(rows - chances, 1)
        return any(_tail(each[0] - each[1], each[0], 1.1 * looked_at) < 0.01 for each in surer if each[0])


def never_occurring(expected: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """bool `[c]`: the labels that no row has, although the sum of their probabilities makes that all but impossible."""
    if not counts.any():
        return np.zeros(len(counts), dtype=bool)
    # A model may overrate labels as much as it overrates any that occurs. With a mean of k, P(none) < exp(-k).
    overrating = max(1.0, (expected[counts > 0] / counts[counts > 0]).max())
    return np.asarray((counts == 0) & (expected / overrating > math.log(len(counts) / FALSE_REFUSALS)))


def _tail(hits: float, trials: float, chance: float) -> float:
    """An upper bound on the probability of at least `hits`, where the trials' mean chance is at most `chance`."""
    share = hits / trials
    if share <= chance or not chance:
        return 1.0
    misses = (trials - hits) * math.log((1 - chance) / (1 - share)) if share < 1 else 0.0
    return math.exp(hits * math.log(chance / share) + misses)
