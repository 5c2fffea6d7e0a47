import copy
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import conformal_torch as ct
from tests.intervals import AbsoluteError
from tests.methods import label_rows

pytestmark = pytest.mark.filterwarnings("error::conformal_torch.ConformalWarning")


def calibrated(scores, groups=None):
    return ct.ConformalPredictor(AbsoluteError()).calibrate(np.zeros(len(scores)), scores, groups=groups)


def one_to(n):
    return np.random.default_rng(n).permutation(n) + 1.0


def test_the_threshold_is_the_first_rank_that_reaches_the_level_where_floats_are_off_by_one():
    floats_were_wrong = 0
    for n in (99, 149, 199, 299, 999):
        predictor = calibrated(one_to(n))
        for percent in range(1, 100):
            rank = next(k for k in range(1, n + 1) if 100 * k >= (100 - percent) * (n + 1))
            assert predictor.threshold(percent / 100) == rank
            floats_were_wrong += math.ceil((n + 1) * (1 - percent / 100)) != rank
    assert floats_were_wrong > 10


@pytest.mark.parametrize(
    "alpha", [np.float32(0.7), np.float64(0.7), torch.tensor(0.7), torch.tensor([0.7]), Fraction(7, 10), Decimal("0.7")]
)
def test_alpha_means_the_decimal_that_was_written(alpha):
    assert calibrated(one_to(9)).threshold(alpha) == 3


@pytest.mark.parametrize("alpha", [0, 1, 90, -0.1, math.nan, math.inf, True, [0.1], "1/0", torch.ones(2) / 2])
def test_alpha_outside_the_open_unit_interval_is_refused(alpha):
    with pytest.raises(ValueError, match="strictly between 0 and 1"):
        calibrated(one_to(20)).predict([0.0], alpha=alpha)


@given(st.lists(st.integers(0, 6), min_size=19, max_size=60), st.integers(1, 19))
def test_p_values_count_ties_and_exceed_alpha_exactly_for_members(scores, twentieths):
    predictor, candidates, alpha = calibrated(scores), np.arange(0, 7.5, 0.5), twentieths / 20
    p_values = predictor.p_value(0 * candidates, candidates)
    assert p_values.tolist() == [(1 + sum(s >= each for s in scores)) / (len(scores) + 1) for each in candidates]
    assert torch.equal(p_values > alpha, predictor.predict(0 * candidates, alpha=alpha).contains(candidates))


@pytest.mark.parametrize(("alpha", "needed"), [(0.1, 9), (0.05, 19), (0.3, 3), (0.001, 999), (0.9, 1)])
def test_too_few_rows_give_everything_and_say_how_many_are_needed(alpha, needed):
    assert calibrated(one_to(needed)).threshold(alpha) == needed
    with pytest.warns(ct.ConformalWarning, match=f"at least {needed} calibration rows") as caught:
        assert calibrated(one_to(needed - 1)).predict([0.0], alpha=alpha).contains([1e300])
    assert caught[0].filename == __file__


def test_each_group_has_its_own_threshold_and_p_values():
    predictor = calibrated(np.r_[one_to(19), 100 * one_to(9)], ["a"] * 19 + [7] * 9)
    assert predictor.group_sizes == {"a": 19, "7": 9} and predictor.n_calibration == 28
    assert predictor.predict(np.zeros(3), groups=["7", "a", 7.0]).threshold.tolist() == [900, 18, 900]
    assert predictor.p_value(np.zeros(3), [19, 19, 0], groups=[7, "a", "new"]).tolist() == [1, 0.1, 1]
    assert (predictor.threshold(group="a"), predictor.threshold(group=7), predictor.threshold()) == (18, 900, 800)


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor, lambda names: list(torch.tensor(names))])
def test_groups_come_in_any_container(form):
    assert calibrated(one_to(3), form([4, 5, 4])).group_sizes == {"4": 2, "5": 1}


@pytest.mark.parametrize(
    "groups", ["ab", 3, ["a"], ["a", None], [1, 1.5], [1, math.nan], [[1], [2]], np.ones((2, 1)), {"a", "b"}]
)
def test_unusable_groups_are_refused(groups):
    with pytest.raises(ValueError, match="groups"):
        calibrated(one_to(2), groups)


def test_a_missing_group_is_reported_with_its_row():
    with pytest.raises(ValueError, match="row 2 has nan"):
        calibrated(one_to(3), np.array([1, 1, math.nan]))


