"""Lets each common label's log odds depend on the logits of all the common labels, as far as the rows support that."""

from typing import NamedTuple

import numpy as np

MAX_STACKED = 96
_PRECISIONS = 100 * 2.0 ** np.arange(11)  # The penalty is one of these, for weights on standardised logits.


class Stack(NamedTuple):
    """A linear correction, which gives `labels[j]` the log odds `offsets[j]` + `weights[j]` · the labels' logits."""

    labels: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray


NO_STACK = Stack(np.empty(0, np.int32), np.empty((0, 0)), np.empty(0))


def fit_stack(labels: np.ndarray, logits: np.ndarray, errors: np.ndarray, spreads: np.ndarray) -> Stack:
    """Takes one Newton step of a ridge logistic regression for each label. AIC chooses the penalty.

    `errors` and `spreads` are the loss's first and second derivatives by each log odds. All three are `[rows, labels]`.
    """
    scales = logits.std(axis=0, dtype=np.float64) + 0.1
    centres, gradients, hessians = [], [], []
    for error, spread in zip(errors.T, spreads.T, strict=True):
        rows = np.flatnonzero((error != 0) | (spread > 0))
        centres.append(spread[rows] @ logits[rows] / (spread.sum() + 1e-9))
        design = (logits[rows] - centres[-1]) / scales
        gradients.append(error[rows] @ design)
        hessians.append(design.T @ (design * spread[rows, None]))
    curvatures, directions = np.linalg.eigh(np.stack(hessians))
    slopes = np.einsum("jk,jkd->jd", np.stack(gradients), directions)

    def gain(precision: float) -> float:
        steps = slopes / (curvatures + precision)
        return float((slopes * steps - curvatures * steps**2 / 2 - curvatures / (curvatures + precision)).sum())

    steps = -slopes / (curvatures + max(_PRECISIONS, key=gain))
    weights = np.einsum("jkd,jd->jk", directions, steps) / scales
    return Stack(labels, weights, -(weights * np.stack(centres)).sum(axis=1))
