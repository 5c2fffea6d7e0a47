"""Simulates how often a calibration breaks its error limit, on sources whose true error rates are known exactly.

Run `python -m benchmarks.decision_bounds`. It takes about a minute.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.printing import print_table
from conformal_torch.rules.precision_bound import MOST_ASSERTED, assertion
from conformal_torch.rules.selective_bound import acceptance_cutoff

ALPHA = 0.1
_FINE = (np.arange(20_000) + 0.5) / 20_000


@dataclass(frozen=True)
class Source:
    """Rows whose probability is drawn evenly from `stated`. All `labels` of a row are right or wrong together."""

    stated: np.ndarray
    error: Callable[[np.ndarray], np.ndarray]
    labels: Callable[[np.ndarray], np.ndarray] = np.ones_like

    def draw(self, rows: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        stated = random.choice(self.stated, rows)
        return stated, random.random(rows) < self.error(stated)

    def true_error(self, cutoff: float, cap: int = 1) -> float:
        """The error among all decisions above `cutoff`; 0 if there are none."""
        decided = (self.stated > cutoff) * self.labels(self.stated).clip(max=cap)
        return float(decided @ self.error(self.stated) / max(decided.sum(), 1))


SOURCES = {
    "honest probabilities": Source(0.6 + 0.4 * _FINE, lambda p: 1 - p),
    "just over the limit everywhere": Source(0.6 + 0.4 * _FINE, lambda p: np.full_like(p, ALPHA + 1e-4)),
    "error that rises and falls": Source(0.6 + 0.4 * _FINE, lambda p: ALPHA + 0.09 * np.cos(60 * (1 - p) + 2)),
    "five tied values": Source(np.array([0.6, 0.8, 0.9, 0.95, 0.99]), lambda p: np.where(p > 0.85, 0.05, 0.251)),
    "eight labels that err together": Source(0.6 + 0.4 * _FINE, lambda p: 1 - p, lambda p: np.full_like(p, 8)),
    "rare rows of 30 wrong labels": Source(
        0.9 + 0.1 * _FINE, lambda p: np.where(p > 0.9998, 1, 0.08), lambda p: np.where(p > 0.9998, 30, 1)
    ),
}


def selective_outcome(source: Source, rows: int, risk: float, random: np.random.Generator) -> tuple[float, float]:
    """Calibrates once, and gives the true error and the share of rows that are accepted."""
    stated, wrong = source.draw(rows, random)
    order = np.lexsort((~wrong, -stated))
    cutoff = acceptance_cutoff(torch.from_numpy(stated[order]), torch.from_numpy(wrong[order]).double(), ALPHA, risk)
    return source.true_error(cutoff), float((source.stated > cutoff).mean())


def precision_outcome(source: Source, rows: int, risk: float, random: np.random.Generator) -> tuple[float, float]:
    """Calibrates once, and gives the true error and the share of rows that assert a label."""
    stated, wrong = source.draw(rows, random)
    likeliest = stated[:, None] * (np.arange(MOST_ASSERTED) < source.labels(stated)[:, None])
    cutoff, cap = assertion(likeliest, np.broadcast_to(wrong[:, None], likeliest.shape), ALPHA, risk)
    return source.true_error(cutoff, cap), float((source.stated > cutoff).mean())


def main(calibrations: int = 1000, rows: int = 1000) -> None:
    def line(name: str, source: Source) -> list[str]:
        cells = [name]
        for outcome in (selective_outcome, precision_outcome):
            for risk in (0.1, 0.01):
                random = np.random.default_rng(0)
                error, decided = np.array([outcome(source, rows, risk, random) for _ in range(calibrations)]).T
                cells.append(f"{(error > ALPHA).mean():.1%} ({decided.mean():.0%})")
        return cells

    torch.set_num_threads(1)
    header = ["Source", *(f"{rule}, {level}" for rule in ("Selective", "Precision") for level in ("90%", "99%"))]
    title = f"Calibrations over the limit of {ALPHA:.0%} (rows decided), of {calibrations:,} with {rows:,} rows each"
    print_table(title, header, (line(*each) for each in SOURCES.items()))


if __name__ == "__main__":
    main()
