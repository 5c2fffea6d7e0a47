import re

import numpy as np
import pytest
import torch
from scipy import stats

import conformal_torch as ct
from benchmarks.decision_bounds import ALPHA, SOURCES, precision_outcome
from tests.rules.test_selective import SCORE, rows

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("name", SOURCES)
def test_the_error_limit_is_broken_no_more_often_than_the_confidence_allows(name):
    random = np.random.default_rng(0)
    error, decided = np.array([precision_outcome(SOURCES[name], 1500, 0.2, random) for _ in range(80)]).T
    assert (error > ALPHA).sum() <= stats.binom.ppf(0.999, 80, 0.2)
    if "honest" in name or "together" in name:
        assert decided.mean() > 0.15  # With endless calibration rows it would be a half.


def test_labels_that_err_together_would_fool_a_test_that_counts_labels():
    random, source = np.random.default_rng(0), SOURCES["just over the limit everywhere"]
    together = type(source)(source.stated, source.error, lambda stated: np.full_like(stated, 30))
    naive = [stats.binom.cdf(30 * together.draw(500, random)[1].sum(), 30 * 500, ALPHA) < 0.1 for _ in range(150)]
    broken = [precision_outcome(together, 500, 0.1, random)[0] > ALPHA for _ in range(150)]
    assert np.mean(broken) < 0.1 < 0.3 < np.mean(naive)


def test_yes_no_and_check_each_keep_their_promise_on_new_rows():
    predictor = ct.PrecisionPredictor(SCORE, recall_alpha=0.01).calibrate(*rows(4000, spread=4))
    logits, target = rows(6000, 1, spread=4)
    answer = predictor.predict(logits, alpha=0.05)
    assert torch.equal(answer.certain, answer.probabilities > predictor.cutoff(0.05)) and predictor.cap(0.05) >= 4
    assert 0.948 < target[answer.certain].mean() < 0.965
    assert 0.985 < answer.recall(target).mean() < 0.995
    assert (answer.possible >= answer.certain).all() and answer.undecided.any() and not answer.possible.all()

    scores = predictor.scores(logits, target)
    torch.testing.assert_close(predictor.outcomes(scores, alpha=0.05), answer.promise.outcomes(answer, target))
    shares = predictor.side_shares(scores, alpha=0.05)
    value, weight = shares["asserted"].outcomes
    assert value @ weight / weight.sum() == pytest.approx(target[answer.certain].sum() / target.sum())
    assert torch.equal(shares["recall"].outcomes.value, answer.recall(target)) and shares["recall"].alpha == 0.01


def test_asserted_labels_are_possible_even_below_the_cutoff_of_recall():
    predictor, (logits, target) = ct.PrecisionPredictor(SCORE, recall_alpha=0.6).calibrate(*rows(1000)), rows(200, 1)
    answer = predictor.predict(logits)
    assert torch.equal(answer.certain, answer.possible) and answer.accepted.all()
    assert torch.equal(predictor.covered(predictor.scores(logits, target)), answer.recall(target))


def test_a_row_asserts_its_likeliest_labels_up_to_the_cap():
    logits = torch.linspace(12, 6, 40).expand(100, -1)
    predictor = ct.PrecisionPredictor(ct.InteractionScore(mu=torch.zeros(40, 40))).calibrate(logits, logits > 0)
    answer = predictor.predict(logits[:1])
    assert 1 <= predictor.cap() < 32
    assert answer.certain[0].tolist() == [label < predictor.cap() for label in range(40)]


def test_too_few_rows_assert_nothing_and_the_number_needed_is_enough():
    def asserted(n):
        sure = [[30.0, -30, -30, -30]]
        return int(ct.PrecisionPredictor(SCORE).calibrate(sure * n, [[1, 0, 0, 0]] * n).predict(sure).certain.sum())

    with pytest.warns(ct.ConformalWarning, match="needs at least") as said:
        assert asserted(5) == 0
        needed = int(re.search(r"at least (\d+)", str(said[0].message))[1])
        assert asserted(needed - 1) == 0
    assert asserted(needed) == 1


def test_a_weak_model_asserts_nothing_and_says_what_is_within_reach():
    predictor, new = ct.PrecisionPredictor(SCORE).calibrate(*rows(500, spread=0.5)), rows(300, 1, spread=0.5)[0]
    with pytest.warns(ct.ConformalWarning, match=f"no label is asserted.* alpha={predictor.reachable_alpha()} is"):
        assert not predictor.predict(new).certain.any()
    assert predictor.predict(new, alpha=predictor.reachable_alpha()).certain.any()
