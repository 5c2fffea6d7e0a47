"""How candidate scores are measured on held-out rows, and what a comparison finds."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from conformal_torch.auto.regression_inputs import RegressionInputs
from conformal_torch.core.blocks import evenly_spaced, split_off_block
from conformal_torch.core.score import Score

OBJECTIVES = ("mean_log_size", "mean_size")
FEWEST_ROWS = 60
"""With fewer fitting rows, chance would decide a comparison."""

_MOST_ROWS = 6000  # Of more fitting rows, this many are compared on. The winner is fitted on all of them.
_BLOCKS = 3
_COVERAGES = (0.8, 0.85, 0.9, 0.95)  # The level is not known yet, and a mean over several is steadier than any one.


@dataclass
class Choice:
    """The fitted winner of a comparison."""

    name: str
    score: Score
    log_sizes: dict[str, float] = field(default_factory=dict)
    """Each candidate's log size on held-out rows. It is empty if there was no comparison."""
    inputs: RegressionInputs | None = None
    """For regression, what is done to the inputs before `score` sees them."""


def blocks(n: int, enough: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the rows to fit on and the consecutive rows to measure on, from the latest block backwards.

    Each block costs a fit of every candidate, so it stops once `enough` rows have been held out.
    """
    compared = evenly_spaced(torch.arange(n, device="cpu"), _MOST_ROWS)
    for block in reversed(range(_BLOCKS)):
        kept, held_out = split_off_block(len(compared), block, _BLOCKS)
        yield compared[kept], compared[held_out]
        if (enough := enough - len(held_out)) <= 0:
            return


def thresholds(scores: Tensor) -> list[float]:
    """Gives the lowest thresholds that cover a few shares of these rows, so that all candidates cover alike."""
    return scores.sort().values[[math.ceil(share * len(scores)) - 1 for share in _COVERAGES]].tolist()


def log_of_typical_size(log_sizes: Tensor, objective: str) -> float:
    """Gives the mean of `[B]` log sizes, or the log of their mean size."""
    if objective == "mean_size":
        return float(log_sizes.logsumexp(dim=0)) - math.log(len(log_sizes))
    return float(log_sizes.mean())


def smallest(log_sizes: Mapping[str, float]) -> str:
    """Names the candidate of the least size. Of those that differ only by rounding, it is the first and simplest."""
    least = min(log_sizes.values())
    return next(name for name, log_size in log_sizes.items() if log_size <= least + 1e-6)
