"""Each target's distribution of absolute residuals, which puts all targets on one scale."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from conformal_torch.regression.checks import FittingRows
from conformal_torch.regression.learned_state import LearnedState
from conformal_torch.regression.spread import robust_scales

_MOST_KNOTS = 2048


@dataclass(eq=False)
class Marginals(LearnedState, kind="marginals"):
    """An increasing, piecewise linear map for each target, from a residual's size to its level.

    The level of the k-th smallest of n sizes is k / (n + 1). Beyond the largest, the level grows in proportion to the
    size and passes 1. A distribution function would stop at 1, and a threshold of 1 would give an infinite box.
    """

    knots: Tensor
    """`[m, k]` sizes: rising from 0, and equal where residuals are tied."""
    levels: Tensor
    """`[k]`: the knots' levels, the same for all targets."""

    @classmethod
    def unchanged(cls, m: int) -> Self:
        """Makes the map under which a size is its own level."""
        ends = torch.tensor([0.0, 1.0], dtype=torch.float64, device="cpu")
        return cls(ends.repeat(m, 1), ends)

    @classmethod
    def of_rows(cls, rows: FittingRows, difficulty: Tensor) -> Self:
        """Learns from the absolute residuals of `rows`, divided by their `difficulty`."""
        absolute, scales = rows.residuals.abs(), robust_scales(rows)
        # A target that is predicted without error has only its stand-in scale to give its interval a width.
        smallest = scales.where(absolute.amax(dim=0) < scales / 2, 1e-9 * scales)
        sizes = absolute / difficulty
        n = len(sizes)
        ranks = _kept_ranks(n)
        levels = (torch.cat([ranks.new_zeros(1), ranks]).double() / (n + 1)).to(sizes.device)
        knots = torch.nn.functional.pad(sizes.T.sort(dim=1).values[:, ranks.to(sizes.device) - 1], (1, 0))
        return cls(torch.maximum(knots, smallest[:, None] * levels).contiguous(), levels)

    def level(self, sizes: Tensor) -> Tensor:
        """Gives the level of each of `[..., m]` sizes. Tied residuals get the lowest of their levels."""
        knots, levels = self.knots, self.levels
        flat = sizes.reshape(-1, knots.shape[0]).T.contiguous()
        above = torch.searchsorted(knots, flat).clamp_(1, knots.shape[1] - 1)
        below = above - 1
        ends = knots.gather(1, below), knots.gather(1, above), levels.take(below), levels.take(above)
        return _interpolate(flat, *ends).T.reshape(sizes.shape)

    def within(self, sizes: Tensor, level: Tensor) -> Tensor:
        """Tests `self.level(sizes) <= level` for `[B, K, m]` sizes and `[B]` levels, but with one search a row."""
        low, high, size_low, size_high = (end[:, None] for end in self._segment(level))
        level = level[:, None, None]
        below_segment = sizes <= size_low.masked_fill(level < 0, -1.0)
        return below_segment | (_interpolate(sizes, size_low, size_high, low, high) <= level)

    def size(self, level: Tensor) -> Tensor:
        """`[B, m]`: up to rounding, the largest size of each target whose level is at most `level` `[B]`, or else 0."""
        return _interpolate(level.clamp(min=0)[:, None], *self._segment(level))

    def _segment(self, level: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Finds the levels `[B, 1]` and the sizes `[B, m]` of the knots on either side of each level."""
        above = torch.searchsorted(self.levels, level.contiguous(), right=True).clamp_(1, len(self.levels) - 1)
        below, levels, knots = above - 1, self.levels.unsqueeze(1), self.knots.T
        return levels[below], levels[above], knots[below], knots[above]


def _kept_ranks(n: int) -> Tensor:
    """Gives all ranks from 1, or of many rows a selection that is densest at the top, where thresholds fall."""
    if n <= _MOST_KNOTS:
        return torch.arange(1, n + 1, device="cpu")
    from_top = n ** torch.linspace(0, 1, _MOST_KNOTS, dtype=torch.float64, device="cpu")
    return (n + 1 - from_top.round().long()).unique()


def _interpolate(x: Tensor, x0: Tensor, x1: Tensor, y0: Tensor, y1: Tensor) -> Tensor:
    """Interpolates from (x0, y0) to (x1, y1), and beyond x1 on the line through the origin."""
    # Not `lerp`: whether it fuses its multiply and add depends on an element's place in the batch.
    within = torch.minimum(y0 + (x - x0) / (x1 - x0) * (y1 - y0), y1)
    return torch.where(x < x1, within, x / x1 * y1)
