"""Which rows can be accepted at an error limit, and which calibration rows speak for the others.

docs/decisions.md has the argument for both.
"""

import bisect
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.rules.fixed_sequence import passed_runs

_ROUNDING = 1e-9  # Added to each p-value, so that no rounding error passes a test.


def flawless_rows_needed(alpha: float, risk: float) -> int:
    """Gives the fewest rows that, with no mistake among them, show an error below `alpha`."""
    return math.ceil(math.log(risk - _ROUNDING) / math.log1p(-alpha))


def acceptance_cutoff(probability: Tensor, wrong: Tensor, alpha: float, risk: float, doubt: int = 0) -> float:
    """Gives a cutoff such that, but for a chance of `risk`, at most `alpha` of all rows above it are wrong.

    The rows come in falling order of `probability`, and among ties the `wrong` ones first. Inf accepts nothing.
    With a `doubt` of 1 or −1, it gives a bound from above or below on the cutoff after any one row is replaced.
    """
    n = len(probability)
    mistakes = (torch.cat([wrong.new_zeros(1), wrong.cumsum(dim=0)]) + doubt).clamp(min=0)
    runs = passed_runs(_binomial_p_values(mistakes, alpha).numpy() + _ROUNDING, _starts(n, alpha, risk))

    def next_after(rows: int) -> float:
        return math.inf if rows < 0 else -math.inf if rows >= n else float(probability[rows])

    for first, last in reversed(runs):
        # Tied rows are accepted together, so the cutoff must not fall back before the place where testing began.
        if last == n or next_after(last - doubt) < next_after(first + doubt):
            return -math.inf if last == n else next_after(last - doubt)
    return math.inf


def _starts(n: int, alpha: float, risk: float) -> dict[int, float]:
    """Gives the numbers of rows at which testing starts, with their shares of `risk`. They ignore the data."""
    first = flawless_rows_needed(alpha, risk / 4)
    places = [first << step for step in range(n.bit_length()) if first << step < n] + [n]
    # Early starts get more, because they pass it on.
    weights = 1 / np.arange(1, len(places) + 1).clip(min=3) ** 3
    return dict(zip(places, (risk * weights / weights.sum()).tolist(), strict=True))


def _binomial_p_values(mistakes: Tensor, alpha: float) -> Tensor:
    """Gives P(Binomial(k, alpha) ≤ mistakes[k]) for each k, where `mistakes` rises by 0 or 1 a step."""
    rows, after = torch.arange(len(mistakes) - 1, dtype=torch.float64, device="cpu"), mistakes[1:]
    ways = (rows + 1).lgamma() - (after + 1).lgamma() - (rows - after + 1).lgamma()
    mass = (ways + after * math.log(alpha) + (rows - after) * math.log1p(-alpha)).exp()
    steps = mass * (mistakes.diff() - alpha)
    return 1 + torch.cat([steps.new_zeros(1), steps.cumsum(dim=0)])


@dataclass(frozen=True)
class DeferredRows:
    """The sorted scores of the calibration rows that a deferred row is compared with.

    The cutoff has seen the calibration rows' labels but not the new row's, so the two are not alike. A calibration row
    is a fair comparison if it would be deferred after trading places with the new row. That is `sure` for most rows.
    The few `unsure` ones near the cutoff count only where they widen the set.
    """

    sure: Tensor
    unsure: Tensor

    @classmethod
    def of(cls, scores: Tensor, probability: Tensor, wrong: Tensor, alpha: float, risk: float) -> Self:
        """Picks them from rows in the order that `acceptance_cutoff` wants."""
        sure, maybe = (probability <= acceptance_cutoff(probability, wrong, alpha, risk, doubt) for doubt in (-1, 1))
        return cls(scores[sure].sort().values, scores[maybe & ~sure].sort().values)

    def p_values(self, scores: Tensor) -> Tensor:
        """Gives the p-value of each score among the deferred rows."""
        higher, compared = self._ranks(scores)
        return higher.double() / compared

    def threshold(self, alpha: Fraction) -> float:
        """Gives the largest score with a p-value above `alpha`, which is inf when too few rows are deferred."""
        candidates = torch.cat([self.sure, self.unsure, self.sure.new_tensor([math.inf])]).sort().values
        higher, compared = self._ranks(candidates)
        places = range(len(candidates))
        inside = bisect.bisect(places, False, key=lambda at: Fraction(int(higher[at]), int(compared[at])) <= alpha)
        return float(candidates[inside - 1])

    def _ranks(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        sure, unsure = (len(each) - torch.searchsorted(each, scores) for each in (self.sure, self.unsure))
        return 1 + sure + unsure, 1 + len(self.sure) + unsure
