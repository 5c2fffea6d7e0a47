"""What `adaptive=True` changes. Its searches are checked against every combination in test_learned_search.py."""

import numpy as np
import pytest
import torch

import conformal_torch as ct
from tests.labelsets.learned.synthetic import every_score, fitted, topic_rows


@pytest.fixture(scope="module")
def plain():
    return fitted(8, 200, 30)


def test_it_measures_from_the_best_combination_on_a_scale_that_widens(plain):
    logits = torch.cat([topic_rows(30, 8, 2)[0], 9 * torch.randn(10, 8, generator=torch.Generator().manual_seed(0))])
    scores = every_score(plain, logits)
    best = scores.min(dim=1, keepdim=True).values
    assert every_score(plain.with_adaptive(), logits).equal((scores - best) / (1 + best.clamp(min=0) / 4))


def test_the_twin_is_the_score_that_fitting_gives_and_leaves_the_first_alone(plain):
    rows = topic_rows(50, 8, 2)
    before, twin = plain.score(*rows), plain.with_adaptive()
    assert repr(twin) == "LearnedInteractionScore(adaptive=True)"
    assert twin.score(*rows).equal(fitted(8, 200, 30, adaptive=True).score(*rows))
    assert plain.score(*rows).equal(before)
    assert twin.with_adaptive(False).score(*rows).equal(before)
    with pytest.raises(AttributeError):
        twin.adaptive = False
    with pytest.raises(ValueError, match="adaptive must be True or False"):
        ct.LearnedInteractionScore(adaptive="no")


def mixed_rows(n, seed):
    """Labels follow their logits, which are much sharper in some rows than in others."""
    random = np.random.default_rng(seed)
    logits = random.uniform(1, 5, (n, 1)) * random.normal(-1, 1, (n, 12))
    return torch.tensor(logits), torch.tensor(random.logistic(logits) > 0)


def test_easy_and_hard_rows_are_covered_more_evenly():
    logits, labels = mixed_rows(300, 0)
    plain = ct.LearnedInteractionScore().fit(preds=logits, target=labels)
    logits, labels = mixed_rows(5000, 4)
    by_difficulty = plain.lowest(logits).argsort()

    def spread(score):
        sets = ct.ConformalPredictor(score).calibrate(*mixed_rows(2000, 3)).predict(logits, alpha=0.2)
        fifths = sets.contains(labels)[by_difficulty].double().reshape(5, -1).mean(dim=1)
        assert fifths.mean() == pytest.approx(0.8, abs=0.03)
        return fifths.max() - fifths.min()

    assert spread(plain.with_adaptive()) < spread(plain) / 2


@pytest.mark.parametrize(("name", "median"), [("arxiv", 28), ("asrs", 290)])
def test_real_sets_cover_every_fifth_of_the_rows(real_scores, name, median):
    data, score = real_scores(name)
    predictor = ct.ConformalPredictor(score.with_adaptive())
    sets = predictor.calibrate(data["calibration_logits"], data["calibration_labels"]).predict(data["test_logits"])
    covered = sets.contains(data["test_labels"])[score.lowest(data["test_logits"]).argsort()]
    assert all(0.86 <= fifth.mean() <= 0.94 for fifth in np.array_split(covered.numpy(), 5))
    assert sets.count().value.median() <= median
