"""Says why rows cannot give the guarantee, as early as that can be known."""

from typing import Any

import torch
from pytorch_lightning import Trainer

from conformal_torch.callback.lightning_internals import running_loaders
from conformal_torch.callback.reader import dropped_rows, reweights_rows
from conformal_torch.callback.roles import Roles
from conformal_torch.callback.settings import Settings
from conformal_torch.callback.shared_rows import shared_with_other_roles
from conformal_torch.callback.step_outputs import RowShapes, read_step, step_dict
from conformal_torch.core.inputs import refuse_rounded
from conformal_torch.core.rows import Rows
from conformal_torch.core.score import Score
from conformal_torch.labelsets.checks import checked_labels

_MOST_DEBUGGING_STEPS = 100


def is_debugging(trainer: Any) -> bool:
    """Says whether this is a trial run, which goes on without a calibration where another would stop."""
    limited = any(
        not isinstance(each, float) or each < 1 for each in (trainer.limit_train_batches, trainer.limit_val_batches)
    )
    short = limited or trainer.overfit_batches or 0 < trainer.max_steps <= _MOST_DEBUGGING_STEPS
    return bool(trainer.fast_dev_run or (trainer.state.fn == "fit" and short))


def loader_fault(trainer: Trainer, roles: Roles) -> str | None:
    """Words what the loaders themselves show to be wrong."""
    if cause := dropped_rows(running_loaders(trainer)[roles.calibration]):
        return first_rows_only(f"in validation loader {roles.calibration}, {cause}")
    if reweights_rows(running_loaders(trainer)[roles.calibration]):
        return (
            f"validation loader {roles.calibration} draws some rows more often than others, so they are unlike the "
            "rows to come: calibrate without a WeightedRandomSampler"
        )
    return shared_with_other_roles(trainer, roles)


def first_rows_only(cause: str) -> str:
    """Words the fault of calibrating on the beginning of a loader."""
    return (
        f"not all calibration rows are used: {cause}. The first rows of a sorted data set are unlike the others, so "
        "regions could cover far too little. Use all rows, or give that loader shuffle=True"
    )


def rounding_fault(trainer: Trainer, score: Score, rows: Rows) -> str | None:
    """Words the fault if a regressor's targets were rounded to 16 bits."""
    dtype = {"bf16-true": torch.bfloat16, "16-true": torch.float16}.get(str(trainer.precision), rows.target.dtype)
    try:
        if score.task == "regression" and rows.target.is_floating_point():
            refuse_rounded(dtype)
    except ValueError as error:
        return str(error)
    return None


def check_early(trainer: Trainer, settings: Settings, outputs: Any, batch: Any, loader: int, shapes: RowShapes) -> None:
    """Raises in the sanity check for what would otherwise fail after the first epoch."""
    try:
        rows = read_step(shapes.restored(step_dict(outputs, batch, settings.extract)), "validation_step", torch.arange)
        _check_trial_batch(settings.rule.score, rows)
        if not is_debugging(trainer) and (fault := rounding_fault(trainer, settings.rule.score, rows)):
            raise ValueError(fault)
    except ValueError as error:
        raise ValueError(f"in validation loader {loader}: {error}") from None


def _check_trial_batch(score: Score, rows: Rows) -> None:
    """Raises for a batch of the sanity check that the score could not take later."""
    if score.needs_features and rows.features is None:
        raise ValueError(f'{score!r} adapts to each row: add "features" to the dict that validation_step returns')
    if score.task == "regression":
        if score.inputs != "quantiles" and rows.preds.numel() != rows.target.numel():
            raise ValueError(f"target has shape {tuple(rows.target.shape)}, but preds has {tuple(rows.preds.shape)}")
    elif rows.preds.ndim == rows.target.ndim == 2 and len(rows):
        checked_labels(rows.target, *rows.preds.shape, drop_missing=score.drop_missing)
