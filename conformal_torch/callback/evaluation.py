"""Coverage and size at each level, the same on every rank."""

import copy
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformal_torch.callback.ranks import Ranks
from conformal_torch.callback.scored_rows import Scored
from conformal_torch.callback.settings import Settings
from conformal_torch.callback.step_outputs import Columns, Rows, drawn
from conformal_torch.core.errors import ConformalWarning
from conformal_torch.core.predictor import Predictor
from conformal_torch.metrics.statistics import log_size_statistics, mean_by_bin, median

_HALF_SEED = 3
# Logging inf would make EarlyStopping end the training at once, and Lightning logs in float32.
_LARGEST_LOGGED = 1e30


@dataclass(frozen=True, kw_only=True)
class Sizes(Columns):
    """Of the sampled rows' regions."""

    log_size: Tensor
    exact: Tensor


@dataclass(frozen=True)
class Evaluation:
    """One loader at one level."""

    alpha: float
    predictor: Predictor
    judge: Predictor
    """Whose threshold `rows` were held against: `predictor`, or one calibrated on the other half of its rows."""
    rows: Scored
    covered: Tensor
    sizes: Sizes | None

    def logged(self) -> dict[str, float]:
        """The values to log, all finite."""
        values: dict[str, Any] = {
            "threshold": self.predictor.threshold(self.alpha),
            "coverage": self.covered.mean(),
            "calibration_rows": self.predictor.n_calibration,
        }
        if self.rows.groups is not None:
            number_of: dict[str, int] = {}
            group_of_row = torch.tensor([number_of.setdefault(group, len(number_of)) for group in self.rows.groups])
            values["worst_group_coverage"] = mean_by_bin(self.covered, group_of_row, len(number_of)).min()
        if self.sizes is not None:
            logs = log_size_statistics(self.sizes.log_size)
            values |= {
                "log_size": logs["mean"],
                "median_size": median(self.sizes.log_size.exp()),
                "empty": logs["empty"],
                "cut_short": (~self.sizes.exact).double().mean(),
                "size_rows": len(self.sizes),
            }
        return {key: float(np.clip(float(value), -_LARGEST_LOGGED, _LARGEST_LOGGED)) for key, value in values.items()}


def with_targets(rows: Scored, predictor: Predictor) -> Scored:
    """Without the rows whose target is missing, where the score allows such rows."""
    return rows.take(~rows.scores.isnan()) if predictor.score.drop_missing else rows


def halves(predictor: Predictor, rows: Scored) -> tuple[Predictor, Scored]:
    """A predictor calibrated on a random half of `rows`, and the other half. On its own rows, coverage says nothing."""
    calibrating = drawn(rows.keys, rows.keys, len(rows) // 2, _HALF_SEED)
    half = rows.take(calibrating)
    return copy.copy(predictor).calibrate_scores(half.scores, groups=half.groups), rows.take(~calibrating)


def evaluate(
    predictor: Predictor, judge: Predictor, rows: Scored, sample: Rows | None, settings: Settings, ranks: Ranks
) -> list[Evaluation]:
    """One evaluation a level. Each rank measures the regions of its own `sample`, so only sizes are gathered."""
    evaluations = []
    for alpha in settings.alphas:
        with warnings.catch_warnings():
            if judge is not predictor:  # A half with too few rows says nothing about the real calibration.
                warnings.simplefilter("ignore", ConformalWarning)
            if rows.floors is None:
                covered = judge.covered(rows.scores, alpha=alpha, groups=rows.groups)
            else:
                covered = judge.covered_non_empty(rows.scores, rows.floors, alpha, rows.groups)
        parts = ranks.gather(partial(_sizes, predictor, sample, alpha, settings))
        sizes = Sizes.join(parts).distinct() if parts else None
        evaluations.append(Evaluation(alpha, predictor, judge, rows, covered, sizes))
    return evaluations


def _sizes(predictor: Predictor, sample: Rows | None, alpha: float, settings: Settings) -> Sizes | None:
    if sample is None:
        return None
    size = settings.region(predictor, sample.preds, sample.features, sample.groups, alpha).quick_size()
    return Sizes(keys=sample.keys, log_size=size.log_size.cpu(), exact=size.exact.cpu())
