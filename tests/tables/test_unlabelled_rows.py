"""Rows that nobody has labelled yet are asked about, and rows that truly have no label are not."""

import numpy as np
import pytest
from scipy import special, stats

from conformal_torch.core import unlabelled
from conformal_torch.core.unlabelled import FALSE_REFUSALS, LabelCounts


def rows(count, mean=-2.0, spread=3.0, labels=8, seed=0):
    random = np.random.default_rng(seed)
    logits = random.normal(mean, spread, (count, labels))
    return logits, random.logistic(logits) > 0


@pytest.mark.parametrize(("count", "share"), [(100, 0.7), (1000, 0.3), (5000, 0.2), (50, 1.0)])
def test_unlabelled_rows_are_noticed_from_logits_and_from_probabilities(count, share):
    logits, target = rows(count)
    assert LabelCounts.of(logits, target, "logits").looks_unlabelled() is None
    target[: int(share * count)] = False
    halves = [LabelCounts.of(special.expit(logits[at::2]), target[at::2], "probabilities") for at in (0, 1)]
    reason = LabelCounts.of(logits, target, "logits").looks_unlabelled()
    assert "the model gives a label" in reason and (halves[0] + halves[1]).looks_unlabelled() == reason


@pytest.mark.parametrize("mean", [-7, -4, -1])
@pytest.mark.parametrize("labels", [3, 30])
def test_models_that_are_too_sure_or_useless_raise_no_doubt(mean, labels):
    logits, target = rows(20_000, mean, 2.0, labels)
    for outputs in 4 * logits, logits + 2, logits + 5, logits[::-1] + 3:
        assert LabelCounts.of(outputs, target, "logits").looks_unlabelled() is None


def test_the_training_labels_decide_where_there_are_any():
    logits, target = rows(1000)
    target[:400] = False
    assert LabelCounts.of(logits, target, "logits").looks_unlabelled(LabelCounts(5000, 2000)) is None
    assert "2% of the training rows" in LabelCounts(1000, 150).looks_unlabelled(LabelCounts(5000, 100))
    assert (
        LabelCounts.of(np.full((1, 3), 30.0), np.zeros((1, 3), bool), "logits").looks_unlabelled(LabelCounts(10**9))
        is None
    )


def test_the_bound_on_a_tail_holds():
    for trials in 1, 10, 300:
        for chance in 0.05, 0.3, 0.9:
            for hits in range(0, trials + 1, 1 + trials // 40):
                assert unlabelled._tail(hits, trials, chance) >= stats.binom.sf(hits - 1, trials, chance) * (1 - 1e-9)


def test_false_refusals_are_rarer_than_stated():
    """The worst model that the test allows, with training rows like the others."""
    random, refused = np.random.default_rng(0), 0
    for count in 15, 60, 400:
        for empty, trained in random.binomial(count, 0.25, (15_000, 2)).tolist():
            sure = [[count, empty, 0.1 * count, count - empty, 0]] * 3 + [[0] * 5]
            refused += bool(LabelCounts(count, empty, sure).looks_unlabelled())
            refused += bool(LabelCounts(count, empty, sure).looks_unlabelled(LabelCounts(count, trained, sure)))
    assert refused <= 45_000 * 3 * FALSE_REFUSALS < 2
