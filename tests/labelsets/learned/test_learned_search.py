"""Every search of the learned score, against trying each combination."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import conformal_torch as ct
from tests.labelsets.learned.synthetic import every_combination, every_score, fitted, topic_rows

ROWS = 19  # More than the rows that the C++ code takes side by side.


class Case:
    def __init__(self, n_labels, rows, train_rows, adaptive=False):
        self.score = fitted(n_labels, rows, train_rows, adaptive=adaptive)
        self.logits = topic_rows(ROWS, n_labels, 2)[0]
        self.logits[:4] = torch.tensor([[0.0], [math.inf], [-math.inf], [3.0]])
        self.combinations, self.scores = every_combination(n_labels), every_score(self.score, self.logits)
        self.predictor = ct.ConformalPredictor(self.score).calibrate(*topic_rows(99, n_labels, 3))

    def thresholds(self):
        """Exactly on a combination's score, just below it, and at both extremes."""
        ranked = self.scores.sort(dim=1).values
        for share in (0, 0.02, 0.2, 0.7, 1):
            exact = ranked[:, round(share * (ranked.shape[1] - 1))]
            yield exact
            yield exact.nextafter(torch.tensor(-math.inf).double())
        yield torch.full((ROWS,), math.inf).double()
        yield torch.full((ROWS,), -math.inf).double()

    def score_of(self, row, members):
        places = (members.long() << torch.arange(members.shape[1]).flip(0)).sum(dim=1)
        assert len(places.unique()) == len(places)
        return self.scores[row, places]


PLAIN = [(1, 50, 50), (3, 200, 200), (9, 300, 300), (10, 3, 40), (7, 0, 0)]
ADAPTIVE = [(7, 100, 20, True), (4, 0, 0, True)]


@pytest.fixture(scope="module", params=PLAIN + ADAPTIVE, ids=str)
def case(request):
    return Case(*request.param)


@pytest.mark.parametrize("limit", [0, 1, 7, 2000])
def test_members_are_the_best_combinations_within_the_threshold(case, limit):
    for threshold in case.thresholds():
        members = case.score.region(case.logits, threshold).members(limit)
        assert members.ranked.all()
        for row in range(ROWS):
            expected = case.scores[row][case.scores[row] <= threshold[row]].sort().values
            assert members.scores(row).equal(expected[:limit])
            assert case.score_of(row, members[row]).equal(expected[:limit])
            assert members.counts[row] == len(expected[:limit])
            assert members.complete[row] == (len(expected) <= limit)


@pytest.mark.parametrize("algorithm", ["ecp", "caecp", "pbecp"])
def test_the_papers_algorithms_find_the_same_members(case, algorithm):
    sets = case.score.region(case.logits, case.scores.quantile(0.1, dim=1, interpolation="lower"))
    expected, found = sets.members(2000), sets.members(2000, algorithm)
    for row in range(ROWS):
        assert sorted(found.indices(row)) == sorted(expected.indices(row))


def test_counts_and_sizes_are_exact(case):
    for threshold in case.thresholds():
        sets, expected = case.score.region(case.logits, threshold), (case.scores <= threshold[:, None]).sum(dim=1)
        for limit in (0, 5, 10_000):
            count = sets.count(limit)
            assert count.value.equal(expected.clamp(max=limit))
            assert count.complete.equal(expected <= limit)
        assert sets.size().exact.all()
        torch.testing.assert_close(sets.log_size(), expected.double().log(), rtol=0, atol=1e-12)


def test_bounds_are_the_labels_in_every_member_and_in_some(case):
    for threshold in case.thresholds():
        bounds = case.score.region(case.logits, threshold).label_bounds()
        assert bounds.complete.all()
        for row in range(ROWS):
            members = case.combinations[case.scores[row] <= threshold[row]]
            assert bounds.possible[row].equal(members.any(dim=0))
            assert bounds.certain[row].equal(members.any(dim=0) & members.all(dim=0))


def test_label_p_values_are_those_of_the_best_combination(case):
    n_labels = case.logits.shape[1]
    found = case.predictor.predict(case.logits).label_p_values()
    for label in range(n_labels):
        for state, p_values in ((True, found.on), (False, found.off)):
            best = case.scores.masked_fill(case.combinations[:, label] != state, math.inf).argmin(dim=1)
            assert p_values[:, label].equal(case.predictor.p_value(case.logits, case.combinations[best]))
    assert case.score.lowest(case.logits).equal(case.scores.min(dim=1).values)


