"""Ranks scores among the calibration scores of their row's group."""

import math
from functools import partial

import torch
from torch import Tensor

from conformal_torch.core.groups import Group
from conformal_torch.core.region import PValues


def rank_among(calibration: dict[Group, Tensor], members: dict[Group, Tensor]) -> PValues:
    """Gives the p-values of a batch, from each group's sorted scores and the rows that are its `members`."""
    unseen = torch.empty(0, dtype=torch.float64)
    group_of_row = torch.empty(sum(map(len, members.values())), dtype=torch.int64)
    for number, index in enumerate(members.values()):
        group_of_row[index] = number
    return partial(_p_values, [calibration.get(group, unseen) for group in members], group_of_row)


def _p_values(sorted_scores: list[Tensor], group_of_row: Tensor, scores: Tensor, rows: Tensor) -> Tensor:
    # On the CPU, because a GPU divides by multiplying with the reciprocal, which can lift a p-value above α.
    flat, groups = scores.cpu().reshape(-1), group_of_row[rows.cpu().reshape(-1)]
    p_values = torch.empty_like(flat)
    by_group = groups.argsort().split(groups.bincount(minlength=len(sorted_scores)).tolist()) if len(flat) else ()
    for calibration, index in zip(sorted_scores, by_group, strict=False):
        n = len(calibration)
        p_values[index] = (1 + n - torch.searchsorted(calibration, flat[index])).double() / (n + 1)
    return p_values.masked_fill(flat.isnan(), math.nan).reshape(scores.shape).to(scores.device)
