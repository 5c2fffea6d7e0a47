"""The online predictor: its bound for any sequence, late and repeated labels, groups, tickets and storage."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

import conformal_torch as ct
from conformal_torch.rules.tracking import Tracker
from tests.methods import METHODS, label_rows

SCORES = [name for name, method in METHODS.items() if method.rule == "ConformalPredictor"]


def noise(rows, seed, targets=1):
    return torch.randn(rows, targets, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def started(covariance=None, targets=1, groups=None, **options):
    zeros = torch.zeros(300, targets)
    score = ct.EllipsoidScore(covariance).fit(preds=zeros, target=noise(300, 0, targets))
    return ct.OnlinePredictor(score, **options).calibrate(zeros, noise(300, 1, targets), groups=groups)


def follow(online, targets, batch=40):
    """Gives whether each row was covered, and each row's threshold. Labels arrive one batch late."""
    regions = []
    for number, target in enumerate(parts := targets.split(batch)):
        regions.append(online.predict(torch.zeros_like(target)))
        if number:
            online.update(regions[-2], parts[number - 1])
    covered = torch.cat([region.contains(target) for region, target in zip(regions, parts, strict=True)])
    return covered.double(), torch.cat([region.threshold for region in regions])


SEQUENCES = {
    "just above the threshold": lambda row, threshold: min(max(threshold + 1e-9, 0), 50),
    "always the highest": lambda row, threshold: 50,
    "always the lowest": lambda row, threshold: 0,
    "rising": lambda row, threshold: row / 120,
    "swinging": lambda row, threshold: 50 * (row // 400 % 2),
}


@pytest.mark.parametrize(("alpha", "delay"), [(0.1, 0), (0.05, 200), (0.6, 40)])
@pytest.mark.parametrize("name", SEQUENCES)
def test_the_stated_bound_holds_at_every_step_of_a_hostile_sequence(name, alpha, delay):
    tracker, waiting, batch = Tracker.start(np.linspace(0, 1, 100), 1 - alpha, alpha), [], 20
    late = delay + batch
    bound = max(1, late / 50) * (100 + 10 * math.log1p(50 / tracker.unit)) + late + 1
    for row in range(0, 6000, batch):
        waiting.append((SEQUENCES[name](row, tracker.threshold), tracker.threshold, tracker.labelled))
        if len(waiting) * batch > delay:
            score, issued, seen = waiting.pop(0)
            tracker = tracker.after(np.full(batch, float(score)), batch * (score > issued), np.full(batch, seen))
        assert abs(tracker.excess) <= bound and math.isfinite(tracker.threshold)


@pytest.mark.parametrize("factor", [4, 0.25])
def test_coverage_recovers_after_the_errors_change(factor):
    covered, _ = follow(started(), factor * noise(4000, 2))
    assert covered.mean() == pytest.approx(0.9, abs=0.012)
    assert covered[-1500:].mean() == pytest.approx(0.9, abs=0.015)


def test_the_misses_that_an_easy_stretch_saved_are_not_spent_at_once():
    errors = torch.cat([noise(500, 2, 3), 0.01 * noise(2500, 3, 3)])
    covered, _ = follow(started(targets=3), errors, batch=12)
    assert covered.mean() == pytest.approx(0.9, abs=0.012)
    assert covered.unfold(0, 300, 1).mean(dim=1).min() > 0.74


def test_the_split_threshold_stands_while_the_rows_are_like_the_calibration_rows():
    online = started()
    split = ct.ConformalPredictor(online.score).calibrate(torch.zeros(300, 1), noise(300, 1))
    assert (follow(online, noise(400, 2))[1] == split.threshold()).all()


def test_the_thresholds_follow_any_shift_and_scale_of_the_score():
    scores, found = np.sort(noise(200, 0)[:, 0].numpy()), []
    for scale, shift in (1, 0), (1e-6, 0), (1e4, -1e6):
        tracker = Tracker.start(scale * scores + shift, scale * scores[180] + shift, 0.1)
        for batch in (scale * (3 * noise(600, 1).numpy()) + shift).reshape(-1, 20):
            tracker = tracker.after(batch, int((batch > tracker.threshold).sum()), tracker.labelled + np.arange(20))
        found.append((tracker.threshold - shift) / scale)
    assert found == pytest.approx([found[0]] * 3) and found[0] > 3


@pytest.mark.parametrize("name", SCORES)
def test_every_score_counts_its_misses_also_for_some_rows_out_of_order(name):
    method = METHODS[name]
    calibration, rows = method.rows(99, 2), method.rows(60, 3)
    online = ct.OnlinePredictor(method.score, 0.3)
    online.calibrate(calibration.preds, calibration.target, features=calibration.features)
    region = online.predict(rows.preds, features=rows.features)
    missed = ~region.contains(rows.target)
    for index in torch.arange(59, 30, -2), slice(10, 20):
        assert online.update(region[index], rows.target[index]) == (len(missed[index]), missed[index].sum(), 0)
    assert online.update(region, rows.target).repeated == 25
    assert online.progress() == (60, missed.sum(), 0)


@pytest.mark.parametrize("covariance", [None, ct.RunningCovariance()])
def test_a_miss_is_judged_against_the_region_that_was_issued(covariance):
    online, late = started(covariance, 2), 3 * noise(50, 3, 2)
    early, other = online.predict(torch.zeros(50, 2)), online.predict(torch.zeros(50, 2))
    tickets = online.tickets(other)
    follow(online, 10 * noise(600, 2, 2))
    assert online.predict(torch.zeros(50, 2)).contains(late).all()
    missed = int((~early.contains(late)).sum())
    assert online.update(early, late).missed == missed > 20
    assert online.update_from_tickets(tickets, torch.zeros(50, 2), late).missed == missed
    assert online.update(other, late) == (0, 0, 50)


def test_each_group_is_followed_apart_and_a_new_one_starts_from_all():
    online = started(groups=["a", "b"] * 150)
    pooled, groups, scale = online.threshold(), ["a", "b", "new"] * 10, torch.tensor([1, 5, 0.2] * 10)[:, None]
    assert online.predict(torch.zeros(1, 1), groups=["new"]).threshold == pooled < math.inf
    for target in noise(6000, 2).split(30):
        online.update(online.predict(torch.zeros(30, 1), groups=groups), scale * target)
    assert [online.progress(group).coverage for group in groups[:3]] == pytest.approx([0.9] * 3, abs=0.02)
    assert online.threshold(group="b") > 2 * online.threshold(group="a") > 4 * online.threshold(group="new")


@pytest.mark.parametrize("covariance", [None, ct.RunningCovariance()])
def test_a_saved_predictor_resumes_identically_and_its_file_does_not_grow(covariance, tmp_path):
    online, path, targets = started(covariance, 2, memory=500), tmp_path / "online.safetensors", 3 * noise(1600, 2, 2)
    follow(online, targets[:100])
    online.save(path)
    size, resumed, open_rows = path.stat().st_size, ct.load(path), online.predict(torch.zeros(9, 2))
    for each in online, resumed:
        each.update(open_rows, targets[:9])
    assert all(map(torch.equal, follow(online, targets), follow(resumed, targets)))
    online.save(path)
    assert path.stat().st_size == size


def test_ids_make_a_row_that_was_predicted_twice_count_once():
    online, zeros = started(), torch.zeros(3, 1)
    assert online.update(online.predict(zeros), zeros, ids=["a", "b", "a"]) == (2, 0, 1)
    assert online.update(online.predict(zeros), zeros, ids=["c", "b", "a"]) == (1, 0, 2)


def test_labels_that_may_have_been_forgotten_are_refused():
    online, zeros = started(memory=100), torch.zeros(300, 1)
    first = online.predict(zeros)
    online.update(first, zeros, ids=range(300))
    with pytest.raises(ValueError, match="counted"):
        online.update(first, zeros)
    with pytest.raises(ValueError, match="too long ago"):
        online.update(online.predict(zeros), zeros, ids=range(300))
    assert online.progress().labelled == 300


def test_a_missing_target_may_arrive_later():
    score = ct.EllipsoidScore(ct.RunningCovariance(), drop_missing=True).fit(preds=torch.zeros(99), target=noise(99, 0))
    online = ct.OnlinePredictor(score).calibrate(torch.zeros(99), noise(99, 1).index_fill(0, torch.tensor(5), math.nan))
    region = online.predict(torch.zeros(2))
    assert online.update(region, [math.nan, 0]) == (1, 0, 0)
    assert online.update(region, [50, 0]) == (1, 1, 1)


def test_bad_updates_are_refused_and_change_nothing():
    online, zeros = started(), torch.zeros(3, 1)
    region = online.predict(zeros)
    for call, words in [
        (lambda: online.update(region, zeros[:2]), "shape"),
        (lambda: online.update(region, zeros + math.nan), "missing"),
        (lambda: online.update(online.score.region(zeros, 1.0), zeros), "from elsewhere"),
        (lambda: online.update(started(alpha=0.2).predict(zeros), zeros), "another calibration"),
        (lambda: online.update_from_tickets(["t1_abc"] * 3, zeros, zeros), "ticket of row 0"),
        (lambda: online.predict(zeros, alpha=0.2), "follows alpha=0.1"),
        (lambda: online.calibrate(zeros[:0], zeros[:0]), "calibration rows"),
        (lambda: ct.OnlinePredictor(online.score).predict(zeros), "not calibrated"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert online.update(region, zeros) == (3, 0, 0) == online.progress()


def test_a_split_predictor_is_continued_at_its_own_level_and_stays_as_it_was():
    split = METHODS["interaction"].calibrated(label_rows(99, 2))
    split.alpha = 0.25
    online, rows = ct.OnlinePredictor.continuing(split), label_rows(200, 3)
    assert online.threshold() == (before := split.threshold())
    online.update(online.predict(rows.preds), ~rows.target)
    assert online.threshold() > before == split.threshold()
    online.alpha = 0.1
    with pytest.raises(ValueError, match=r"counted at alpha=0\.25"):
        online.predict(rows.preds)
    with pytest.raises(ValueError, match="cannot be updated"):
        ct.OnlinePredictor.continuing(METHODS["recall"].calibrated(rows))


def test_a_running_covariance_is_the_weighted_mean_and_covariance():
    errors, weight = noise(500, 0, 2) @ torch.tensor([[1, 0.8], [0, 0.5]]).double() + 0.5, 1 - 0.5 ** (1 / 10)
    score = ct.EllipsoidScore(ct.RunningCovariance(10)).fit(preds=torch.zeros(100, 2), target=noise(100, 1, 2))
    region = score.followed(torch.zeros(500, 2), errors).region(torch.zeros(1, 2), 1.0)
    weights = (1 - weight) ** np.arange(499, -1, -1)
    expected = np.cov(errors.T, aweights=weights, bias=True) * [[1, 1 - weight], [1 - weight, 1]]
    np.testing.assert_allclose(region.center[0], np.average(errors, axis=0, weights=weights))
    np.testing.assert_allclose(region.covariance[0], expected)


def test_a_running_covariance_gives_small_regions_after_a_shift_and_survives_a_typo():
    targets, sizes = noise(3000, 2, 3) + torch.tensor([8, 0, 0]), []
    targets[2000, 1] = 1e9
    for online in started(None, 3), started(ct.RunningCovariance(), 3):
        assert follow(online, targets)[0].mean() == pytest.approx(0.9, abs=0.02)
        sizes.append(online.predict(torch.zeros(1, 3)).log_size())
    assert sizes[1] < sizes[0] - math.log(10)


def test_one_large_update_does_not_widen_a_running_ellipsoid_twice():
    online = started(ct.RunningCovariance(), 2)
    online.update(online.predict(torch.zeros(2000, 2)), 5 * noise(2000, 2, 2))
    assert 0.85 < online.predict(torch.zeros(2000, 2)).contains(5 * noise(2000, 3, 2)).double().mean() < 0.995


def test_times_are_the_same_ids_in_every_form():
    online, zeros, hours = started(), torch.zeros(30, 1), pd.date_range("2024-01-01", periods=30, freq="h")
    assert online.update(online.predict(zeros), zeros, ids=hours) == (30, 0, 0)
    arrays = [hours.to_numpy().astype(f"datetime64[{unit}]") for unit in ("ns", "s")]
    zoned = hours.tz_localize("UTC").tz_convert("Etc/GMT-2")
    for ids in (*arrays, zoned, hours.astype(str), hours.to_series(), list(hours.to_pydatetime())):
        assert online.update(online.predict(zeros), zeros, ids=ids) == (0, 0, 30)
    for counted in (30, 0, 0), (0, 0, 30):
        assert online.update(online.predict(zeros), zeros, ids=pd.MultiIndex.from_product([["a"], hours])) == counted
