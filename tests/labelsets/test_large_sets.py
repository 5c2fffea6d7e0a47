"""Sets that cannot be listed, against closed forms and exact counts."""

import math
import signal
import threading

import numpy as np
import pytest
import scipy.sparse
import torch

import conformal_torch as ct
from benchmarks.family_sizes import by_families, random_sets
from benchmarks.known_sizes import closed_forms, countable, real


def independent(labels, **options):
    return ct.InteractionScore(mu=torch.sparse_coo_tensor(size=(labels, labels), check_invariants=True), **options)


@pytest.mark.parametrize("known", closed_forms(), ids=lambda known: known.name)
def test_estimates_are_within_a_quarter_of_closed_forms(known):
    size = known.sets.size()
    assert not size.exact.item()
    assert math.exp(size.log_size - known.log_size) == pytest.approx(1, abs=0.25)
    assert abs(size.log_size - known.log_size) <= 5 * size.standard_error + 1e-3


@pytest.mark.parametrize("method", ["size", "quick_size"])
def test_the_stated_error_holds_where_families_exclude_each_other(method):
    five = by_families("five equal families", [[np.zeros(60, int)] * 5], slack=8)
    assert five.log_size.item() == pytest.approx(math.log(5 * 2.0**60))
    stated = 0
    for known in [five, *(known for known in random_sets(seed=100) if "goes with all" not in known.name)]:
        size = getattr(known.sets, method)()
        assert abs(size.log_size - known.log_size) <= 5 * size.standard_error + 0.01, known.name
        assert size.log_size <= known.log_size + 1, known.name
        stated += bool(size.standard_error < 0.5)
    assert stated >= 9


@pytest.mark.parametrize(("families", "labels"), [(100, 20), (3, 300)])
def test_families_that_no_training_row_mixes_are_sized_one_by_one(families, labels):
    score = ct.InteractionScore().fit(target=np.kron(np.eye(families), np.ones((1, labels))))
    size = score.region(np.zeros((1, families * labels)), families * labels * math.log(2) + 1).quick_size()
    assert size.standard_error < 0.05
    assert size.log_size.item() == pytest.approx(math.log(families * (2**labels - 1) + 1), abs=0.05)


def test_small_families_are_counted_with_the_empty_combination_once():
    known = by_families("small", [[np.array([-1, 0, 3]), np.array([2, 2]), np.array([-2]), np.array([1, 9])]], slack=4)
    size = known.sets.size(max_steps=1)
    assert size.exact.item() and size.log_size.item() == pytest.approx(known.log_size.item())


def test_a_size_that_nothing_vouches_for_is_given_as_a_lower_bound():
    # The one label that goes with all others keeps the families from being sized one by one.
    known = by_families("many families", [[np.zeros(20, int)] * 100, [np.zeros(1, int)]], slack=8)
    size = known.sets.quick_size()
    assert size.standard_error.isinf() and size.log_size < known.log_size


def test_estimates_are_within_a_quarter_of_exact_counts():
    for known in countable(rows=4):
        size = known.sets.size(max_steps=1)
        assert not size.exact.any()
        np.testing.assert_allclose((size.log_size - known.log_size).exp(), 1, atol=0.25)


def test_estimates_hold_where_real_labels_form_clusters(real_data):
    for known in real("arxiv", rows=8):
        np.testing.assert_allclose((known.sets.size(max_steps=1).log_size - known.log_size).exp(), 1, atol=0.25)


def test_an_estimate_depends_on_its_row_alone():
    rng = np.random.default_rng(0)
    sets = ct.InteractionScore().fit(target=rng.random((200, 60)) < 0.1).region(rng.normal(0, 0.3, (6, 60)), 45.0)
    together = sets.size(workers=3)
    assert not together.exact.any() and (together.standard_error > 0).all()
    assert together.log_size.tolist() == [sets[row].log_size(workers=1).item() for row in range(6)]


def test_the_best_members_of_a_huge_set_cost_little():
    logits = -torch.rand(1, 130, generator=torch.Generator().manual_seed(0)).double() - 0.01
    members = independent(130).region(logits, 1000.0).members(500)
    sums = np.zeros(1)
    for gain in (-logits[0]).tolist():  # The 500 lowest subset sums, one label at a time.
        sums = np.sort(np.r_[sums, sums + gain])[:500]
    np.testing.assert_allclose(members.scores(0) - members.scores(0)[0], sums, atol=1e-8)
    assert members.ranked.item() and not members.complete.item() and members.generated.item() < 100 * 500


