"""What the metrics and the callback compute from one value per row. With no rows, a statistic is NaN."""

import math

import torch
from torch import Tensor


def set_size_statistics(log_size: Tensor, exact: Tensor) -> dict[str, Tensor]:
    """The mean and median number of members, and the shares of empty rows and of rows not counted exactly."""
    sizes = torch.where(exact, log_size.exp().round(), log_size.exp())
    return {
        "mean": sizes.mean(),
        "median": median(sizes),
        "empty": (log_size == -math.inf).double().mean(),
        "cut_short": (~exact).double().mean(),
    }


def log_size_statistics(log_size: Tensor) -> dict[str, Tensor]:
    """The mean and median log size, and the share of empty rows, which the mean leaves out: one would make it −inf."""
    empty = log_size == -math.inf
    return {
        "mean": (log_size if empty.all() else log_size[~empty]).mean(),
        "median": median(log_size),
        "empty": empty.double().mean(),
    }


def median(values: Tensor) -> Tensor:
    """The mean of the middle values. `torch.median` takes the lower one, and `torch.quantile` has a size limit."""
    return values.sort().values[(len(values) - 1) // 2 : len(values) // 2 + 1].mean()


def mean_by_bin(values: Tensor, bin_of_row: Tensor, bins: int) -> Tensor:
    """float64 `[bins]`."""
    totals = torch.zeros(bins, dtype=torch.float64).index_add(0, bin_of_row, values.double())
    return totals / bin_of_row.bincount(minlength=bins)


def size_bins(log_size: Tensor, bins: int) -> Tensor:
    """Each row's quantile bin, smallest regions first. Equal sizes share a bin, so the order of rows plays no part."""
    smaller = torch.searchsorted(log_size.sort().values, log_size.contiguous())
    return smaller * bins // max(len(log_size), 1)
