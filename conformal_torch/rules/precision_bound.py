"""Which labels can be asserted at an error limit, when the labels of one row may be right or wrong together.

Each row is one trial. A bet multiplies its stake by 1 + λ (α · asserted − wrong) for each row. If more than α of the
asserted labels are wrong, the stake is expected to shrink, so by Markov's inequality it grows to 1 / δ with a chance of
at most δ. No factor may be negative, which is why the number of labels that a row asserts has a cap.
With a cap of one, the sharper binomial tests of selective prediction apply.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from conformal_torch.rules import selective_bound
from conformal_torch.rules.fixed_sequence import passed_runs

MOST_ASSERTED = 32
"""The most labels that one row can assert."""

_LOG_ODDS = np.arange(36 * 64, -4 * 64 - 1, -1) / 64
_CUTOFFS = 1 / (1 + np.exp(-_LOG_ODDS))  # Fixed before any row is seen, strictest first.
_LARGEST_LOSS = 0.9
# The boldness of each bet, with its share of the risk. The timid one allows a higher cap.
_BETS, _SHARE_OF_ONE_LABEL = {1.0: 0.6, 0.25: 0.1}, 0.3
# Where testing starts, in log odds above 1 − α, with each start's share of the risk. The evidence peaks at 0 if the
# probabilities are right. The other starts are for if they are not.
_STARTS = {16: 0.04, 6: 0.04, 2: 0.1, 0: 0.75, -2: 0.07}


class Assertion(NamedTuple):
    """A row asserts its `cap` likeliest labels, as far as their probabilities are above `cutoff`."""

    cutoff: float
    cap: int


def assertion(probability: np.ndarray, wrong: np.ndarray, alpha: float, risk: float) -> Assertion:
    """Gives the rule that asserts most labels, among those whose error is at most `alpha` but for a chance of `risk`.

    Both arrays are `[n, MOST_ASSERTED]`, with each row's likeliest labels in falling order.
    """
    joins_at = np.searchsorted(-_CUTOFFS, -probability, side="right")  # The first cutoff that each label is above.
    gains = np.cumsum(alpha - wrong, axis=1)
    cutoff = _one_label_cutoff(probability[:, 0], wrong[:, 0], alpha, _SHARE_OF_ONE_LABEL * risk)
    found, most = Assertion(cutoff, int(cutoff < math.inf)), int((probability[:, 0] > cutoff).sum())
    for boldness, share in _BETS.items():
        bet, cap = _bet(len(probability), alpha, risk, boldness)
        steps = np.diff(np.log1p(bet * gains[:, :cap]), axis=1, prepend=0)
        log_stakes = np.bincount(joins_at[:, :cap].ravel(), steps.ravel(), len(_CUTOFFS) + 1)[:-1].cumsum()
        for _, last in passed_runs(np.exp(-log_stakes.clip(min=0)), _starts(alpha, share * risk))[-1:]:
            if (asserted := int((joins_at[:, :cap] <= last).sum())) > most:
                found, most = Assertion(float(_CUTOFFS[last]), cap), asserted
    return found


def flawless_rows_needed(alpha: float, risk: float) -> int:
    """Gives a number of rows that, with one true label each, show an error below `alpha`."""
    return selective_bound.flawless_rows_needed(alpha, _SHARE_OF_ONE_LABEL * risk)


def _one_label_cutoff(probability: np.ndarray, wrong: np.ndarray, alpha: float, risk: float) -> float:
    order = np.lexsort((~wrong, -probability))
    ranked = (torch.from_numpy(each[order].astype(np.float64)) for each in (probability, wrong))
    # A label with no probability at all is never asserted.
    return max(selective_bound.acceptance_cutoff(next(ranked), next(ranked), alpha, risk), 0.0)


def _bet(n: int, alpha: float, risk: float, boldness: float) -> tuple[float, int]:
    """Gives λ and the cap. A boldness of 1 is best where each row asserts one label."""
    largest = _LARGEST_LOSS / (1 - alpha)
    bet = min(largest, boldness * math.sqrt(-2 * math.log(risk) / (n * alpha * (1 - alpha))))
    return bet, min(MOST_ASSERTED, int(largest / bet))


def _starts(alpha: float, risk: float) -> dict[int, float]:
    """Gives the places among the cutoffs at which testing starts, with their shares of `risk`."""
    peak, starts = math.log((1 - alpha) / alpha), dict[int, float]()
    for above, share in _STARTS.items():
        place = int(np.abs(_LOG_ODDS - peak - above).argmin())
        starts[place] = starts.get(place, 0) + share * risk
    return starts