@pytest.mark.parametrize("logit", [0.0, -1.0, 1.0])
def test_ties_do_not_slow_the_best_members(logit):
    members = independent(130).region(torch.full((1, 130), logit), 1000.0).members(1000)
    flips = [0] + [1] * 130 + [2] * 869
    np.testing.assert_allclose(members.scores(0) - members.scores(0)[0], np.multiply(flips, abs(logit)), atol=1e-8)
    assert len(members[0].unique(dim=0)) == 1000
    assert members.ranked.item() and members.generated.item() < 100 * 1000


def test_many_conflicting_likely_labels_are_flagged():
    rng = np.random.default_rng(0)
    score = ct.InteractionScore().fit(target=rng.random((150, 200)) < 0.1)
    sets = score.region(rng.normal(3, 0.1, (1, 200)), 500.0)
    assert not sets.members(5, max_steps=10**5).ranked.item()
    assert not sets.count(max_steps=10**5).complete.item()
    certain, possible, complete = sets.label_bounds(max_steps=10**5)
    assert not complete.item() and possible.all() and not certain.any()
    assert "Cut short" in str(sets.explain(max_steps=10**5)[0])


def test_a_hundred_thousand_labels_stay_sparse(tmp_path):
    labels = 100_000
    train = scipy.sparse.eye(labels, format="csr") + scipy.sparse.eye(labels, k=1, format="csr")
    logits = torch.full((20, labels), -20.0)
    logits[:, [500, 501, 70_000]] = 0.0
    target = torch.zeros(20, labels, dtype=torch.bool)
    target[:, 500] = True
    ct.ConformalPredictor(ct.InteractionScore().fit(target=train)).calibrate(logits, target).save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < 40 * labels
    members = ct.load(tmp_path / "saved").predict(logits[:1]).members()
    assert sorted(members.indices(0)) == [[], [500], [500, 501], [501], [70_000]]


@pytest.mark.parametrize("algorithm", ["auto", "ecp", "caecp", "pbecp"])
def test_a_deep_search_needs_no_deep_stack(algorithm):
    labels = {"auto": 100_000, "pbecp": 3000}.get(algorithm, 1000)  # ECP takes labels^3 steps here.
    sets, found = independent(labels).region(torch.full((1, labels), 20.0), 1.0), []
    previous = threading.stack_size(2**18)
    thread = threading.Thread(target=lambda: found.append(sets.members(5, algorithm, max_steps=10**11)))
    thread.start()
    thread.join()
    threading.stack_size(previous)
    assert found[0].indices(0) == [list(range(labels))]


def test_output_beyond_the_memory_limit_is_refused():
    with pytest.raises(ValueError, match="memory limit of 2 GiB"):
        independent(130).region(torch.zeros(1000, 130), 1000.0).members(10**6)
    assert independent(3).region(torch.zeros(1000, 3), 1000.0).members(10**12).complete.all()


def test_p_values_beyond_the_memory_limit_are_refused(monkeypatch):
    sets = ct.ConformalPredictor(independent(100)).calibrate_scores(torch.ones(9)).predict(torch.zeros(10, 100))
    monkeypatch.setattr("conformal_torch.labelsets.sets.MEMORY_LIMIT", 15_000)
    with pytest.raises(ValueError, match="10 rows of 100 labels exceed the memory limit"):
        sets.label_p_values()
    assert sets[:9].label_p_values().complete.all()


def test_more_than_a_million_best_members_come_in_order():
    gains, limit = 2.0 ** -torch.arange(22.0).double(), 1_200_000  # Subset sums are the multiples of the smallest.
    scores = independent(22).region(-gains[None], 1000.0).members(limit).scores(0)
    assert torch.equal(scores - scores[0], torch.arange(limit) * gains[-1])


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("search", ["count", "members", "size", "label_bounds"])
def test_ctrl_c_stops_a_search_that_would_never_end(search, workers, request):
    rng = np.random.default_rng(0)
    score = ct.InteractionScore().fit(target=rng.random((150, 400)) < 0.1)
    sets = score.region(rng.normal(3, 0.1, (2, 400)), 1100.0)
    limit = {"limit": 2**60} if search == "count" else {}
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        getattr(sets, search)(workers=workers, max_steps=2**60, **limit)


def test_many_small_sets_beyond_the_memory_limit_are_refused():
    sets = independent(14).region(torch.zeros(5000, 14), 1000.0)
    with pytest.raises(ValueError, match="memory limit of 2 GiB"):
        sets.members(10**6)
    assert sets[:600].members(10**6).counts.sum() == 600 * 2**14
