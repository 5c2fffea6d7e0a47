import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import conformal_torch as ct
from tests.intervals import AbsoluteError


def example(n=60, k=4, seed=0, new_rows=25):
    """Out-of-fold predictions, targets, folds, and `[new_rows, k]` predictions. Small integers make ties common."""
    random = np.random.default_rng(seed)
    folds = random.permutation(np.r_[np.arange(k), random.integers(0, k, n - k)])
    return random.integers(0, 5, n), random.integers(-5, 10, n), folds, random.integers(0, 5, (new_rows, k))


@given(st.integers(19, 50), st.integers(2, 19), st.integers(1, 15), st.integers(0, 10**6))
def test_one_target_gives_the_defined_p_values_and_the_cv_plus_interval(n, k, twentieths, seed):
    preds, target, folds, new = example(n, k, seed)
    scales, candidates, alpha = 2.0 ** (np.arange(k) % 3), np.arange(-10, 15), twentieths / 20
    predictor = ct.CrossConformalPredictor([AbsoluteError(s) for s in scales]).calibrate(preds, target, folds=folds)
    residuals, centres = np.abs(target - preds), new[:, folds]  # Each fold's scale cancels.
    expected = (1 + (residuals >= np.abs(candidates[:, None] - centres)).sum(axis=1)) / (n + 1)
    region = predictor.predict(new, alpha=alpha)
    np.testing.assert_array_equal(predictor.p_value(new, candidates), expected)
    np.testing.assert_array_equal(region.contains(candidates), expected > alpha)
    rank = -((twentieths - 20) * (n + 1) // 20)
    lower, upper = region.bounds()
    np.testing.assert_array_equal(upper, np.sort(centres + residuals)[:, rank - 1])
    np.testing.assert_array_equal(lower, np.sort(centres - residuals)[:, n - rank])


def test_models_that_agree_give_split_conformal_prediction_in_each_group():
    preds, target, folds, new = example()
    groups, new_groups = np.arange(60) % 2, np.arange(25) % 2
    split = ct.ConformalPredictor(AbsoluteError()).calibrate(preds, target, groups=groups)
    cross = ct.CrossConformalPredictor(AbsoluteError()).calibrate(preds, target, folds=folds, groups=groups)
    expected = split.predict(new[:, 0], groups=new_groups)
    region = cross.predict([new[:, 0]] * 4, groups=new_groups)
    torch.testing.assert_close((region.bounds(), region.log_size()), (expected.bounds(), expected.log_size()))
    assert not region.size().exact.any() and region.size().standard_error.isposinf().all()


@pytest.mark.parametrize("form", [np.array, pd.Series, list])
def test_a_list_holds_models_also_when_there_are_as_many_rows(form):
    preds, target, folds, new = example(new_rows=4)
    predictor = ct.CrossConformalPredictor(AbsoluteError()).calibrate(preds, target, folds=folds)
    torch.testing.assert_close(predictor.predict(list(map(form, new.T))).bounds(), predictor.predict(new).bounds())


def test_models_that_disagree_too_much_give_an_empty_region():
    predictor = ct.CrossConformalPredictor(AbsoluteError()).calibrate_scores(np.ones(20), folds=np.arange(20) % 2)
    size = predictor.predict([[0], [10]], alpha=0.6).size()
    assert size.log_size.tolist() == [-math.inf] and size.exact.all()


@pytest.mark.parametrize(
    ("folds", "expected"),
    [
        (np.arange(100) % 5, 0.8 - 1.8 * 4 / 105),
        (np.arange(100), 0.8),
        (np.arange(100) % 50, 0.8 - 0.5 / 51),
        (np.minimum(np.arange(100), 19), 0.8 - 1.8 * 19 / 120),
    ],
)
def test_the_stated_bound(folds, expected):
    predictor = ct.CrossConformalPredictor(AbsoluteError()).calibrate_scores(np.ones(100), folds=folds)
    assert predictor.guaranteed_coverage(0.1) == pytest.approx(expected)


def test_the_bound_of_a_group_follows_its_size():
    groups = ["large"] * 75 + ["small"] * 25
    predictor = ct.CrossConformalPredictor(AbsoluteError())
    predictor.calibrate_scores(np.ones(100), folds=np.arange(100) % 5, groups=groups)
    assert predictor.guaranteed_coverage(group="large") == pytest.approx(0.8 - 1.8 * 4 / 80)
    assert predictor.guaranteed_coverage() == pytest.approx(0.8 - 1.8 * 4 / 30)
    assert predictor.guaranteed_coverage(group="unseen") == 1


def test_a_score_fitted_on_its_own_fold_is_refused_and_any_refit_is_noticed():
    preds, target, folds, new = example(k=2)
    scores = [AbsoluteError(), AbsoluteError().fit(preds=preds[folds == 1], target=target[folds == 1])]
    with pytest.raises(ValueError, match="rows that fitted the score"):
        ct.CrossConformalPredictor(scores).calibrate(preds, target, folds=folds)
    scores[1].fit(preds=preds[folds == 0], target=target[folds == 0])
    predictor = ct.CrossConformalPredictor(scores).calibrate(preds, target, folds=folds)
    scores[1].fit(preds=[0.0], target=[9.0])
    with pytest.raises(ct.StaleCalibrationError):
        predictor.predict(new)


def test_bad_input_names_its_cause():
    preds, target, folds, new = example()
    predictor = ct.CrossConformalPredictor(AbsoluteError()).calibrate(preds, target, folds=folds)
    cases = {
        "must be a Score": lambda: ct.CrossConformalPredictor([]),
        "folds is missing": lambda: predictor.calibrate(preds, target),
        "no row is in fold 0": lambda: predictor.calibrate(preds, target, folds=folds + 1),
        "at least 2 folds": lambda: predictor.calibrate(preds, target, folds=0 * folds),
        "whole number": lambda: predictor.calibrate(preds, target, folds=folds / 2),
        "each of 60 rows": lambda: predictor.calibrate(preds, target, folds=folds[1:]),
        "no score": lambda: ct.CrossConformalPredictor([AbsoluteError()] * 3).calibrate(preds, target, folds=folds),
        r"shape \(4, 25\).*4 models": lambda: predictor.predict(new.T),
        "list of 3 arrays": lambda: predictor.predict(list(new.T[1:])),
        "features is a list of 1": lambda: predictor.predict(new, features=[new]),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
