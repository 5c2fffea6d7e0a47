import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy import stats

import conformal_torch as ct
from benchmarks.decision_bounds import ALPHA, SOURCES, selective_outcome
from conformal_torch.core.columns import AnswerOptions, records
from conformal_torch.rules.selective_bound import DeferredRows, _binomial_p_values, acceptance_cutoff

pytestmark = pytest.mark.filterwarnings("error")
NAMES = ["a", "b", "c", "d"]
SCORE = ct.InteractionScore(mu=torch.zeros(4, 4), label_names=NAMES)
ALL = torch.tensor(list(itertools.product([False, True], repeat=4)))


def rows(n, seed=0, spread=8.0):
    """Honest logits, of rows from easy to hard."""
    generator = torch.Generator().manual_seed(seed)
    logits = spread * torch.rand(n, 1, generator=generator) * (1 + torch.rand(n, 4, generator=generator))
    logits = (logits * torch.randn(n, 4, generator=generator).sign()).double()
    return logits, torch.bernoulli(logits.sigmoid(), generator=generator)


@pytest.mark.parametrize("alpha", [0.01, 0.3])
def test_the_running_p_values_are_binomial_tails(alpha):
    mistakes = np.concatenate([[0], (np.random.default_rng(0).random(50_000) < alpha).cumsum()])
    for shifted in (mistakes, mistakes + 1, (mistakes - 1).clip(0)):
        expected = stats.binom.cdf(shifted, np.arange(len(shifted)), alpha)
        np.testing.assert_allclose(_binomial_p_values(torch.tensor(shifted).double(), alpha), expected, atol=1e-9)


@pytest.mark.parametrize("name", list(SOURCES)[:4])
def test_the_error_limit_is_broken_no_more_often_than_the_confidence_allows(name):
    random = np.random.default_rng(0)
    error, accepted = np.array([selective_outcome(SOURCES[name], 600, 0.2, random) for _ in range(250)]).T
    assert (error > ALPHA).sum() <= stats.binom.ppf(0.999, 250, 0.2)
    # The bound is not kept by doing nothing.
    assert (error > ALPHA).mean() > 0.08 if "just over" in name else accepted.mean() > 0.05


@pytest.mark.parametrize("seed", range(6))
def test_deferred_rows_left_out_in_turn_are_covered_at_their_level(seed):
    # By exchangeability this share is the coverage itself, so there is no sampling error. Odd seeds have ties.
    random = np.random.default_rng(seed)
    probability = random.random(80).round(1 if seed % 2 else 9)
    wrong = random.random(80) < 0.8 * (1 - probability)
    order = np.lexsort((~wrong, -probability))
    table = torch.tensor(np.stack([wrong * random.random(80) / (1.1 - probability), probability, wrong]))[:, order]
    others = [table[:, torch.arange(80) != row] for row in range(80)]
    deferred = [row for row in range(80) if table[1, row] <= acceptance_cutoff(*others[row][1:], 0.3, 0.2)]
    assert 10 < len(deferred) < 80
    covered = []
    for row in deferred:
        compared = DeferredRows.of(*others[row], 0.3, 0.2)
        fair = table[0, [each for each in deferred if each != row]]
        assert compared.p_values(table[0, [row]]) >= (1 + (fair >= table[0, row]).sum()).double() / len(deferred)
        covered.append(bool(table[0, row] <= compared.threshold(Fraction(1, 5))))
    assert 0.8 <= np.mean(covered) < 1


def test_both_promises_hold_on_new_rows_and_the_answer_agrees_with_brute_force():
    predictor = ct.SelectivePredictor(SCORE, deferred_alpha=0.2).calibrate(*rows(4000))
    logits, target = rows(6000, 1)
    answer = predictor.predict(logits, alpha=0.05)
    assert torch.equal(answer.best, logits > 0)
    torch.testing.assert_close(answer.probability, logits.abs().sigmoid().prod(dim=1), atol=1e-5, rtol=0)
    assert torch.equal(answer.accepted, answer.probability > predictor.cutoff(0.05))
    assert answer.accepted.double().mean() > 0.6
    assert 0.945 < answer.right(target)[answer.accepted].double().mean() < 0.97
    assert 0.77 < answer.contains(target)[~answer.accepted].double().mean() < 0.85
    assert (answer[answer.accepted].log_size() == 0).all() and answer.contains(answer.best).all()

    scores = predictor.scores(logits, target)
    torch.testing.assert_close(predictor.outcomes(scores, alpha=0.05), answer.promise.outcomes(answer, target))
    share = predictor.side_shares(scores, alpha=0.05)["deferred_coverage"]
    assert share.alpha == 0.2 and torch.equal(share.outcomes.weight.bool(), ~answer.accepted)
    assert torch.equal(share.outcomes.value.bool(), answer.contains(target))

    some = answer[~answer.accepted][:40]
    members = some.sets.members(16)
    inside = torch.stack([some.contains(labels.expand(40, -1)) for labels in ALL], dim=1)
    assert [sorted(members[row].tolist()) for row in range(40)] == [ALL[row].tolist() for row in inside]
    assert all((members.p_values(row)[1:] > 0.2).all() for row in range(40))


