import copy
import pickle
import warnings
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

import conformal_torch as ct
from benchmarks.local_loop import Residuals, batched_scores, loop_scores
from conformal_torch.regression.local_tuning import _without_self
from tests.regression.noisy_rows import noisy_rows, on, predicted


def fitted(covariance, rows, **options):
    return ct.EllipsoidScore(covariance, **options).fit(**rows)


def volumes(score):
    new = noisy_rows(3000, seed=2)
    region = predicted(ct.ConformalPredictor(score).calibrate(**noisy_rows(3000, seed=1)), new)
    assert region.contains(new["target"]).double().mean() > 0.88
    return region.log_size().exp()


@pytest.mark.parametrize("offset", [0, 100, 1e4])
@pytest.mark.parametrize(("d", "m", "k", "weight"), [(64, 16, 100, 0.95), (14, 4, 3, 0.5), (2, 1, 30, 1.0)])
def test_scores_equal_a_scikit_learn_loop(d, m, k, weight, offset):
    both = Residuals.generate(2000, d, m, seed=0), Residuals.generate(60, d, m, seed=1)
    moved = [replace(rows, features=rows.features + offset) for rows in both]
    torch.testing.assert_close(batched_scores(*moved, k, weight), loop_scores(*both, k, weight), rtol=1e-8, atol=0)


def test_scores_equal_a_scikit_learn_loop_on_real_residuals(real_data):
    with np.load(real_data / "residuals" / "scm20d.npz") as data:
        values = {name: torch.from_numpy(data[name]).double() for name in data}
    fitting, new = (
        Residuals(
            values[f"{rows}_features"], (errors := values[f"{rows}_target"] - values[f"{rows}_preds"]), 0 * errors
        )
        for rows in ("fit", "test")
    )
    torch.testing.assert_close(batched_scores(fitting, new, 300), loop_scores(fitting, new, 300), rtol=1e-7, atol=0)


def test_no_local_weight_gives_the_global_ellipsoid():
    fitting, new = noisy_rows(100), noisy_rows(20, seed=1)
    local, overall = fitted(ct.LocalCovariance(5, local_weight=0), fitting), fitted(None, fitting)
    torch.testing.assert_close(local.score(**new), overall.score(**new), rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    ("neighbors", "count"), [(0.07, 7), (np.float32(0.07), 7), (0.071, 8), (1e-9, 2), (1.0, 100), (np.int64(9), 9)]
)
def test_a_float_is_a_share_and_an_integer_a_count(neighbors, count):
    assert fitted(ct.LocalCovariance(neighbors), noisy_rows(100)).covariance.n_neighbors == count


def test_more_neighbors_than_rows_uses_all_and_warns():
    with pytest.warns(ct.ConformalWarning, match="only 10 fitting rows"):
        assert fitted(ct.LocalCovariance(50), noisy_rows(10)).covariance.n_neighbors == 10


@pytest.mark.parametrize(
    "setting",
    [{"neighbors": value} for value in (0, -1, 1.5, True, "5", None, float("nan"))]
    + [{"local_weight": value} for value in (-0.1, 1.1, "auto", float("nan"))],
    ids=str,
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        ct.LocalCovariance(**setting)


def test_tuning_follows_the_data():
    rows = noisy_rows(1000)
    informative = fitted(ct.LocalCovariance("auto"), rows)
    unrelated = fitted(ct.LocalCovariance("auto"), rows | {"features": noisy_rows(1000, seed=9)["features"]})
    assert informative.covariance.n_neighbors < unrelated.covariance.n_neighbors
    by_hand = [volumes(fitted(ct.LocalCovariance(k), rows)).log().mean() for k in (8, 64, 1000)]
    assert volumes(informative).log().mean() < min(by_hand) + 0.05


def test_tuning_keeps_a_given_weight_and_ignores_the_budget():
    rows = noisy_rows(200)
    assert fitted(ct.LocalCovariance("auto", local_weight=0.7), rows).covariance.local_weight == 0.7
    small, large = (fitted(ct.LocalCovariance("auto"), rows, memory_budget=size) for size in (1 << 20, 1 << 30))
    assert torch.equal(small.score(**rows), large.score(**rows))


def test_a_held_out_row_is_never_its_own_neighbor():
    neighbors = torch.tensor([[4, 5, 6]] * 4)
    assert _without_self(neighbors, torch.tensor([4, 5, 6, 9])).tolist() == [[5, 6], [4, 6], [4, 5], [4, 5]]


def test_the_density_score_gives_up_the_rows_that_would_take_up_most_volume():
    def rows(seed):  # One in twenty has ten times the noise, and so a thousand times the volume.
        hard = (torch.arange(2000) % 20 == 0)[:, None]
        noise = torch.randn(2000, 3, generator=torch.Generator().manual_seed(seed))
        return {"preds": 0 * noise, "target": (1 + 9 * hard) * noise, "features": hard}

    local = ct.LocalCovariance(local_weight=1)
    distance, density = (
        predicted(ct.ConformalPredictor(fitted(local, rows(0), density=each)).calibrate(**rows(1)), rows(2))
        for each in (False, True)
    )
    assert density.contains(rows(2)["target"]).double().mean() > 0.88
    assert torch.equal(density.empty, rows(2)["features"][:, 0])
    assert density.log_size().exp().mean() < 0.05 * distance.log_size().exp().mean()


def test_a_score_that_was_used_can_be_copied_and_sent_to_another_process():
    score, new = fitted(ct.LocalCovariance(), noisy_rows(100)), noisy_rows(10, seed=1)
    expected = score.score(**new)
    for twin in (copy.deepcopy(score), pickle.loads(pickle.dumps(score))):
        assert torch.equal(twin.score(**new), expected)


def test_a_share_that_comes_to_very_many_neighbors_warns_and_the_same_count_does_not():
    rows = noisy_rows(40_001, m=1)
    with pytest.warns(ct.ConformalWarning, match='2,001 neighbours, which is slow.*"auto"'):
        assert fitted(ct.LocalCovariance(), rows).covariance.n_neighbors == 2001
    with warnings.catch_warnings(action="error"):
        fitted(ct.LocalCovariance(2001), rows)


def test_the_index_is_kept_between_calls_and_freed_when_the_score_leaves_its_device():
    score, new = fitted(ct.LocalCovariance(), noisy_rows(100)), on(noisy_rows(10, seed=1), "meta")
    score.score(**new)
    index = weakref.ref(score.covariance._searches[torch.device("meta")])
    score.score(**new)
    assert score.covariance._searches == {torch.device("meta"): index()}
    score.to("cpu")
    assert index() is None


def test_scores_that_share_a_covariance_keep_their_own_fits():
    shared, new = ct.LocalCovariance(), noisy_rows(10, seed=1)
    first = fitted(shared, noisy_rows(100))
    expected = first.score(**new)
    assert not torch.equal(fitted(shared, noisy_rows(100, seed=2)).score(**new), expected)
    assert torch.equal(first.score(**new), expected)
