import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import conformal_torch as ct


def rows(n, labels=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(n, labels, generator=generator) - 1
    return logits, torch.bernoulli(logits.sigmoid(), generator=generator)


def highest_safe_cutoff(preds, target, alpha):
    """Conformal risk control from its definition."""
    for cutoff in [math.inf, *sorted(set(preds[target].tolist()), reverse=True)]:
        missed = [
            Fraction(int((on & (row < cutoff)).sum()), max(1, int(on.sum())))
            for row, on in zip(preds, target, strict=True)
        ]
        if (sum(missed) + 1) / (len(preds) + 1) <= alpha:
            return cutoff
    raise AssertionError("too few rows")


@given(st.integers(9, 40), st.integers(1, 7), st.integers(10, 95), st.integers(0, 10**6))
def test_the_cutoff_is_the_highest_safe_one_also_with_ties(n, labels, percent, seed):
    random = np.random.default_rng(seed)
    preds, target = random.integers(-4, 5, (n, labels)), random.random((n, labels)) < random.random()
    cutoff = ct.RecallPredictor().calibrate(preds, target).cutoff(percent / 100)
    assert cutoff == highest_safe_cutoff(preds, target, Fraction(percent, 100))


def test_a_risk_that_equals_alpha_is_allowed_although_floats_would_exceed_it():
    # Nine misses of a ninth make exactly the one row that alpha = 0.2 allows; in floats they make more.
    assert sum([np.float64(1 / 9)] * 9) > 1
    preds = torch.arange(81.0).reshape(9, 9)
    assert ct.RecallPredictor().calibrate(preds, torch.ones(9, 9)).cutoff(0.2) == 9


def test_leaving_each_row_out_in_turn_misses_at_most_alpha():
    logits, target = rows(60)
    recalls = []
    for row in range(60):
        others = torch.arange(60) != row
        lists = ct.RecallPredictor().calibrate(logits[others], target[others]).predict(logits[[row]], alpha=0.2)
        recalls.append(float(lists.recall(target[[row]])))
    assert 0.8 <= np.mean(recalls) <= 0.8 + 2 / 60


def test_batches_of_different_widths_join_to_the_same_calibration():
    logits, target = rows(50)
    target[:3] = 0
    predictor = ct.RecallPredictor()
    batches = [
        predictor.scores(*batch)
        for batch in zip(*(each.split([3, 0, 1, 46]) for each in (logits, target)), strict=True)
    ]
    assert len({batch.shape[1] for batch in batches}) > 1
    assert torch.equal(predictor.join_scores(batches), predictor.scores(logits, target))


def test_logits_and_probabilities_give_the_same_lists():
    (logits, target), (new, _) = rows(100), rows(30, seed=1)
    from_logits = ct.RecallPredictor().calibrate(logits, target).predict(new)
    predictor = ct.RecallPredictor("probabilities").calibrate(logits.double().sigmoid(), target)
    assert torch.equal(from_logits.possible, predictor.predict(new.double().sigmoid()).possible)


def test_non_empty_adds_the_best_label_to_empty_lists_only():
    predictor = ct.RecallPredictor(label_names=["a", "b", "c"]).calibrate(torch.ones(20, 3), torch.ones(20, 3))
    new = [[-3.0, -1.0, -2.0], [2.0, 0.0, 1.0]]
    assert [predictor.predict(new).names(row) for row in (0, 1)] == [[], ["a", "c"]]
    assert [predictor.predict(new, non_empty=True).names(row) for row in (0, 1)] == [["b"], ["a", "c"]]


def test_an_infinite_logit_still_counts_as_a_label():
    logits = torch.tensor([[math.inf, 0.0]] * 9)
    scores = ct.RecallPredictor().scores(logits, torch.ones(9, 2))
    assert ct.RecallPredictor().calibrate(logits + 1, torch.ones(9, 2)).covered(scores).tolist() == [0.5] * 9


def test_rows_without_labels_need_no_list():
    predictor = ct.RecallPredictor().calibrate(torch.zeros(20, 3), torch.zeros(20, 3))
    lists = predictor.predict(torch.full((1, 3), math.inf))
    assert not lists.possible.any()
    assert lists.recall(torch.zeros(1, 3)).tolist() == [1.0]


@pytest.mark.parametrize("rule", [ct.RecallPredictor, ct.BinaryRelevancePredictor])
def test_bad_input_names_its_cause(rule):
    logits, target = rows(100)
    cases = {
        "inputs must be": lambda: rule("odds"),
        "label_names": lambda: rule(label_names=["a", "a"]),
        r"outside \[0, 1\]": lambda: rule("probabilities").calibrate(logits, target),
        "other than 0 and 1": lambda: rule().calibrate(logits, 2 * target),
        r"target has shape \(100, 5\)": lambda: rule().calibrate(logits, target[:, 1:]),
        r"preds has shape \(100,\)": lambda: rule().calibrate(logits[:, 0], target[:, 0]),
        "2 labels": lambda: rule(label_names=["a", "b"]).calibrate(logits, target),
        "6 labels": lambda: rule().calibrate(logits, target).predict(logits[:, 1:]),
        "scores has shape": lambda: rule().calibrate_scores(logits[:, 0]),
        "label_names=": lambda: rule().calibrate(logits, target).predict(logits).names(0),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
