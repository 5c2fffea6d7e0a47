"""A test of exchangeability that may be read after every row, in constant memory."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from conformal_torch.core.state import State, Storable

_CUT_LEVELS = np.array([0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99])
_EDGES = np.concatenate([[0], _CUT_LEVELS, [1]])
_Z = torch.special.ndtri(torch.from_numpy((_EDGES[:-1] + _EDGES[1:]) / 2)).numpy()
_BETS = {
    "higher": np.outer(_Z, [0.25, 0.6, 1.5]),
    "lower": np.outer(-_Z, [0.25, 0.6, 1.5]),
    "more spread out": np.outer(abs(_Z), [0.4, 1.2]),
    "less spread out": np.outer(-abs(_Z), [0.4, 1.2]),
}
_PAYOFFS = np.exp(np.hstack(list(_BETS.values())))  # [bins, bets]
_DIRECTIONS = [name for name, bets in _BETS.items() for _ in bets.T]

_OPENING_STAKE = 0.25  # On a change that came before the first row.
_RESERVE_ROWS = 1000  # Half of the rest is staked within this many rows, and it never runs out.
_CHUNK = 64  # The product of this many payoffs stays within float64.


@dataclass(frozen=True, eq=False)
class Martingales(Storable, kind="martingales"):
    """For each of `C` series, the wealth of a gambler who bets that its values will fall unlike the earlier ones.

    The reference values cut a series into bins. If all values are exchangeable, the next one falls into a bin with
    probability (1 + the values inside the bin) / (1 + all values), as in Pólya's urn. A bet pays its bin's payoff
    divided by the mean payoff under that law, so it is fair. By Ville's inequality, a wealth that starts at 1 ever
    reaches 1 / δ with probability at most δ. Each row brings a fresh stake from a reserve, so a long quiet stretch
    costs only its logarithm in delay.
    """

    cuts: np.ndarray
    """complex `[C, bins − 1]`: reference values, each with the random number that breaks its ties."""
    urn: np.ndarray
    """`[C, bets]`: the sum of the payoffs in the urn."""
    staked: np.ndarray
    """`[C, bets]`: the wealth that is at play."""
    reference_rows: int
    seed: int
    rows: int = 0

    @classmethod
    def start(cls, reference: np.ndarray, seed: int) -> Self:
        """Starts from the `[n, C]` values of the reference rows."""
        n, series = reference.shape
        ranks = (_CUT_LEVELS * (n + 1)).round().clip(1, n).astype(int)
        cuts = np.sort(_untied(reference, seed, 0), axis=0)[ranks - 1].T
        urn = np.tile(np.diff(ranks, prepend=0, append=n + 1) @ _PAYOFFS, (series, 1))
        return cls(np.ascontiguousarray(cuts), urn, np.full(urn.shape, _OPENING_STAKE), n, seed)

    @property
    def wealth(self) -> np.ndarray:
        """`[C]`: each gambler's wealth."""
        return self.staked.mean(axis=1) + _reserve(self.rows)

    def direction(self) -> str:
        """Says how the values changed, according to the bet that has won most."""
        return _DIRECTIONS[int(self.staked.max(axis=0).argmax())]

    def after(self, values: np.ndarray, goal: float) -> Self:
        """Plays the `[B, C]` values in order, and stops after the first row at which some wealth reaches `goal`."""
        untied = _untied(values, self.seed, self.reference_rows + self.rows)
        bins = np.stack([cuts.searchsorted(column) for cuts, column in zip(self.cuts, untied.T, strict=True)], axis=1)
        urn, staked, rows = self.urn, self.staked, self.rows
        seen = rows + np.arange(len(bins))[:, None, None]
        balls, left = self.reference_rows + 1.0 + seen, np.asarray(_reserve(seen + 1))
        fresh = _reserve(seen) - left
        for first in range(0, len(bins), _CHUNK):
            chunk = slice(first, first + _CHUNK)
            payoffs = _PAYOFFS.take(bins[chunk], axis=0)
            urns = np.concatenate([urn[None], payoffs]).cumsum(axis=0)
            returns = payoffs * balls[chunk] / urns[:-1]
            growth = returns.cumprod(axis=0)
            # This solves staked = (staked + fresh stake) × return, for all rows of the chunk at once.
            path = growth * (staked + (fresh[chunk] * returns / growth).cumsum(axis=0))
            is_far = path.max() + 1 < goal  # No mean exceeds the best bet, which is much quicker to find.
            reached = [] if is_far else (path.mean(axis=2) + left[chunk, 0] >= goal).any(axis=1).nonzero()[0].tolist()
            played = reached[0] + 1 if reached else len(payoffs)
            urn, staked, rows = urns[played], path[played - 1], rows + played
            if reached:
                break
        return replace(self, urn=urn, staked=staked, rows=rows)

    def state(self) -> State:
        arrays = {"cuts": self.cuts.view(np.float64), "urn": self.urn, "staked": self.staked}
        counts = torch.tensor([self.reference_rows, self.seed, self.rows], device="cpu")
        return {name: torch.from_numpy(each) for name, each in arrays.items()} | {"counts": counts}

    @classmethod
    def from_state(cls, state: State) -> Self:
        cuts, urn, staked = (state[name].numpy() for name in ("cuts", "urn", "staked"))
        return cls(cuts.view(np.complex128), urn, staked, *state["counts"].tolist())


def _reserve(rows: int | np.ndarray) -> float | np.ndarray:
    return (1 - _OPENING_STAKE) * _RESERVE_ROWS / (_RESERVE_ROWS + rows)


def _untied(values: np.ndarray, seed: int, rows_before: int) -> np.ndarray:
    """Pairs each value with a random number that follows from its row's position. NumPy orders such pairs in turn."""
    untied, bits = values.astype(np.complex128), np.random.PCG64([seed, 0xD21F7])
    bits.advance(rows_before)
    untied.imag = bits.random_raw(len(values))[:, None]
    return untied