def test_groups_must_be_given_both_times_or_never():
    with pytest.raises(ValueError, match="calibrated with groups"):
        calibrated(one_to(20), [0] * 20).predict([0.0])
    with pytest.raises(ValueError, match="calibrated without"):
        calibrated(one_to(20)).predict([0.0], groups=[0])


def test_the_warning_names_a_few_of_many_small_groups():
    with pytest.warns(ct.ConformalWarning, match="'0' has 1, .* and 15 more"):
        calibrated(one_to(20), range(20)).predict(np.zeros(20), groups=range(20))


def test_non_empty_raises_only_thresholds_that_admit_nothing():
    predictor = ct.ConformalPredictor(AbsoluteError()).calibrate_scores([-1] * 9 + [2] * 9, groups=[0] * 9 + [1] * 9)
    assert predictor.predict([5.0, 5.0], groups=[0, 1]).contains([5, 5]).tolist() == [False, True]
    assert predictor.predict([5.0, 5.0], groups=[0, 1], non_empty=True).threshold.tolist() == [0, 2]


def test_calibrating_again_replaces_the_calibration_but_not_that_of_a_copy():
    predictor = calibrated(one_to(19))
    predictor.fingerprint = ["weights"]
    assert predictor.threshold() == 18
    earlier = copy.copy(predictor)
    assert predictor.calibrate_scores(one_to(9)).threshold() == 9 and predictor.fingerprint is None
    assert earlier.threshold() == 18


@pytest.mark.parametrize(
    ("scores", "message"), [([1, math.nan], "NaN in 1 of 2"), (np.ones((9, 2)), "shape"), (1, "single")]
)
def test_bad_scores_leave_the_old_calibration(scores, message):
    predictor = calibrated(one_to(19))
    with pytest.raises(ValueError, match=message):
        predictor.calibrate_scores(scores)
    assert predictor.threshold() == 18


def test_the_missing_step_is_named():
    with pytest.raises(ValueError, match="must be a Score"):
        ct.ConformalPredictor(AbsoluteError)
    predictor = ct.ConformalPredictor(AbsoluteError())
    assert predictor.n_calibration == 0
    with pytest.raises(ValueError, match="call calibrate"):
        predictor.predict([0.0])
    predictor.calibrate_scores(one_to(19)).score.fit(preds=[0.0], target=[2.0])
    with pytest.raises(ct.StaleCalibrationError, match="call calibrate again"):
        predictor.predict([0.0])


@pytest.mark.parametrize("rows", [30, 200_000])
def test_calibrating_on_the_fitting_rows_is_refused_also_for_copies(rows):
    preds, target, other = torch.randn(3, rows, generator=torch.Generator().manual_seed(0))
    predictor = ct.ConformalPredictor(AbsoluteError().fit(preds=preds, target=target))
    predictor.calibrate(preds, other)
    with pytest.raises(ValueError, match="rows that fitted the score"):
        predictor.calibrate(preds.double().numpy(), target.numpy())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "form", [np.asarray, sparse.coo_array, sparse.csc_matrix, torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr]
)
def test_the_fitting_and_training_labels_are_recognised_dense_or_sparse(form):
    tune, train, other = (label_rows(n, seed) for seed, n in enumerate([20, 30_000, 30_000]))
    score = ct.LearnedInteractionScore().fit(
        preds=tune.preds, target=form(tune.target), train_target=form(train.target)
    )
    predictor = ct.ConformalPredictor(score).calibrate(other.preds, form(other.target))
    for rows in (tune, train):
        with pytest.raises(ValueError, match="include copies"):
            predictor.calibrate(rows.preds, rows.target)


def test_a_score_that_drops_missing_targets_calibrates_on_the_other_rows():
    score = AbsoluteError()
    score.drop_missing = True
    target, groups = np.r_[math.nan, one_to(19), math.nan], ["a"] * 20 + ["b"]
    predictor = ct.ConformalPredictor(score).calibrate(np.zeros(21), target, groups=groups)
    assert predictor.group_sizes == {"a": 19, "b": 0} and predictor.threshold(group="a") == 18
    held_out, groups = torch.tensor([math.nan, 18.0]), ["a", "a"]
    np.testing.assert_array_equal(predictor.p_value([0, 0], held_out, groups=groups), [math.nan, 0.15])
    np.testing.assert_array_equal(predictor.covered(held_out, groups=groups), [math.nan, 1])
