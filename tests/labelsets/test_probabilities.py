"""Label probabilities, against sums over all 2^c combinations."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import conformal_torch as ct
from tests.labelsets.brute_force import all_combinations, cases


def check(found, combinations, scores, limit):
    weights = np.exp(scores.min() - scores)
    shares, listed = weights / weights.sum(), np.sort(weights)[::-1][:limit].sum()
    left_out = found.left_out.item()
    assert 1 - listed / weights.sum() - 1e-6 <= left_out <= 1
    assert np.abs(found.probabilities[0].numpy() - shares @ combinations).max() <= left_out + 1e-6
    assert found.best_probability.item() == pytest.approx(1 / listed)
    assert scores[(combinations == found.best[0].numpy()).all(axis=1)] == scores.min()
    assert found.complete.item() and (found.probabilities > 0).all()
    return left_out - (1 - listed / weights.sum())


@settings(max_examples=150)
@given(cases(), st.sampled_from([1, 5, 40, 1000]))
def test_the_mass_left_out_bounds_the_error(case, limit):
    check(case.sets.label_probabilities(limit), case.combinations, case.scores, limit)


@pytest.fixture(scope="module", params=[ct.InteractionScore, ct.LearnedInteractionScore])
def fitted(request):
    rng = np.random.default_rng(0)
    common = rng.random((30, 12)) < 0.2
    labels = common[rng.integers(30, size=700)] ^ (rng.random((700, 12)) < 0.002)
    logits = 3.0 * labels - 3 + rng.normal(size=labels.shape)
    return request.param().fit(preds=logits[:300], target=labels[:300], train_target=labels[300:650]), logits[650:]


def test_probabilities_are_normalised_over_the_best_combinations(fitted):
    score, logits = fitted
    combinations = all_combinations(12)
    for row in logits[:5]:
        scores = score.score(np.tile(row, (4096, 1)), combinations).numpy()
        found, best = score.label_probabilities(row[None], 20), scores.argsort()[:20]
        check(found, combinations, scores, 20)
        weights = np.exp(-scores) / np.exp(-scores[best]).sum()
        listed, own_best = weights[best] @ combinations[best], (weights[:, None] * combinations).max(axis=0)
        np.testing.assert_allclose(found.probabilities[0], np.where(listed > 0, listed, own_best))


def test_probabilities_depend_on_the_row_alone(fitted):
    score, logits = fitted
    together = score.region(logits, 0.0).label_probabilities(workers=3)
    alone = zip(*(score.label_probabilities(row[None]) for row in logits), strict=True)
    assert all(torch.equal(field, torch.cat(rows)) for field, rows in zip(together, alone, strict=True))
    assert score.label_probabilities(logits[:0]).probabilities.shape == (0, 12)
    with pytest.raises(ValueError, match="limit must be a whole number from 1"):
        score.label_probabilities(logits, 0)
