"""Splits one table into fitting, calibration and held-out rows, while it streams."""

from dataclasses import dataclass

import numpy as np

_DECK = 100


@dataclass(frozen=True)
class Split:
    """A row's part depends on its position and the seed alone, never on its content, so the guarantee holds."""

    hold_out: float = 0.0
    fit_share: float = 0.0
    """Of the rows that are not held out."""
    seed: int = 0

    def held_out(self, positions: np.ndarray) -> np.ndarray:
        """Which of the rows at `positions` are kept for evaluation."""
        return self._draws(positions) < self.hold_out

    def fits(self, positions: np.ndarray) -> np.ndarray:
        """Which of the rows at `positions` fit the score."""
        return self._draws(positions) > 1 - self.fit_share * (1 - self.hold_out)

    def _draws(self, positions: np.ndarray) -> np.ndarray:
        """Uniform on (0, 1). Each hundred rows are dealt one shuffled deck, so small tables get their shares too."""
        draws = np.empty(len(positions))
        decks, places = np.divmod(positions, _DECK)
        for deck in np.unique(decks).tolist():
            # Calibration files rely on this stream, and NumPy keeps only RandomState's the same in all releases.
            cards = np.random.RandomState([self.seed, deck]).permutation(_DECK)
            draws[decks == deck] = (cards[places[decks == deck]] + 0.5) / _DECK
        return draws
