"""Plots of coverage, sizes, label sets and regression regions.

Each function draws on `ax`, or on a new pyplot figure when there is none, and returns the axes. None changes
matplotlib's settings. To stay off pyplot, as a server should, pass `Figure(layout="constrained").add_subplot()`.
"""

from conformal_torch.plots.coverage import coverage_by_group, coverage_by_level, coverage_over_time
from conformal_torch.plots.labels import label_sets, penalty_matrix
from conformal_torch.plots.regression import regions
from conformal_torch.plots.sizes import size_distribution

__all__ = [
    "coverage_by_group",
    "coverage_by_level",
    "coverage_over_time",
    "label_sets",
    "penalty_matrix",
    "regions",
    "size_distribution",
]
