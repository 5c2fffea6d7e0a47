"""Draws what the true labels are compared with, since a sum over all 2^c combinations is out of reach.

Each draw comes with the log of the rate at which it is drawn. With that as an offset, telling the truth from the
draws estimates the same weights as maximum likelihood does, however few they are.
"""

import math

import numpy as np

from conformal_torch.labelsets.learned.combinations import Combinations
from conformal_torch.labelsets.learned.statistics import LabelStatistics

_TEMPERING = 0.75  # Sets are decided far down the ranking, so draws must reach further than the model expects.


def draw_cells(logits: np.ndarray, truth: Combinations, rng: np.random.Generator) -> tuple[Combinations, np.ndarray]:
    """Returns each row's true labels and some others, with the log of the rate at which others like them are drawn."""
    probs, c = _sigmoid(logits), logits.shape[1]
    draws = 20 + 5 * truth.sizes.mean()
    rates = np.minimum(draws * (probs / probs.sum(axis=1, keepdims=True) + 1 / c), 1)
    drawn = rng.random(rates.shape, np.float32) < rates
    drawn[truth.owners, truth.labels] = True
    return Combinations.of_cells(np.flatnonzero(drawn), len(logits), c), np.log(rates[drawn])


class IndependentDraws:
    """A sampler of independent labels, which makes half its draws at `log_odds` `[B, c]` and half at flatter odds."""

    def __init__(self, log_odds: np.ndarray, draws: int) -> None:
        probs = _sigmoid(log_odds)
        flatter = probs**_TEMPERING
        flatter *= (probs.sum(axis=1, keepdims=True) + 1) / flatter.sum(axis=1, keepdims=True)
        self._probs = [np.minimum(each, 0.999) for each in (probs, np.minimum(flatter, np.maximum(probs, 0.7)))]
        self._draws = draws // 2

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, Combinations]:
        """Returns the row of each draw, and the draws."""
        (rows, c), parts = self._probs[0].shape, []
        for probs in self._probs:
            # A Poisson number of darts, thrown at the draws, switches a label on in each with the right probability.
            cells = np.repeat(np.arange(rows * c), rng.poisson(-self._draws * np.log1p(-probs)).ravel())
            draws = cells // c * self._draws + rng.integers(self._draws, size=len(cells))
            darts = np.sort(draws * c + cells % c)
            parts.append(Combinations.of_cells(darts[np.diff(darts, prepend=-1) > 0], rows * self._draws, c))
        return np.tile(np.repeat(np.arange(rows), self._draws), len(parts)), Combinations.join(parts)

    def log_rates(self, rows: np.ndarray, combinations: Combinations) -> np.ndarray:
        """Returns the log of the number of times that each combination is expected to be drawn in its row."""
        logs = []
        for probs in self._probs:
            on = probs[rows[combinations.owners], combinations.labels]
            odds = np.bincount(combinations.owners, np.log(on) - np.log1p(-on), len(rows))
            logs.append(odds + np.log1p(-probs).sum(axis=1)[rows])
        return np.logaddexp(*logs) + math.log(self._draws)


def entry_rates(log_odds: np.ndarray, statistics: LabelStatistics, draws: int) -> np.ndarray:
    """Returns the probability with which to draw each catalogue entry in each row, as `[entries, B]`."""
    # Halfway between two guesses that err on opposite sides: labels are independent, or their evidence is.
    guesses = statistics.entries.sums((log_odds - statistics.log_odds / 2).T * _TEMPERING)
    guesses += np.log(statistics.entry_counts, dtype=np.float32)[:, None] * (_TEMPERING / 2)
    rates = np.exp(np.maximum(guesses - guesses.max(axis=0, initial=-np.inf), -30))
    return np.minimum(rates * (draws / np.maximum(rates.sum(axis=0), 1)) + draws / 10 / max(len(rates), 1), 1)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits.clip(-30, 30)))
