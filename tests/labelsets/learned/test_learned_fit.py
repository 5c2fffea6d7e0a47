"""What fitting the learned score gains, and what it does with little or odd data."""

import math

import numpy as np
import pytest
import scipy.sparse
import torch
from threadpoolctl import threadpool_limits

import conformal_torch as ct
from conformal_torch.core.state import decode, encode
from conformal_torch.labelsets.learned import choices
from tests.labelsets.learned.synthetic import every_score, fitted, topic_rows


def mean_size(score, n_labels):
    predictor = ct.ConformalPredictor(score).calibrate(*topic_rows(2000, n_labels, 3))
    logits, labels = topic_rows(2000, n_labels, 4)
    sets = predictor.predict(logits, alpha=0.1)
    assert sets.contains(labels).double().mean() == pytest.approx(0.9, abs=0.03)
    return float(sets.count().value.double().mean())


def default(n_labels, train_rows=300):
    return ct.InteractionScore().fit(target=topic_rows(train_rows, n_labels, 1)[1])


def test_sets_shrink_as_fitting_rows_are_added_and_never_grow_much():
    baseline = mean_size(default(12), 12)
    ratios = {rows: mean_size(fitted(12, rows), 12) / baseline for rows in (0, 1, 3, 10, 30, 100, 500)}
    assert ratios[0] == pytest.approx(1, abs=0.01)
    assert max(ratios.values()) < 1.1
    assert ratios[500] < ratios[10]
    assert ratios[500] < 0.5


def test_without_fitting_rows_it_is_the_default_score():
    logits = topic_rows(5, 8, 2)[0]
    learned, expected = every_score(fitted(8, 0, 12), logits), every_score(default(8, 12), logits)
    torch.testing.assert_close(learned, expected, rtol=0, atol=1e-3)


def test_scores_are_nearly_normalised():
    totals = (-every_score(fitted(9, 600), topic_rows(40, 9, 2)[0])).logsumexp(dim=1)
    assert totals.abs().mean() < 0.15


@pytest.mark.parametrize(("scale", "shift"), [(0.1, 0.0), (5.0, 0.0), (200.0, 0.0), (1.0, 4.0)])
def test_badly_calibrated_logits_give_sets_as_small(scale, shift):
    logits, labels = topic_rows(300, 12, 0)
    score = ct.LearnedInteractionScore()
    score.fit(preds=scale * logits + shift, target=labels, train_target=topic_rows(300, 12, 1)[1])
    logits, labels = topic_rows(1000, 12, 2)
    loss = score.score(scale * logits + shift, labels).mean()
    assert loss == pytest.approx(float(fitted(12).score(logits, labels).mean()), abs=0.1)


def test_a_label_is_read_from_another_labels_output_when_its_own_says_nothing():
    random = np.random.default_rng(0)
    logits = torch.tensor(random.normal(0, 2, (3000, 4)))
    right = logits[:, [0, 1, 3, 2]]
    labels = torch.tensor(random.logistic(right) > 0)
    score = ct.LearnedInteractionScore().fit(preds=logits[:2000], target=labels[:2000])
    ideal = torch.nn.functional.binary_cross_entropy_with_logits(right[2000:], labels[2000:].double())
    ignorant = (ideal + math.log(2)) / 2
    assert score.score(logits[2000:], labels[2000:]).mean() / 4 < ideal + (ignorant - ideal) / 3


def test_rows_of_many_labels_fit_although_some_repeat():
    """A repeat is then so much likelier than independent labels say that it is far beyond one Newton step."""
    logits, labels = topic_rows(500, 200, 0, noise=0.15)
    labels[::10], logits[::10] = labels[0].clone(), logits[1].clone()
    scores = ct.LearnedInteractionScore().fit(preds=logits[:300], target=labels[:300]).score(logits[300:], labels[300:])
    assert scores[::10].max() < scores.median() - 10


