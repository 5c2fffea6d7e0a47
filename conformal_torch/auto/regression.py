"""Chooses among ellipsoids and boxes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from torch import Tensor

from conformal_torch.auto.comparison import FEWEST_ROWS, Choice, blocks, log_of_typical_size, smallest, thresholds
from conformal_torch.auto.regression_inputs import RegressionInputs, feature_means
from conformal_torch.core.blocks import evenly_spaced
from conformal_torch.core.inputs import Array
from conformal_torch.core.score import Score
from conformal_torch.regression.checks import FittingRows, fitting_rows
from conformal_torch.regression.copula_score import CopulaScore
from conformal_torch.regression.ellipsoid_score import MOST_TARGETS, EllipsoidScore
from conformal_torch.regression.learned_covariance import LearnedCovariance
from conformal_torch.regression.spread import robust_scales
from conformal_torch.regression.wild_rows import without_wild_rows

_TRIAL_STEPS, _FINAL_STEPS = 100, 1000  # A short training already shows what there is to learn.
_ENOUGH_HELD_OUT, _FEWEST_LATEST = 2000, 20
_MOST_LEARNED_TARGETS = 128  # Beyond this, a covariance for each row takes over 128 KiB.
_MOST_MEASURED_VALUES = 1 << 22  # A row's ellipsoid takes m² of them.
# Moving the centres gains this much log width by chance, and a bias may not last. Less leaves them where they are.
_LEAST_GAIN_OF_MOVING = 0.02
# A box that is this much wider than the ellipsoid ignores correlations which no network makes up for.
_HOPELESS_BOX = math.log(1.25)


def choose_regression(
    preds: Array | None, target: Array, features: Array | None, objective: str, seed: int, **settings: Any
) -> Choice:
    """Compares the candidates on consecutive blocks of the rows, and fits the best one, with `settings`, on all."""
    inputs = RegressionInputs(None if features is None else feature_means(features))
    filled = inputs(preds, features)["features"]
    rows = fitting_rows(preds, target, filled, needs_features=True, drop_missing=settings["drop_missing"])
    candidates = _candidates(rows.preds.shape[1], objective, seed)
    name = next(iter(candidates))
    widths: dict[str, float] = {}
    score = candidates[name](0, **settings).fit(preds=preds, target=target)  # This refuses bad rows at once.
    if len(rows.preds) >= FEWEST_ROWS:
        rows = without_wild_rows(rows)
        lasts = _bias_lasts(rows)
        widths, recentre = _compare(candidates, partial(_log_width, rows, objective, features is not None), lasts)
        name, inputs.bias = _winner(widths), _bias(rows) if recentre else None
        score = candidates[name](_FINAL_STEPS, **settings).fit(target=target, **inputs(preds, filled))
    return Choice(name, score, widths, inputs if score.needs_features else replace(inputs, feature_means=None))


def _candidates(m: int, objective: str, seed: int) -> dict[str, Callable[..., Score]]:
    """Gives what makes each candidate from its number of training steps and other settings. The simplest is first."""

    def learned(shift: bool, steps: int, **settings: Any) -> Score:
        covariance = LearnedCovariance(shift=shift, max_steps=steps, seed=seed)
        return EllipsoidScore(covariance, density=objective == "mean_size", **settings)

    candidates: dict[str, Callable[..., Score]] = {}
    if m <= MOST_TARGETS:
        candidates["ellipsoid"] = lambda _, **settings: EllipsoidScore(**settings)
    candidates["box"] = lambda _, **settings: CopulaScore(**settings)
    candidates["normalized-box"] = lambda steps, **settings: CopulaScore(True, max_steps=steps, seed=seed, **settings)
    if m <= _MOST_LEARNED_TARGETS:
        candidates |= {"learned-ellipsoid": partial(learned, False), "shifted-ellipsoid": partial(learned, True)}
    return candidates


def _compare(
    candidates: dict[str, Callable[..., Score]], measure: Callable[[Score, bool], float], bias_lasts: bool
) -> tuple[dict[str, float], bool]:
    """Gives each candidate's log width, and whether a constant bias is corrected, which the first one decides."""
    (first, make), *others = candidates.items()
    plain, recentred = (measure(make(0), recentre) for recentre in (False, True))
    recentre = recentred + _LEAST_GAIN_OF_MOVING < plain
    if recentre and not bias_lasts:  # A shifted ellipsoid would learn the same bias.
        recentre, others = False, [each for each in others if each[0] != "shifted-ellipsoid"]
    widths = {first: recentred if recentre else plain}
    for name, make in others:
        if name != "normalized-box" or widths["box"] <= widths[first] + _HOPELESS_BOX:
            widths[name] = measure(make(_TRIAL_STEPS), recentre)
    return widths, recentre


def _winner(widths: dict[str, float]) -> str:
    return smallest({name: log + _LEAST_GAIN_OF_MOVING * (name == "shifted-ellipsoid") for name, log in widths.items()})


def _bias(rows: FittingRows) -> Tensor:
    # Not medians: where one target is the sum of others, they would move the centre out of the ellipsoid's plane.
    return rows.residuals.mean(dim=0)


def _bias_lasts(rows: FittingRows) -> bool:
    """Says whether the latest rows' errors are nearer to the bias of all rows than to none."""
    bias, latest = _bias(rows), rows.residuals[-max(_FEWEST_LATEST, len(rows.preds) // 20) :].mean(dim=0)
    return bool(((latest - bias / 2) * bias / robust_scales(rows) ** 2).sum() > 0)


def _log_width(rows: FittingRows, objective: str, has_features: bool, score: Score, recentre: bool) -> float:
    """Fits `score` without each block in turn, and gives its regions' log volume on the blocks, for each target."""
    (n, m), logs = rows.preds.shape, []
    measured = max(100, _MOST_MEASURED_VALUES // m**2)

    def given(some: FittingRows, bias: Tensor | float) -> dict[str, Any]:
        return {"preds": some.preds + bias, "features": some.features if has_features else some.preds + bias}

    for block in blocks(n, _ENOUGH_HELD_OUT):
        kept, held_out = (rows.take(part.to(rows.preds.device)) for part in block)
        bias = _bias(kept) if recentre else 0.0
        score.fit(target=kept.preds + kept.residuals, **given(kept, bias))
        scores = score.score(target=held_out.preds + held_out.residuals, **given(held_out, bias))
        some = {name: evenly_spaced(values, measured) for name, values in given(held_out, bias).items()}
        regions = (score.region(threshold=threshold, **some) for threshold in thresholds(scores))
        logs += [log_of_typical_size(region.log_size(), objective) for region in regions]
    if not all(log < math.inf for log in logs):
        return math.inf
    return fmean(logs) / m