def test_deferred_rows_get_the_adaptive_sets_of_the_same_fit():
    logits, target = rows(200, 2)
    score = ct.LearnedInteractionScore().fit(preds=logits, target=target)
    plain, adaptive = (ct.SelectivePredictor(each).calibrate(*rows(500)) for each in (score, score.with_adaptive()))
    answer = plain.predict(logits[:50], alpha=0.05)
    expected = score.with_adaptive().region(logits[:50], answer.threshold)
    assert 0 < answer.accepted.sum() < 50 and torch.equal(answer.log_size(), expected.log_size())
    assert plain.threshold(0.05) == adaptive.threshold(0.05)


def test_groups_files_and_batches_change_no_decision(tmp_path):
    (logits, target), new = rows(1000), rows(80, 1)[0]
    predictor = ct.SelectivePredictor(SCORE, 0.8, 0.2).calibrate(logits, target, groups=["x", "y"] * 500)
    predictor.save(tmp_path / "file")
    loaded, options = ct.load(tmp_path / "file"), AnswerOptions(NAMES)
    assert (loaded.confidence, loaded.deferred_alpha) == (0.8, 0.2)
    answer = loaded.predict(new, alpha=0.05, groups=["x", "y"] * 40)
    for first in (0, 1):
        alone = ct.SelectivePredictor(SCORE, 0.8, 0.2).calibrate(logits[first::2], target[first::2])
        expected = alone.predict(new[first::2], alpha=0.05)
        assert 0 < expected.accepted.sum() < 40
        assert records(answer[first::2].columns(options)) == records(expected.columns(options))
    assert loaded.threshold(0.05) == ct.SelectivePredictor(SCORE, 0.8, 0.2).calibrate(logits, target).threshold(0.05)


def test_a_weak_model_accepts_nothing_and_says_what_is_within_reach():
    predictor = ct.SelectivePredictor(SCORE).calibrate(*rows(500, spread=1.5))
    reachable, new = predictor.reachable_alpha(), rows(300, 1, spread=1.5)[0]
    with pytest.warns(ct.ConformalWarning, match=f"no row is accepted.* alpha={reachable} is within reach"):
        answer = predictor.predict(new, alpha=0.05)
    assert not answer.accepted.any() and answer.threshold.isfinite().all()
    assert predictor.predict(new, alpha=reachable).accepted.any()


def test_too_few_rows_decide_nothing_and_the_number_needed_is_enough():
    sure, truth = [[30.0] * 4], [[1] * 4]
    assert math.ceil(math.log(0.1) / math.log(0.95)) == 45
    with pytest.warns(ct.ConformalWarning, match="at least 45 calibration rows, but there are 44"):
        assert not ct.SelectivePredictor(SCORE).calibrate(sure * 44, truth * 44).predict(sure, alpha=0.05).accepted
    assert ct.SelectivePredictor(SCORE).calibrate(sure * 45, truth * 45).predict(sure, alpha=0.05).accepted


def test_too_few_deferred_rows_give_the_whole_space():
    predictor = ct.SelectivePredictor(SCORE)
    predictor.calibrate([[30.0] * 4] * 50 + [[-0.1] * 4] * 8, [[1] * 4] * 58)
    with pytest.warns(ct.ConformalWarning, match="deferred rows need at least 9 calibration rows"):
        answer = predictor.predict([[30.0] * 4, [-0.1] * 4])
    assert answer.accepted.tolist() == [True, False] and answer.threshold[1] == math.inf


@pytest.mark.parametrize("rule", [ct.SelectivePredictor, ct.PrecisionPredictor])
def test_bad_arguments_are_refused(rule):
    for confidence in (0, 1, 90, -0.1, math.nan, "0.9", None):
        with pytest.raises(ValueError, match="confidence must be"):
            rule(SCORE, confidence)
    with pytest.raises(ValueError, match="_alpha must be"):
        rule(SCORE, 0.9, 1.5)
    for score in (ct.EllipsoidScore(), ct.RecallPredictor().score, "learned"):
        with pytest.raises(ValueError, match="needs a score of labels"):
            rule(score)
    with pytest.raises(ValueError, match=r"scores has shape \(50,\)"):
        rule(SCORE).calibrate_scores(torch.zeros(50))
