import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import conformal_torch as ct
from tests.labelsets.brute_force import ALGORITHMS, all_combinations, as_sets, cases, formula, random_mu


@given(cases(extreme=False))
def test_scores_follow_the_papers_formula(case):
    expected = formula(case.logits, case.combinations, case.score.phi, case.score.weight, case.mu)
    np.testing.assert_allclose(case.scores, expected, rtol=0, atol=1e-9)


@settings(max_examples=400)
@given(cases())
def test_every_algorithm_lists_exactly_the_members_best_first(case):
    for algorithm in ALGORITHMS:
        members = case.sets.members(algorithm=algorithm)
        assert members.complete.all() and members.ranked.all()
        assert len(members[0]) == len(case.members)
        assert set(as_sets(members[0])) == set(as_sets(case.members))
        assert members.scores(0).tolist() == sorted(case.scores[case.scores <= case.threshold])
        assert torch.equal(members.scores(0), case.score.score(np.tile(case.logits, (len(members[0]), 1)), members[0]))


@settings(max_examples=400)
@given(cases(), st.integers(0, 40))
def test_a_limit_keeps_the_best_members(case, limit):
    inside = sorted(case.scores[case.scores <= case.threshold])
    for algorithm in ALGORITHMS:
        members = case.sets.members(limit, algorithm)
        assert members.scores(0).tolist() == inside[:limit]
        assert len(set(as_sets(members[0]))) == len(inside[:limit])
        assert torch.equal(members.scores(0), case.score.score(np.tile(case.logits, (len(members[0]), 1)), members[0]))
        assert members.complete.item() == (len(inside) <= limit)


@settings(max_examples=400)
@given(cases(), st.integers(1, 9))
def test_the_best_few_of_all_combinations(case, limit):
    everything = case.score.region(np.reshape(case.logits, (1, -1)), np.inf)
    members = everything.members(limit)
    assert members.scores(0).tolist() == sorted(case.scores)[:limit]
    assert members.complete.item() == (len(case.scores) <= limit)
    if case.scores.max() < 2**24:  # Ties come in the same order as from a search that starts with every label.
        assert members.indices(0) == everything.members().indices(0)[:limit]


@settings(max_examples=300)
@given(cases(), st.integers(0, 40))
def test_counts_and_sizes(case, limit):
    size = len(case.members)
    assert [each.item() for each in case.sets.count()] == [size, True]
    assert [each.item() for each in case.sets.count(limit)] == [min(size, limit), size <= limit]
    assert case.sets.size().exact.item()
    assert case.sets.log_size().exp().item() == pytest.approx(size)


@settings(max_examples=400)
@given(cases())
def test_bounds(case):
    certain, possible, complete = case.sets.label_bounds()
    assert complete.item()
    assert possible[0].tolist() == case.members.any(axis=0).tolist()
    assert certain[0].tolist() == (case.members.all(axis=0) & (len(case.members) > 0)).tolist()


@settings(max_examples=300)
@given(cases())
@pytest.mark.filterwarnings("ignore:the score was fitted on the same rows")  # With one label, they can be.
def test_label_p_values_are_the_best_of_each_half(case):
    rows = np.tile(case.logits, (len(case.scores), 1))
    predictor = ct.ConformalPredictor(case.score).calibrate(rows, case.combinations)
    p = predictor.p_value(rows, case.combinations).numpy()[:, None]
    on, off, complete = predictor.predict(rows[:1], alpha=0.5).label_p_values()
    assert complete.item()
    assert on[0].tolist() == np.where(case.combinations, p, 0).max(axis=0).tolist()
    assert off[0].tolist() == np.where(case.combinations, 0, p).max(axis=0).tolist()


@settings(max_examples=300)
@given(cases(max_labels=11), st.integers(1, 300))
def test_a_small_budget_is_flagged_and_errs_on_the_safe_side(case, steps):
    inside = sorted(case.scores[case.scores <= case.threshold])
    value, complete = case.sets.count(max_steps=steps)
    assert value.item() == len(inside) if complete else value.item() <= len(inside)
    for algorithm in ALGORITHMS:
        members = case.sets.members(20, algorithm, max_steps=steps)
        listed = as_sets(members[0])
        assert len(set(listed)) == len(listed) and set(listed) <= set(as_sets(case.members))
        assert not members.ranked.item() or members.scores(0).tolist() == inside[:20]
        assert not members.complete.item() or len(listed) == len(inside)
    certain, possible, complete = case.sets.label_bounds(max_steps=steps)
    assert case.members[:, certain[0].numpy()].all() and not case.members[:, ~possible[0].numpy()].any()
    assert not complete.item() or possible[0].tolist() == case.members.any(axis=0).tolist()


@given(cases(extreme=False))
def test_explanations(case):
    (explanation,) = case.sets.explain(top=3)
    members = case.members
    doubtful = [int(name) for name in explanation.possible]
    assert set(doubtful) == set(np.flatnonzero(members.any(axis=0) & ~members.all(axis=0)))
    assert explanation.best == case.sets.members(3).names(0) or len(set(case.scores)) < len(case.scores)
    compared = [(a, b) for place, a in enumerate(doubtful[:6]) for b in doubtful[place + 1 : 6]]
    apart = {(str(a), str(b)) for a, b in compared if not (members[:, a] & members[:, b]).any()}
    assert set(explanation.exclusions) == apart


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("workers", [1, 2, 7])
def test_a_batch_on_any_number_of_threads(algorithm, workers):
    rng = np.random.default_rng(0)
    mu, logits, combinations = random_mu(rng, 10, "real"), rng.normal(-1, 3, (60, 10)), all_combinations(10)
    sets = ct.InteractionScore(2.0, 1.0, mu=mu).region(logits, 2.5)
    members = sets.members(1024, algorithm, workers=workers)
    for row in range(len(logits)):
        expected = combinations[formula(logits[row], combinations, 2.0, 1.0, mu) <= 2.5]
        assert set(as_sets(members[row])) == set(as_sets(expected))
        alone = sets[row].members(1024, algorithm)
        assert torch.equal(alone[0], members[row]) and alone.generated[0] == members.generated[row]
    assert torch.equal(sets.count(workers=workers).value, members.counts)


@given(st.integers(0, 2**32), st.sampled_from([40, 1500]), st.sampled_from([-30.0, 30.0]))
def test_a_few_doubtful_labels_among_many_decided_ones(seed, labels, decided):
    """Many likely labels, and more than a thousand labels, each take another path through the search."""
    rng = np.random.default_rng(seed)
    doubtful = rng.choice(labels, 9, replace=False)
    logits = np.where(np.arange(labels) < 35, decided, -30.0)
    logits[doubtful] = rng.normal(0, 2, 9)
    train = rng.random((12, labels)) < 0.3
    train[0] = logits == 30
    score = ct.InteractionScore(weight=0.1).fit(target=train)
    combinations = np.tile(logits > 0, (512, 1))
    combinations[:, doubtful] = all_combinations(9)
    scores = score.score(np.tile(logits, (512, 1)), combinations).numpy()
    threshold = rng.choice(scores[scores < scores.min() + 8])
    sets, expected = score.region(logits[None], threshold), combinations[scores <= threshold]
    assert set(as_sets(sets.members()[0])) == set(as_sets(expected))
    assert sets.count().value.item() == len(expected)
    assert sets.members(7).scores(0).tolist() == sorted(scores[scores <= threshold])[:7]
    certain, possible = sets.bounds()
    assert (
        certain[0].tolist() == expected.all(axis=0).tolist() and possible[0].tolist() == expected.any(axis=0).tolist()
    )
