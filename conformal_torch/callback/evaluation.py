"""Feeds a pass's rows to the evaluation, which is then the same on every rank, and names what is logged of it."""

import copy
import math
import warnings
from dataclasses import dataclass, replace
from functools import partial

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from conformal_torch.callback.ranks import Ranks
from conformal_torch.callback.scored_rows import Scored
from conformal_torch.callback.settings import Settings
from conformal_torch.core.errors import ConformalWarning
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.promise import Outcomes
from conformal_torch.core.rows import RowFields, Rows
from conformal_torch.evaluation.result import Evaluation
from conformal_torch.evaluation.tally import Tally
from conformal_torch.splitting import drawn

_HALF_SEED = 3
# Logging inf would make EarlyStopping end the training at once, and Lightning logs in float32.
_LARGEST_LOGGED = 1e30


@dataclass(frozen=True, kw_only=True)
class _RegionSizes(RowFields):
    log_size: Tensor
    exact: Tensor
    threshold: Tensor


def logged_values(result: Evaluation, predictor: Predictor) -> dict[str, float]:
    """Gives the finite values to log. `result` may be that of a predictor with half the rows of `predictor`."""
    values = {
        "threshold": predictor.threshold(result.alpha),
        "coverage": result.coverage,
        "calibration_rows": predictor.n_calibration,
        "worst_group_coverage": min((group.coverage for group in result.by_group), default=math.nan),
        "log_size": result.size.mean_log,
        "median_size": result.size.median,
        "empty": result.size.empty,
        "cut_short": result.size.estimated,
        "size_rows": float(result.sizes.rows.sum()) or math.nan,
        **{share.name: share.value for share in result.side_shares},
    }
    measured = {key: float(value) for key, value in values.items() if not math.isnan(value)}
    return {key: max(-_LARGEST_LOGGED, min(value, _LARGEST_LOGGED)) for key, value in measured.items()}


def log_evaluations(
    trainer: Trainer,
    evaluations: list[Evaluation],
    predictor: Predictor,
    settings: Settings,
    around: tuple[str, str],
    *,
    sizes_only: bool,
) -> None:
    """Logs each level's values between the two strings `around`. Sizes alone claim nothing, and can be monitored."""
    values = {
        f"{key}{suffix}".join(around): value
        for evaluation in evaluations
        for key, value in logged_values(evaluation, predictor).items()
        for suffix in settings.suffixes(evaluation.alpha)
        if not sizes_only or "size" in key or key in ("empty", "cut_short")
    }
    # All ranks hold the same values. Their maximum is exactly that; their mean need not be.
    trainer.lightning_module.log_dict(values, reduce_fx="max", sync_dist=True, add_dataloader_idx=False)


def with_targets(rows: Scored, predictor: Predictor) -> Scored:
    """Leaves out the rows whose target is missing, where the score allows such rows."""
    return rows.take(~rows.scores.isnan()[..., None].flatten(1).any(dim=1)) if predictor.score.drop_missing else rows


def halves(predictor: Predictor, rows: Scored) -> tuple[Predictor, Scored]:
    """Calibrates a copy on a random half of `rows`, and gives it with the other half, on which coverage tells."""
    calibrating = drawn(rows.keys, rows.keys, len(rows) // 2, _HALF_SEED)
    half = rows.take(calibrating)
    return copy.copy(predictor).calibrate_scores(half.scores, groups=half.groups), rows.take(~calibrating)


def evaluate_levels(
    predictor: Predictor, tested: Predictor, scored: Scored, sample: Rows | None, settings: Settings, ranks: Ranks
) -> list[Evaluation]:
    """Holds the rows against `tested` at each level. Each rank sizes `predictor`'s regions of its own `sample`."""
    results = []
    for alpha in settings.levels(predictor):
        tally, rows = Tally(), scored
        with warnings.catch_warnings():
            if tested is not predictor:  # A half with too few rows says nothing about the real calibration.
                warnings.simplefilter("ignore", ConformalWarning)
                whole, half = (_is_everything(each, scored, alpha) for each in (predictor, tested))
                rows = scored.take(whole | ~half)
            p_values = tested.p_value_of_scores(rows.scores, groups=rows.groups) if tested.covers_by_p_value else None
            outcomes = tested.outcomes(rows.scores, alpha=alpha, groups=rows.groups, lowest=rows.lowest)
            tally.update_side_shares(
                tested.side_shares(rows.scores, alpha=alpha, groups=rows.groups, lowest=rows.lowest)
            )
        if not len(rows):  # The tally needs a row, which here counts for nothing.
            outcomes, rows, p_values = Outcomes(*torch.zeros(2, 1, device="cpu")), replace(rows, groups=None), None
        tally.update(outcomes, rows.groups, p_values)
        if parts := ranks.gather(partial(_sizes, predictor, sample, alpha, settings)):
            sizes = _RegionSizes.join(parts).distinct()
            tally.update_sizes(
                sizes.log_size, sizes.exact, sizes.threshold, Outcomes(*torch.zeros(2, len(sizes), device="cpu"))
            )
        results.append(tally.result(tested, alpha, predictor.output_names or []))
    return results


def _is_everything(predictor: Predictor, rows: Scored, alpha: float) -> Tensor:
    """bool `[B]`: whether a row's group has too few calibration rows for some threshold of the rule."""
    return predictor._thresholds(alpha, rows.groups, len(rows)).isposinf()[..., None].flatten(1).any(dim=1)


def _sizes(predictor: Predictor, sample: Rows | None, alpha: float, settings: Settings) -> _RegionSizes | None:
    if sample is None:
        return None
    region = settings.region(predictor, sample.preds, sample.features, sample.groups, alpha)
    size = region.promise.size(region)
    return _RegionSizes(
        keys=sample.keys, log_size=size.log_size.cpu(), exact=size.exact.cpu(), threshold=region.threshold.cpu()
    )
