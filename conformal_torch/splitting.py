"""Splits rows at random. A row's part never depends on its content, so the guarantee holds.

Stored calibrations and resumed trainings rely on these random streams to find their rows again, so none may change.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.keys import shuffled

_DECK = 100


@dataclass(frozen=True)
class Split:
    """Splits a table of unknown length, while it streams, into fitting, calibration and held-out rows."""

    hold_out: float = 0.0
    fit_share: float = 0.0
    """The share of the rows that are not held out which fits the score."""
    seed: int = 0

    def held_out(self, positions: np.ndarray) -> np.ndarray:
        """Which of the rows at `positions` are kept for evaluation."""
        return self._draws(positions) < self.hold_out if self.hold_out else np.zeros(len(positions), dtype=bool)

    def fits(self, positions: Tensor) -> Tensor:
        """Which of the rows at `positions` fit the score."""
        return torch.from_numpy(self._draws(positions.numpy()) > 1 - self.fit_share * (1 - self.hold_out))

    def _draws(self, positions: np.ndarray) -> np.ndarray:
        """Uniform on (0, 1). Each hundred rows are dealt one shuffled deck, so small tables get their shares too."""
        draws = np.empty(len(positions))
        decks, places = np.divmod(positions, _DECK)
        for deck in np.unique(decks).tolist():
            # NumPy keeps only RandomState's stream the same in all releases.
            cards = np.random.RandomState([self.seed, deck]).permutation(_DECK)
            draws[decks == deck] = (cards[places[decks == deck]] + 0.5) / _DECK
        return draws


def deal(rows: int, counts: Mapping[str, int], seed: int) -> dict[str, Tensor]:
    """Splits a known number of rows into parts of these sizes, and gives each part's row numbers."""
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(seed))
    return dict(zip(counts, order.split(list(counts.values())), strict=True))


def drawn(keys: Tensor, population: Tensor, count: int, seed: int) -> Tensor:
    """bool: which `keys` are among `count` rows drawn at random from the distinct keys `population`."""
    if count >= len(population):
        return torch.ones_like(keys, dtype=torch.bool)
    return shuffled(keys, seed) < np.partition(shuffled(population, seed).numpy(), count)[count].item()
