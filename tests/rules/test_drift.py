"""The drift alarm, and the test of dependence that it shares with the splits and the verdict."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

import conformal_torch as ct
from conformal_torch.core.dependence import depends_on_neighbors, rows_per_independent_row
from conformal_torch.rules.martingale import Martingales
from tests.methods import METHODS, label_rows, regression_rows


def autoregression(rows, memory, seed, columns=1):
    shocks = np.random.default_rng(seed).normal(size=(rows + 200, columns))
    return lfilter([(1 - memory**2) ** 0.5], [1, -memory], shocks, axis=0)[200:]


def monitor_of(name, labelled, **options):
    method = METHODS[name]
    rows = method.rows(300, 2)
    return ct.DriftMonitor(method.score, **options).calibrate(rows.preds, rows.target if labelled else None)


def test_the_bets_are_fair_over_all_orders_of_the_rows():
    # The first row's rank among 19 others is uniform, and so is the second's among those 20.
    start = Martingales.start(np.arange(19.0)[:, None], 0)
    wealth = []
    for first in np.arange(20) - 0.5:
        gaps = np.sort([-2, *range(19), first, 20])
        wealth += [start.after(np.array([[first], [second]]), np.inf).wealth for second in (gaps[1:] + gaps[:-1]) / 2]
    assert np.mean(wealth) == pytest.approx(1)


@pytest.mark.parametrize("draw", ["standard_cauchy", "poisson"])
def test_false_alarms_keep_their_rate_over_the_whole_run(draw):
    score, alarms = METHODS["ellipsoid"].score, 0
    for seed in range(150):
        errors, preds = getattr(np.random.default_rng(seed), draw)(size=(840, 3)), np.zeros((800, 3))
        monitor = ct.DriftMonitor(score, 0.2).calibrate(preds[:40], errors[:40])
        alarms += monitor.update(preds, errors[40:]).alarm
    assert 0 < alarms <= 0.2 * 150


def test_a_steady_time_series_rarely_sounds_it_and_a_changed_one_does():
    score, preds, steady, changed = METHODS["ellipsoid"].score, np.zeros((2000, 3)), 0, 0
    for seed in range(20):
        errors = autoregression(6000, 0.9, seed, 3)
        monitor = ct.DriftMonitor(score).calibrate(preds, errors[:2000])
        steady += monitor.update(preds, errors[2000:4000]).alarm
        changed += monitor.update(preds, 2 * errors[4000:]).alarm
    assert steady <= 1 and changed == 20


@pytest.mark.parametrize("labelled", [True, False])
def test_it_names_the_target_that_moved_after_a_long_quiet_stretch(labelled):
    monitor, quiet = monitor_of("ellipsoid", labelled, names=["x", "y", "z"]), regression_rows(20_000, 3)
    assert not monitor.update(quiet.preds, quiet.target if labelled else None).alarm
    rows = regression_rows(300, 4)
    monitor.update(rows.preds + torch.tensor([0, 3, 0]), rows.target if labelled else None)
    assert 20_000 < monitor.alarm_row < 20_100 and monitor.moved()[0].name == "y"
    assert "Drift alarm" in monitor.describe() and f"y (mean {'error' if labelled else 'output'}" in monitor.describe()


def test_only_labels_show_a_change_of_the_truth():
    rows = label_rows(400, 3)
    rows.target[:, 3] = True
    seeing, blind = monitor_of("interaction", True).update(rows.preds, rows.target), monitor_of("interaction", False)
    assert seeing.alarm and seeing.moved()[0].name == "d"
    assert not blind.update(rows.preds).alarm and "cannot show" in blind.describe()
    assert blind.update(rows.preds + torch.tensor([0, 0, 3, 0, 0])).alarm and blind.moved()[0].name == "c"


def test_batches_and_saving_change_nothing(tmp_path):
    rows, whole, parts = label_rows(300, 3), monitor_of("interaction", True), monitor_of("interaction", True)
    rows.target[150:] = True
    whole.update(rows.preds, rows.target)
    for index in torch.arange(300).split(47):
        parts.update(rows.preds[index], rows.target[index]).save(tmp_path / "monitor")
        parts = ct.DriftMonitor.load(tmp_path / "monitor")
    assert parts.alarm and parts.describe() == whole.describe() and parts.evidence == pytest.approx(whole.evidence)


def test_bad_input_is_refused():
    rows, score = label_rows(30, 3), METHODS["interaction"].score
    for call, words in [
        (lambda: ct.DriftMonitor(score, 1), "false_alarm"),
        (lambda: ct.DriftMonitor(score).alarm, "not calibrated"),
        (lambda: ct.DriftMonitor(score).calibrate(rows.preds[:9]), "at least 10"),
        (lambda: monitor_of("interaction", True).update(rows.preds), "with target="),
        (lambda: monitor_of("interaction", False).update(rows.preds[:, :4]), "5 labels"),
        (lambda: monitor_of("interaction", False).update(rows.preds * torch.nan), "NaN"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_exchangeable_rows_are_not_called_dependent():
    random = np.random.default_rng(0)
    draws = [random.standard_cauchy, lambda size: random.random(size) < 0.02, np.zeros]
    shapes = [(24, 1), (70, 3), (300, 2), (130, 20)]
    assert not any(depends_on_neighbors(draw(shape)) for draw in draws for shape in shapes for _ in range(60))


def test_dependence_is_found_in_levels_spreads_sorted_tables_and_series_that_take_turns():
    noise = np.random.default_rng(1).normal(size=(800, 4))
    assert depends_on_neighbors(np.hstack([noise, autoregression(800, 0.4, 0)]))
    assert depends_on_neighbors(noise * np.exp(autoregression(800, 0.95, 0)))
    assert depends_on_neighbors(np.eye(40)[np.arange(800) // 20])
    assert depends_on_neighbors(autoregression(300, 0.9, 0, 4).ravel())
    assert not depends_on_neighbors(np.eye(7)[np.arange(700) % 7])


@pytest.mark.parametrize("memory", [0.5, 0.9])
def test_the_cost_of_dependence_is_that_of_the_closed_form_despite_a_shift(memory):
    series = autoregression(50_000, memory, 0)[:, 0] + (np.arange(50_000) > 20_000)
    assert rows_per_independent_row(series, 1.0) == pytest.approx((1 + memory) / (1 - memory), rel=0.25)


def test_names_are_matched_with_the_columns_in_any_order():
    errors = pd.DataFrame(autoregression(900, 0.0, 0, columns=2), columns=["load", "temp"])
    preds = 0 * errors
    score = ct.EllipsoidScore().fit(preds=preds[:300], target=errors[:300])

    def moved(names):
        monitor = ct.DriftMonitor(score, names=names).calibrate(preds[300:600], errors[300:600])
        return monitor.update(preds[600:], errors[600:] + np.array([5, 0])).moved()[0].name

    assert [moved(["temp", "load"]), moved(["Temp", "Load"]), moved(["power", "temp"])] == ["load", "Load", "power"]
    with pytest.raises(ValueError, match="list the names in that order"):
        moved(["temp", "power"])
