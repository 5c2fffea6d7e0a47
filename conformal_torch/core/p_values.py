"""Ranks scores among the calibration scores of their row's group."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.groups import Group
from conformal_torch.core.region import PValues


def rank_among(calibration: dict[Group, Tensor], members: dict[Group, Tensor]) -> PValues:
    """Gives the p-values of a batch, from each group's sorted scores and the rows that are its `members`."""
    # Nothing is worked out before it is asked for, since most regions never give a p-value.
    return partial(_p_values, [calibration.get(group) for group in members], list(members.values()))


def _p_values(calibrations: list[Tensor | None], members: list[Tensor], scores: Tensor, rows: Tensor) -> Tensor:
    # On the CPU, because a GPU divides by multiplying with the reciprocal, which can lift a p-value above α.
    flat = scores.cpu().numpy().ravel()
    if len(members) == 1:
        p_values = _ranked(flat, calibrations[0])
    else:
        group_of_row = np.empty(sum(map(len, members)), np.int64)
        for number, index in enumerate(members):
            group_of_row[index.numpy()] = number
        groups, p_values = group_of_row[rows.cpu().numpy().ravel()], np.empty(len(flat))
        by_group = np.split(groups.argsort(), np.bincount(groups).cumsum())
        for calibration, chosen in zip(calibrations, by_group, strict=False):
            p_values[chosen] = _ranked(flat[chosen], calibration)
    return torch.from_numpy(p_values.reshape(scores.shape)).to(scores.device)


def _ranked(scores: np.ndarray, calibration: Tensor | None) -> np.ndarray:
    known = np.empty(0) if calibration is None else calibration.numpy()
    return np.where(np.isnan(scores), np.nan, (1 + len(known) - known.searchsorted(scores)) / (len(known) + 1))
