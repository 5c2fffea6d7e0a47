"""Ranks scores among the calibration scores of their row's group."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.groups import Group
from conformal_torch.core.region import PValues

_MANY_SCORES, _BINS_PER_ROW = 8, 16  # Both for each calibration row.


def rank_among(calibration: dict[Group, Tensor], members: dict[Group, Tensor]) -> PValues:
    """Gives the p-values of a batch, from each group's sorted scores and the rows that are its `members`."""
    # Nothing is worked out before it is asked for, since most regions never give a p-value.
    return partial(_p_values, [calibration.get(group) for group in members], list(members.values()))


def rank_among_all(calibration: Tensor) -> PValues:
    """Gives the p-values of any rows, from the sorted scores of a calibration without groups."""
    return partial(_p_values, [calibration], [])


def _p_values(calibrations: list[Tensor | None], members: list[Tensor], scores: Tensor, rows: Tensor) -> Tensor:
    # On the CPU, because a GPU divides by multiplying with the reciprocal, which can lift a p-value above α.
    flat = scores.cpu().numpy().ravel()
    if len(calibrations) == 1:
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
    if len(scores) < _MANY_SCORES * len(known) or not len(known) or not 1e-100 < _span(known) < 1e100:
        return _of_ranks(scores, known)
    # Bins keep the order, so all scores in a bin without a calibration score have one rank, and need no search.
    inside = np.bincount(_bins(known, known))
    p_values = np.where(inside, np.nan, (1 + len(known) - inside.cumsum()) / (len(known) + 1))[_bins(scores, known)]
    unsettled = np.flatnonzero(np.isnan(p_values))
    p_values[unsettled] = _of_ranks(scores[unsettled], known)
    return p_values


def _of_ranks(scores: np.ndarray, known: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(scores), np.nan, (1 + len(known) - known.searchsorted(scores)) / (len(known) + 1))


def _span(known: np.ndarray) -> float:
    return float(known[-1]) - float(known[0])


def _bins(scores: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Cuts the range of the `known` scores into equal bins. NaN and what is outside go to the bins at its ends."""
    within = np.fmin(np.fmax(scores, known[0], dtype=np.float64), known[-1])
    return ((within - known[0]) * (_BINS_PER_ROW * len(known) / _span(known))).astype(np.int64)
