"""Splits rows at random or by time. A row's part never depends on its outputs or its truth, so the guarantee holds.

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


def in_time_order(
    times: np.ndarray, sizes: Mapping[str, float], gap: int = 0, keys: np.ndarray | None = None
) -> dict[str, Tensor]:
    """Splits rows into consecutive parts, the earliest first, and gives each part's row numbers in time order.

    `sizes` are shares or counts, of which only the proportions matter. At least `gap` rows are left out between two
    parts. Rows of one time stay together, and so do rows of one key, which all count as early as its first.

    >>> in_time_order(np.array([5, 4, 3, 3, 2, 1]), {"early": 3, "late": 2})
    {'early': tensor([5, 4, 2, 3]), 'late': tensor([1, 0])}
    """
    placed = times
    if keys is not None:
        key = np.unique(keys, return_inverse=True)[1]
        first = np.full(key.max() + 1, np.inf)
        np.minimum.at(first, key, times)
        placed = first[key]
    parts = _cut(placed, sizes, gap, "time" if keys is None else "time or key")
    return {name: torch.from_numpy(rows[times[rows].argsort(kind="stable")]) for name, rows in parts.items()}


def by_key(keys: np.ndarray, sizes: Mapping[str, float], seed: int) -> dict[str, Tensor]:
    """Deals whole keys at random into parts whose rows are in about the proportions of `sizes`."""
    distinct, key = np.unique(keys, return_inverse=True)
    parts = _cut(np.random.RandomState(seed).permutation(len(distinct))[key], sizes, 0, "key")
    return {name: torch.from_numpy(rows) for name, rows in parts.items()}


def _cut(ranks: np.ndarray, sizes: Mapping[str, float], gap: int, unit: str) -> dict[str, np.ndarray]:
    """Cuts the rows, in the order of their `ranks`, only where the rank changes."""
    order, gaps = ranks.argsort(kind="stable"), gap * (len(sizes) - 1)
    edges = np.append(np.unique(ranks[order], return_index=True)[1], len(ranks))
    ends = np.cumsum(list(sizes.values())) / sum(sizes.values()) * (len(ranks) - gaps) + gap * np.arange(len(sizes))
    parts, start = {}, 0
    for later, (name, wanted) in zip(range(len(sizes) - 1, -1, -1), zip(sizes, ends, strict=True), strict=True):
        possible = edges[: max(len(edges) - later, 0)]  # Each later part needs a rank of its own.
        if not len(possible := possible[possible > start]):
            raise ValueError(
                f"cannot split {len(ranks):,} rows into {len(sizes)} parts: they have {len(edges) - 1:,} different "
                f"values of their {unit}, and rows of one {unit} stay together"
                + (f", with gaps of {gap:,}" * bool(gap))
            )
        end = possible[np.abs(possible - wanted).argmin()]
        parts[name], start = order[start:end], edges[min(edges.searchsorted(end + gap), len(edges) - 1)]
    return parts


def deal(rows: int, counts: Mapping[str, int], seed: int) -> dict[str, Tensor]:
    """Splits a known number of rows into parts of these sizes, and gives each part's row numbers."""
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(seed), device="cpu")
    return dict(zip(counts, order.split(list(counts.values())), strict=True))


def drawn(keys: Tensor, population: Tensor, count: int, seed: int) -> Tensor:
    """bool: which `keys` are among `count` rows drawn at random from the distinct keys `population`."""
    if count >= len(population):
        return torch.ones_like(keys, dtype=torch.bool)
    return shuffled(keys, seed) < np.partition(shuffled(population, seed).numpy(), count)[count].item()