def test_probabilities_give_the_scores_of_their_logits():
    logits, labels = topic_rows(300, 8, 0)
    score = ct.LearnedInteractionScore(inputs="probabilities")
    score.fit(preds=logits.double().sigmoid(), target=labels, train_target=topic_rows(300, 8, 1)[1])
    logits, labels = topic_rows(100, 8, 2)
    assert (score.score(logits.sigmoid(), labels) - fitted(8).score(logits, labels)).abs().mean() < 0.1
    assert score.score(torch.eye(8), labels[:8]).isfinite().all()


def test_a_fit_depends_on_the_values_and_the_seed_alone():
    (logits, labels), train = topic_rows(300, 8, 0), topic_rows(300, 8, 1)[1]
    expected = fitted(8).score(logits, labels)
    sparse = {"target": labels.float().to_sparse(), "train_target": scipy.sparse.csr_matrix(train.numpy())}
    with torch.inference_mode(), torch.autocast("cpu"):
        assert ct.LearnedInteractionScore().fit(preds=logits.half(), **sparse).score(logits, labels).equal(expected)
    assert not fitted(8, seed=1).score(logits, labels).equal(expected)


def test_a_fit_does_not_depend_on_the_number_of_threads():
    scores = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            scores.append(fitted(40).score(*topic_rows(200, 40, 2)))
    assert scores[0].equal(scores[1])


ODD_ROWS = {
    "no labels at all": lambda logits, labels: (logits, labels & False),
    "every label always": lambda logits, labels: (logits, labels | True),
    "constant outputs": lambda logits, labels: (logits * 0, labels),
    "perfect infinite outputs": lambda logits, labels: ((labels.float() - 0.5) * math.inf, labels),
    "reversed huge outputs": lambda logits, labels: (logits * -1e30, labels),
    "one row repeated": lambda logits, labels: (logits[[0] * 100], labels[[0] * 100]),
}


@pytest.mark.parametrize("change", ODD_ROWS.values(), ids=ODD_ROWS)
def test_odd_rows_give_a_finite_score(change):
    ordinary = topic_rows(100, 6, 0)
    logits, labels = change(*ordinary)
    score = ct.LearnedInteractionScore().fit(preds=logits, target=labels)
    assert all(tensor.isfinite().all() for tensor in encode(score).tensors.values())
    assert every_score(score, torch.cat([logits[:5], ordinary[0][:5]])).isfinite().all()
    assert score.score(logits, labels).mean() < 6 * math.log(2) + 0.2  # What knowing nothing costs.


def test_passing_the_fitting_labels_as_training_labels_does_not_count_them_twice():
    logits, labels = topic_rows(100, 8, 0)
    twice = ct.LearnedInteractionScore().fit(preds=logits, target=labels, train_target=labels.clone())
    once = ct.LearnedInteractionScore().fit(preds=logits, target=labels)
    assert twice.score(logits, labels).equal(once.score(logits, labels))


def test_many_labels_need_no_square_matrix():
    n_labels, random = 100_000, np.random.default_rng(0)
    rows, columns = np.arange(1200) // 3, random.integers(n_labels, size=1200)
    labels = scipy.sparse.csr_matrix((np.ones(1200), (rows, columns)), (400, n_labels))
    truth = torch.tensor(labels[:24].toarray()).bool()
    logits = torch.tensor(random.normal(-12, 1, truth.shape)).float() + 14 * truth
    score = ct.LearnedInteractionScore().fit(preds=logits[:20], target=labels[:20], train_target=labels[24:])
    assert sum(tensor.nbytes for tensor in encode(score).tensors.values()) < 100 * n_labels
    sets = score.region(logits[20:], score.score(logits[20:], truth[20:]))
    for row, members in enumerate(sets.members(200)):
        assert (members == truth[20 + row]).all(dim=1).any()


def test_calibrating_on_the_fitting_rows_is_refused():
    with pytest.raises(ValueError, match="fit and calibrate on different rows"):
        ct.ConformalPredictor(fitted(5)).calibrate(*topic_rows(300, 5, 0))


