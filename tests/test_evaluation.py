"""The verdict over time, and whether the model is useful."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import conformal_torch as ct
from conformal_torch.core.promise import Outcomes
from conformal_torch.evaluation import timeline
from conformal_torch.evaluation.verdict import verdict_of
from tests.methods import METHODS, label_rows
from tests.rules.test_drift import autoregression

SCORE = ct.EllipsoidScore().fit(preds=np.zeros((50, 1)), target=np.linspace(-2, 2, 50)[:, None])


def evaluated(calibration, errors, **options):
    """The model explains most of the target, so only the errors decide the verdict."""
    preds = 20 * np.cos(np.arange(len(errors)))[:, None]
    predictor = ct.ConformalPredictor(SCORE).calibrate(np.zeros_like(calibration), calibration)
    return ct.evaluate(predictor, preds, preds + errors, **options)


def noise(rows, seed):
    return np.random.default_rng(seed).normal(size=(rows, 1))


def test_steady_dependent_errors_show_no_shift_and_get_ranges_that_hold():
    results = [evaluated(*np.split(autoregression(2000, 0.9, seed), 2)) for seed in range(40)]
    assert sum(each.broken for each in results) <= 1 and sum(bool(each.drift.alarm_row) for each in results) <= 1
    assert sum(each.expected[0] <= each.coverage <= each.expected[1] for each in results) >= 36
    assert min(each.dependence for each in results) > 2


def test_independent_rows_keep_the_exact_range():
    result = evaluated(noise(999, 0), noise(1000, 1))
    assert result.dependence == 1 and result.expected == result.predictor.promise.chance(1000, 999, 0.1)[1:]
    assert verdict_of(result) == "holds" and not result.broken


def test_a_bad_period_is_found_inside_a_good_average(tmp_path):
    errors = 0.8 * noise(3000, 1)
    errors[1200:1500] *= 2.8
    result = evaluated(noise(1000, 0), errors)
    assert result.coverage > 0.89 and not result.below_level and result.broken and verdict_of(result) == "period"
    assert (result.bad_period.first, result.bad_period.last) == pytest.approx((1201, 1500), abs=30)
    assert min(result.by_period, key=lambda each: each.coverage).first in (1201, 1351)
    assert not evaluated(noise(1000, 0), np.random.default_rng(0).permutation(errors)).bad_period


def test_the_whole_curve_decides_where_one_level_cannot():
    grid = (np.arange(1000) + 0.5) / 1000
    calibration, later = (np.random.default_rng(0).permutation(each)[:, None] for each in (grid, grid ** (1 / 1.3)))
    result = evaluated(calibration, later)
    assert result.coverage > result.predictor.promise.chance(1000, 1000, 0.1).alarm
    assert result.below_level and "levels are below their range" in result.warnings[0]


def test_a_timeline_does_not_depend_on_the_batches_or_their_order(monkeypatch):
    monkeypatch.setattr(timeline, "_MOST_BLOCKS", 64)
    random, whole, merged = np.random.default_rng(0), timeline.Timeline(), timeline.Timeline()
    times, covered = random.normal(size=900) * 1e6, torch.from_numpy(random.random(900) < 0.9)
    whole.update(times, Outcomes.of(covered))
    for rows in np.array_split(random.permutation(900), 7):
        (part := timeline.Timeline()).update(times[rows], Outcomes.of(covered[rows]))
        merged.merge(timeline.Timeline.from_json(part.to_json()))
    assert np.array_equal(whole.blocks, merged.blocks) and 32 <= len(whole.blocks) <= 64


def test_a_replay_gives_what_updating_does_and_leaves_the_predictor_alone():
    calibration, errors = noise(300, 0), 2 * noise(200, 1)
    result = evaluated(calibration, errors, replay_delay=7, alpha=0.2)
    online, regions = ct.OnlinePredictor(SCORE, 0.2).calibrate(0 * calibration, calibration), []
    for row in range(200):
        regions.append(online.predict([[0.0]]))
        if row >= 7:
            online.update(regions[row - 7], errors[row - 7 : row - 6])
    expected = np.mean([bool(region.contains(error[None])) for region, error in zip(regions, errors, strict=True)])
    assert result.replay.coverage == pytest.approx(expected) and expected > result.coverage + 0.1
    assert result.predictor.alpha == 0.1


def test_usefulness_agrees_with_counting_by_hand():
    rows, score = label_rows(1500, 3), ct.InteractionScore(mu=torch.zeros(5, 5))
    preds = rows.preds + 0.01  # No ties.
    predictor = ct.ConformalPredictor(score).calibrate(label_rows(300, 2).preds, label_rows(300, 2).target)
    result = ct.evaluate(predictor, preds, rows.target)
    found, right = result.usefulness, ((preds > 0) == rows.target).all(dim=1).double()
    assert found.best_guess_right == pytest.approx(float(right.mean())) and verdict_of(result) == "weak"
    assert (
        f"wrong on {1 - right.mean():.0%} of rows" in result._repr_html_()
        and "verdict good" not in result._repr_html_()
    )

    surest_first = right[preds.abs().sigmoid().prod(dim=1).argsort(descending=True)]
    for each in found.automation:
        assert not each.share or 1 - surest_first[: round(each.share * 1500)].mean() <= each.error_limit
    assert found.automation[-1].share > 0

    _, which, counts = rows.target.unique(dim=0, return_inverse=True, return_counts=True)
    assert found.fixed_list.best_guess_right == counts.max().item() / 1500
    ranks = (counts[None] >= counts[which, None] - 1).sum(dim=1)  # Without the row itself, and last among ties.
    assert float((ranks <= found.fixed_list.size).double().mean()) >= found.fixed_list.coverage >= 0.9

    medians = [each.median for each in result.size_by_level().values()]
    assert medians == sorted(medians, reverse=True) and medians[3] == pytest.approx(result.size.median, rel=0.3)


def test_a_model_that_adds_nothing_is_called_weak_and_a_good_one_is_not():
    def verdict(change):
        rows = label_rows(1200, 3)
        rows = replace(rows, **change(rows))
        return ct.evaluate(METHODS["interaction"].calibrated(rows[:600]), rows.preds[600:], rows.target[600:])

    assert "hardly beats" in verdict(lambda rows: {"preds": rows.preds.flip(0)}).usefulness.weakness
    assert verdict(lambda rows: {"preds": rows.preds + 6 * rows.target - 3}).usefulness.weakness is None
    errors = noise(600, 1)
    result = ct.evaluate(evaluated(noise(600, 0), errors).predictor, 0 * errors, errors)
    assert verdict_of(result) == "weak" and result.usefulness.errors[0].error_without_model == pytest.approx(
        errors.std()
    )


def test_a_group_that_misses_its_own_promise_breaks_the_check():
    groups, zeros = np.arange(2000) % 50, np.zeros((2000, 1))
    predictor = ct.ConformalPredictor(SCORE).calibrate(zeros, noise(2000, 0), groups=groups)
    assert not ct.evaluate(predictor, zeros, noise(2000, 1), groups=groups).broken
    result = ct.evaluate(predictor, zeros, 0.9 * noise(2000, 1) + 9 * (groups == 7)[:, None], groups=groups)
    assert result.broken and not result.below_level and verdict_of(result) == "part"
    assert result.broken_parts == ["Coverage of the group 7: 0.0% in 40 rows, clearly below the promised 90%."]


def test_a_label_group_that_misses_its_own_promise_breaks_the_check():
    calibration, rows = label_rows(600, 2), label_rows(600, 3)
    predictor = ct.RecallPredictor(label_names=list("abcde"), label_groups=["e"])
    predictor.calibrate(calibration.preds, calibration.target)
    assert not ct.evaluate(predictor, rows.preds, rows.target).broken_parts
    assert "Recall of e" in ct.evaluate(predictor, rows.preds - 9 * torch.eye(5)[4], rows.target).broken_parts[0]


def test_the_selective_report_says_which_rows_count():
    calibration, rows = (label_rows(200, seed) for seed in (2, 3))
    predictor = ct.SelectivePredictor(METHODS["interaction"].score)
    sure = (torch.arange(200) % 2)[:, None]  # The model knows every other row, and has no idea of the rest.
    predictor.calibrate(sure * (12.0 * calibration.target - 6), calibration.target)
    result = ct.evaluate(predictor, sure * (12.0 * rows.target - 6), rows.target)
    assert "the 100 of 200 rows on which the rule decided" in (page := result._page())
    assert "nothing decided" in page


def test_python_notices_its_calibration_rows():
    errors = noise(300, 0)
    predictor = evaluated(errors, noise(300, 1)).predictor
    result = ct.evaluate(predictor, 0 * errors[:200], errors[:99:-1])
    assert result.broken and "include calibration rows" in result.warnings[0]
