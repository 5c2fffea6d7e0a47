"""Statistics of the sizes of regions."""

import math
from dataclasses import dataclass
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class SizeSummary:
    """How large the regions are. With no rows, every number is NaN."""

    unit: str
    mean: float
    median: float
    """The mean of the middle sizes."""
    percentile_90: float
    log_mean: float
    """A size may be too large or too small for a float. Its natural log is inf only where regions are unbounded."""
    log_median: float
    """The mean of the middle log sizes."""
    log_percentile_90: float
    mean_log: float
    """The mean log size of the regions that are not empty, because one empty region would make it −inf."""
    empty: float
    """The share of rows with an empty region."""
    whole_space: float
    """The share of rows that got the whole space, for lack of calibration rows."""
    estimated: float
    """The share of rows whose size is an estimate or a bound."""

    @property
    def median_text(self) -> str:
        """The median, to three digits."""
        return size_text(math.log(self.median) if 0 < self.median < math.inf else self.log_median)


class SizeDistribution(NamedTuple):
    """Log sizes in ascending order, whether each is exact, and the number of rows that have it."""

    log_size: Tensor
    exact: Tensor
    rows: Tensor

    @classmethod
    def of_rows(cls, log_size: Tensor, exact: Tensor) -> "SizeDistribution":
        """Makes the distribution from one size for each row."""
        log_size, order = log_size.sort()
        return cls(log_size, exact[order], torch.ones_like(log_size))

    def summary(self, unit: str, whole_space: float = 0) -> SizeSummary:
        """Computes the statistics. `whole_space` is the number of rows that got everything."""
        logs, rows, total = self.log_size, self.rows, float(self.rows.sum())
        if not total:
            return SizeSummary(unit, *[math.nan] * 10)
        sizes = logs.exp() if unit == "volume" else logs.exp().round()
        ranks = rows.new_tensor([(total + 1) // 2, total // 2 + 1, math.ceil(total * 9 / 10)])
        *middle, high = torch.searchsorted(rows.cumsum(0), ranks).tolist()
        filled = logs > -math.inf
        return SizeSummary(
            unit=unit,
            mean=float((sizes * rows).sum()) / total,
            median=float(sizes[middle].mean()),
            percentile_90=float(sizes[high]),
            log_mean=float((logs + rows.log()).logsumexp(0)) - math.log(total),
            log_median=float(logs[middle].mean()),
            log_percentile_90=float(logs[high]),
            mean_log=float((logs * rows)[filled].sum() / rows[filled].sum()) if filled.any() else -math.inf,
            empty=float(rows[~filled].sum()) / total,
            whole_space=whole_space / total,
            estimated=float(rows[~self.exact].sum()) / total,
        )

    def bands(self, count: int) -> Tensor:
        """Gives each size its quantile band, from 0. Equal sizes share a band, so the order of rows plays no part."""
        rows_before = (self.rows.cumsum(0) - self.rows).long()
        smaller = rows_before[torch.searchsorted(self.log_size, self.log_size)]
        return smaller * count // max(int(self.rows.sum()), 1)


def size_text(log_size: float) -> str:
    """Words a count or a volume, to three digits.

    >>> [size_text(log) for log in (-math.inf, math.log(1234), 1000, -1000, math.inf)]
    ['0', '1,230', '1.97e+434', '5.08e-435', 'unbounded']
    """
    if log_size == math.inf:
        return "unbounded"
    size = Context(prec=3, Emin=MIN_EMIN, Emax=MAX_EMAX).exp(Decimal(log_size))
    if not -300 < size.adjusted() < 300:
        return f"{size:e}"
    return f"{size:,.0f}" if 100 <= size < 1e6 else f"{float(size):g}"