def test_a_fit_that_diverges_raises_and_keeps_the_old_one(monkeypatch):
    score, (logits, labels) = fitted(5), topic_rows(50, 5, 2)
    before = score.score(logits, labels)
    monkeypatch.setattr(choices.Prior, "newton_step", lambda self, weights, *_: weights * math.nan)
    with pytest.raises(ValueError, match="diverged"):
        score.fit(preds=logits, target=labels)
    assert score.score(logits, labels).equal(before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"preds": None}, "held-out rows"),
        ({"preds": torch.zeros(4, 2)}, r"target has shape \(4, 3\), but preds has shape \(4, 2\)"),
        ({"preds": torch.full((4, 3), math.nan)}, "NaN"),
        ({"target": torch.full((4, 3), 0.5)}, "target has values other than 0 and 1"),
        ({"train_target": torch.full((4, 3), 2)}, "train_target has values other than 0 and 1"),
        ({"train_target": torch.zeros(9, 5)}, "train_target has 5 labels, but target has 3"),
        ({"preds": torch.zeros(1, 1001), "target": torch.ones(1, 1001)}, "row 0 of target has 1,001 labels on"),
        ({"preds": torch.zeros(0, 10**6 + 1), "target": torch.zeros(0, 10**6 + 1)}, "the limit is 1,000,000"),
    ],
)
def test_bad_fitting_rows_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        ct.LearnedInteractionScore().fit(**{"preds": torch.zeros(4, 3), "target": torch.zeros(4, 3)} | change)


def test_an_unfitted_score_says_what_to_call():
    with pytest.raises(ValueError, match="not fitted"):
        ct.LearnedInteractionScore().region(torch.zeros(1, 3), 1.0)


def test_rows_with_an_unknown_label_are_refused_or_left_out():
    (logits, labels), train = topic_rows(60, 5, 0), topic_rows(40, 5, 1)[1]
    holed, holed_train = labels.float(), train.int()
    holed[0, 1], holed[1, 2], holed_train[0] = float("nan"), -1, -100
    with pytest.raises(ValueError, match="drop_missing=True"):
        ct.LearnedInteractionScore().fit(preds=logits, target=holed)
    dropping = ct.LearnedInteractionScore(drop_missing=True).fit(preds=logits, target=holed, train_target=holed_train)
    without = ct.LearnedInteractionScore().fit(preds=logits[2:], target=labels[2:], train_target=train[1:])
    scores = dropping.score(logits, holed)
    assert scores[:2].isnan().all() and scores[2:].equal(without.score(logits[2:], labels[2:]))


def test_probabilities_given_as_logits_are_refused_in_fitting():
    logits, labels = topic_rows(60, 5, 0)
    with pytest.raises(ValueError, match="look like probabilities"):
        ct.LearnedInteractionScore().fit(preds=logits.sigmoid(), target=labels)


def test_damaged_arrays_are_refused_when_loaded():
    score = fitted(5)
    for name, tensor in encode(score).tensors.items():
        if ".arrays." not in name:
            continue
        out_of_range = torch.full_like(
            tensor, math.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max
        )
        for damaged in (tensor[1:], tensor.half(), out_of_range):
            encoded = encode(score)
            encoded.tensors[name] = damaged
            with pytest.raises(ValueError, match="damaged"):
                decode(encoded)


@pytest.mark.parametrize(("name", "learned_gain"), [("arxiv", 6.0), ("asrs", 9.0)])
def test_real_sets_are_smaller_than_the_papers(real_scores, name, learned_gain):
    data, learned = real_scores(name)
    train = data["train_labels"]

    def size(score):
        predictor = ct.ConformalPredictor(score).calibrate(data["calibration_logits"], data["calibration_labels"])
        sets = predictor.predict(data["test_logits"], alpha=0.1)
        assert sets.contains(data["test_labels"]).double().mean() == pytest.approx(0.9, abs=0.025)
        assert sets.count().complete.all()
        return sets.count().value.double().mean()

    paper = size(ct.InteractionScore(2.0, 1.0).fit(target=train))
    assert paper / size(ct.InteractionScore().fit(target=train)) >= 2.8
    assert paper / size(learned) >= learned_gain
