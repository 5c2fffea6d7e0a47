"""Refuses to calibrate on the rows that a score has learned from."""

import numpy as np
import torch

from conformal_torch.core.copies import SMALLEST_SHARE, SeenRows, digests_of
from conformal_torch.core.inputs import Array

FittedRows = dict[str, SeenRows]
"""Digests of the fitting `rows`, of their `targets` alone, and of the `train_targets`."""

# A stratified split puts equal targets on both sides on purpose, so targets alone prove less.
_SMALLEST_SHARE_OF_TARGETS = 0.5


class ReusedRowsError(ValueError):
    """The calibration rows are, at least in part, rows that the model or the score has learned from."""


def row_digests(preds: Array, target: Array) -> np.ndarray:
    """int64 `[B, 2]`: a digest of each row's outputs with its target, and one of the target alone."""
    of_target = digests_of(target)
    # Coarsely, because another batch size moves a model's outputs in their last digits.
    of_preds = digests_of(preds, salt=1, precision=torch.bfloat16)
    return np.stack([of_preds ^ of_target, of_target], axis=1)


def fitted_rows(preds: Array | None, target: Array, train_target: Array | None) -> FittedRows:
    """Records the arguments of a fit."""
    found = {} if train_target is None else {"train_targets": digests_of(train_target)}
    if preds is None:
        found["targets"] = digests_of(target)
    else:
        found["rows"], found["targets"] = row_digests(preds, target).T
    return {kind: SeenRows.of(digests) for kind, digests in found.items()}


def refuse_fitted_rows(fitted: FittedRows, digests: np.ndarray) -> None:
    """Raises `ReusedRowsError` if the calibration rows with these `row_digests` include copies of the fitted ones."""
    for kind, seen in fitted.items():
        column, least = (0, SMALLEST_SHARE) if kind == "rows" else (1, _SMALLEST_SHARE_OF_TARGETS)
        if seen.copied_share(digests[:, column]) >= least:
            origin = "the training rows" if kind == "train_targets" else "rows that fitted the score"
            raise ReusedRowsError(
                f"the calibration rows include copies of {origin}. Such rows look less strange than new ones, so the "
                "regions would cover too little: fit and calibrate on different rows"
            )
