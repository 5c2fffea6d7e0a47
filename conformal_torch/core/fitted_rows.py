"""Refuses to calibrate on the rows that a score has learned from."""

import numpy as np
import torch

from conformal_torch.core.copies import SMALLEST_SHARE, SeenRows, digests_of, grid_digests, grid_steps, telling_numbers
from conformal_torch.core.inputs import Array, as_tensor

FittedRows = dict[str, SeenRows]
"""Digests of the fitting `rows`, of their `targets` alone, of their `rounded` values, and of the `train_targets`."""

SHARE_OF_TARGETS = 0.5
"""The share that counts where only targets are equal. A stratified split puts such on both sides on purpose."""

# Each kind's column of `row_digests`, and the share that counts. Taking every second row of a sorted table puts similar
# rows on both sides, so rounded ones prove less too.
_KINDS = {
    "train_targets": (1, SHARE_OF_TARGETS),
    "rows": (0, SMALLEST_SHARE),
    "targets": (1, SHARE_OF_TARGETS),
    "rounded": (2, 0.3),
}
_CELLS_FOR_A_ROW = 50
_MOST_COLUMNS = 8


class ReusedRowsError(ValueError):
    """The calibration rows are, at least in part, rows that the score or the model has learned from."""


class TrainingRowsError(ReusedRowsError):
    """The model itself has learned from them, so fitting the score again would not help."""


def row_digests(preds: Array, target: Array, task: str, fitted: FittedRows | None) -> np.ndarray:
    """int64 `[B, 3]`: digests of each row, of its target alone, and of its cell in the grid of the fit."""
    of_target = digests_of(target)
    # Coarsely, because another batch size moves a model's outputs in their last digits.
    of_rows = digests_of(preds, salt=1, precision=torch.bfloat16) ^ of_target
    steps = fitted["rounded"].steps if fitted and "rounded" in fitted else None
    return np.stack(
        [of_rows, of_target, grid_digests(_numbers(preds, target, task), steps) if steps else of_rows], axis=1
    )


def fitted_rows(preds: Array | None, target: Array, train_target: Array | None, task: str) -> FittedRows:
    """Records the arguments of a fit."""
    targets = digests_of(target)
    found = {} if train_target is None else {"train_targets": SeenRows.of(digests_of(train_target))}
    if preds is None or as_tensor(preds, "preds").shape[:1] != (len(targets),):  # A score may ignore `preds`.
        return found | {"targets": SeenRows.of(targets)}
    found["rows"], found["targets"], _ = map(SeenRows.of, row_digests(preds, target, task, None).T)
    if (numbers := _numbers(preds, target, task)).size:
        steps = grid_steps(numbers, (_CELLS_FOR_A_ROW * len(numbers)) ** (1 / numbers.shape[1]) / 2)
        found["rounded"] = SeenRows.of(grid_digests(numbers, steps), steps)
    return found


def refuse_arrays(fitted: FittedRows | None, preds: Array, target: Array, task: str) -> None:
    """Calls `refuse_fitted_rows` for whole arrays. Where their shapes are wrong, the score words the error."""
    shape = target.shape if hasattr(target, "tocoo") else as_tensor(target, "target").shape
    if not fitted or not shape or as_tensor(preds, "preds").shape[:1] != shape[:1]:
        return
    digests = row_digests(preds, target, task, fitted)
    # A list of all label combinations holds any training row, and is no copy.
    if task != "labels" or len(shape) != 2 or not shape[0] == len(np.unique(digests[:, 1])) == 2 ** min(shape[1], 63):
        refuse_fitted_rows(fitted, digests)


def refuse_fitted_rows(fitted: FittedRows, digests: np.ndarray) -> None:
    """Raises `ReusedRowsError` if the calibration rows with these `row_digests` include copies of the fitted ones."""
    for kind, (column, least) in _KINDS.items():
        if kind in fitted and fitted[kind].copied_share(digests[:, column]) >= least:
            trained = kind == "train_targets"
            origin = "the training rows" if trained else "rows that fitted the score"
            raise (TrainingRowsError if trained else ReusedRowsError)(
                f"the calibration rows include copies of {origin}. Such rows look less strange than new ones, so the "
                "regions would cover too little: fit and calibrate on different rows"
            )


def _numbers(preds: Array, target: Array, task: str) -> np.ndarray:
    def table(values: Array) -> np.ndarray:
        first = as_tensor(values, "preds")[..., None].flatten(1)[:, :_MOST_COLUMNS]
        return np.empty((len(first), 0)) if first.is_meta else first.double().cpu().numpy()

    return telling_numbers(table(preds), table(target) if task == "regression" else None)