def test_explanations_exclude_exactly_the_pairs_that_no_member_has(case):
    sets = case.predictor.predict(case.logits)
    for row, explanation in enumerate(sets.explain()):
        members = case.combinations[case.scores[row] <= sets.threshold[row]]
        compared = [int(name) for name in explanation.possible[:6]]
        apart = {(i, j) for i in compared for j in compared if i < j and not members[:, [i, j]].all(dim=1).any()}
        assert {tuple(sorted(map(int, pair))) for pair in explanation.exclusions} == apart


def test_label_probabilities_are_the_joint_models_within_the_mass_left_out(case):
    shares = (-every_score(case.score.with_adaptive(False), case.logits)).softmax(dim=1)
    for limit in (1, 20, 2000):
        found = case.score.label_probabilities(case.logits, limit)
        listed = shares.sort(dim=1, descending=True).values[:, :limit].sum(dim=1)
        assert (found.left_out >= 1 - listed - 1e-9).all()
        assert (found.left_out - (1 - listed)).median() < 0.1
        errors = (found.probabilities - shares @ case.combinations.double()).abs().amax(dim=1)
        assert (errors <= found.left_out + 1e-9).all()
        torch.testing.assert_close(found.best_probability, shares.amax(dim=1) / listed)
        assert case.score.score(case.logits, found.best).equal(case.scores.amin(dim=1))


def test_a_search_that_is_cut_short_says_so_and_errs_on_the_safe_side():
    case = Case(10, 200, 200)
    threshold = case.scores.quantile(0.6, dim=1)
    sets, expected = case.score.region(case.logits, threshold), (case.scores <= threshold[:, None]).sum(dim=1)
    count, members = sets.count(max_steps=30), sets.members(1000, max_steps=30)
    assert not count.complete.any()
    assert not members.complete.any()
    assert (count.value <= expected).all()
    for row in range(ROWS):
        assert members.counts[row] == len(members[row])
        assert case.score_of(row, members[row]).equal(members.scores(row))
        assert (members.scores(row) <= threshold[row]).all()
    rough, exact = sets.label_bounds(max_steps=1), sets.label_bounds()
    assert (rough.possible >= exact.possible).all()
    assert (rough.certain <= exact.certain).all()


def test_estimated_sizes_are_close_to_the_count():
    sets = fitted(30).region(topic_rows(12, 30, 2)[0], 16.0)
    count, size = sets.count(), sets.size(max_steps=100)
    assert count.complete.all()
    assert not size.exact.any()
    assert ((size.log_size - count.value.log()).abs() < 0.05 + 4 * size.standard_error).all()
    assert size.standard_error.max() < 0.2


def family_rows(n, seed):
    """Each row has about half the labels of one of four families, and its logits hardly say which."""
    random = np.random.default_rng(seed)
    labels = (random.integers(4, size=(n, 1)) == np.arange(76) // 19) & (random.random((n, 76)) < 0.5)
    return 0.1 * labels + random.normal(-2, 0.5, labels.shape), labels


@pytest.fixture(scope="module")
def family_score():
    logits, labels = family_rows(150, 0)
    return ct.LearnedInteractionScore().fit(preds=logits, target=labels, train_target=family_rows(400, 1)[1])


@pytest.mark.parametrize("adaptive", [False, True])
def test_stated_errors_hold_where_families_of_labels_exclude_each_other(family_score, adaptive):
    score = family_score.with_adaptive(adaptive)
    sets = ct.ConformalPredictor(score).calibrate(*family_rows(200, 2)).predict(family_rows(3, 3)[0])
    count = sets.count(10**8)
    assert count.complete.all()
    assert all(sets.bounds()[1].reshape(3, 4, -1).any(dim=2).sum(dim=1) > 1)
    for size in (sets.size(), sets.quick_size()):
        assert not size.exact.any()
        assert size.standard_error.max() < 0.2
        assert ((size.log_size - count.value.log()).abs() < 4 * size.standard_error).all()


def test_stored_and_copied_scores_are_identical(case, tmp_path):
    case.predictor.save(tmp_path / "conformal.safetensors")
    loaded = ct.load(tmp_path / "conformal.safetensors").score
    # Trainers deep-copy callbacks, and pickle them for the processes that they spawn.
    for twin in (loaded, copy.deepcopy(case.score), pickle.loads(pickle.dumps(case.score))):
        assert every_score(twin, case.logits).equal(case.scores)


def test_a_row_depends_neither_on_its_place_in_the_batch_nor_on_the_threads(case):
    sets = case.predictor.predict(case.logits.repeat(5, 1))
    members = sets.members(workers=3)
    for row in (0, 5, 18):
        alone = case.predictor.predict(case.logits[row : row + 1]).members(workers=1)
        for place in range(row, len(sets), ROWS):
            assert members.indices(place) == alone.indices(0)
            assert members.scores(place).equal(alone.scores(0))
