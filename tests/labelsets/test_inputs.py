import copy
import math

import numpy as np
import pytest
import scipy.sparse
import torch

import conformal_torch as ct
from conformal_torch.core.state import encode

TRAIN = np.array([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]])
MU = [[0, 0, 1, 1], [0, 0, 0, 1], [1, 0, 0, 1], [1, 1, 1, 1]]
LOGITS = torch.tensor([[2.0, 1.0, -1.0, -3.0], [-0.5, 0.25, 0.0, 1.5]])


@pytest.fixture
def score():
    return ct.InteractionScore(label_names=list("abcd")).fit(target=TRAIN)


def listed(sets):
    members = sets.members()
    return [(members.indices(row), members.scores(row).tolist()) for row in range(len(members))]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.float16,
        np.bool_,
        np.asfortranarray,
        scipy.sparse.csr_matrix,
        scipy.sparse.csc_array,
        scipy.sparse.dok_array,
        lambda target: torch.tensor(target).to_sparse(),
        lambda target: torch.tensor(target).to_sparse(sparse_dim=1),
        lambda target: torch.tensor(target).to_sparse_bsc((1, 2)),
        lambda target: torch.tensor(target).to_sparse_csr(),
    ],
)
def test_labels_and_mu_in_any_form(form, score):
    assert ct.InteractionScore(mu=form(np.array(MU))).mu.tolist() == MU
    assert ct.InteractionScore().fit(target=form(TRAIN)).mu.tolist() == MU
    assert torch.equal(score.score(LOGITS, form(TRAIN[:2])), score.score(LOGITS, TRAIN[:2]))


def test_a_dense_mu_keeps_only_the_pairs_that_differ_from_most():
    fitted = ct.InteractionScore().fit(target=scipy.sparse.eye(300) + scipy.sparse.eye(300, k=1))
    given = ct.InteractionScore(mu=fitted.mu)
    assert torch.equal(given.mu, fitted.mu)
    assert sum(tensor.nbytes for tensor in encode(given).tensors.values()) < 40 * 300


def test_the_upper_triangle_counts_where_mu_is_symmetric_but_for_rounding():
    mu = ct.InteractionScore(mu=[[0, 1, 1 + 1e-9], [1 - 1e-9, 0, 1], [1, 1, 0]]).mu
    assert mu.tolist() == [[0, 1, 1 + 1e-9], [1, 0, 1], [1 + 1e-9, 1, 0]]


def test_a_function_gives_a_row_the_same_score_in_any_batch():
    score = ct.InteractionScore(lambda error: 1e6 * error**1.7, mu=MU)  # Large enough to show the last bit.
    logits, target = np.random.default_rng(0).normal(size=(5000, 4)), np.ones((5000, 4))
    alone = torch.cat([score.score(logits[[row]], target[[row]]) for row in range(0, 5000, 50)])
    assert torch.equal(score.score(logits, target)[::50], alone)
    assert len(score.region(logits[:0], 1.0).members()) == 0


def test_a_count_can_be_the_limit(score):
    sets = score.region(LOGITS, 4.0)
    assert sets.members(sets.count().value.max()).complete.all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_outputs_in_any_precision(dtype, score):
    assert listed(score.region(LOGITS.to(dtype), 4.0)) == listed(score.region(LOGITS, 4.0))


@pytest.mark.parametrize("phi", ["log", 2.0, 0.5, torch.expm1])
def test_probabilities_score_like_their_logits(phi):
    by_logits, by_probabilities = (ct.InteractionScore(phi, mu=MU, inputs=kind) for kind in ("logits", "probabilities"))
    expected = by_logits.score(LOGITS, TRAIN[:2])
    torch.testing.assert_close(by_probabilities.score(LOGITS.double().sigmoid(), TRAIN[:2]), expected)


def test_probabilities_of_zero_and_one():
    sets = ct.InteractionScore(mu=MU, inputs="probabilities").region([[1.0, 1.0, 0.0, 0.0]], 100.0)
    assert listed(sets) == [([[0, 1]], [0.0])]


def test_an_empty_batch(score):
    sets = score.region(torch.empty(0, 4), 1.0)
    assert len(sets.members()) == 0 and sets.explain() == []
    assert sets.count().value.shape == sets.log_size().shape == sets.contains([]).shape == (0,)
    assert sets.bounds()[0].shape == (0, 4)


def test_a_region_keeps_its_outputs(score):
    logits = LOGITS.clone()
    sets = score.region(logits, 4.0)
    logits.zero_()
    assert listed(sets) == listed(score.region(LOGITS, 4.0)) == listed(copy.deepcopy(sets))


def test_answers_for_a_batch_taken_in_parts():
    logits = torch.randn(7, 300_000, generator=torch.Generator().manual_seed(0)) * 2 - 16
    score = ct.InteractionScore().fit(target=scipy.sparse.eye(300_000))
    sets = score.region(logits, score.lowest(logits) + 8.5)
    assert torch.equal(sets.bounds(workers=1)[1], logits >= -8.5)
    assert [len(each.possible) for each in sets.explain(workers=1)] == (logits >= -8.5).sum(dim=1).tolist()
    predictor = ct.ConformalPredictor(score).calibrate_scores(sets.threshold, groups=range(7))
    p_values = predictor.predict(logits, alpha=0.5, groups=range(7)).label_p_values(workers=1)
    assert torch.equal(p_values.on > 0.5, logits >= -8.5) and (p_values.off == 1).all() and p_values.complete.all()


def test_an_explanation_reads_well(score):
    predictor = ct.ConformalPredictor(score).calibrate(
        LOGITS.repeat(5, 1) * torch.arange(10)[:, None] / 8, [TRAIN[0]] * 10
    )
    text = str(predictor.predict([[0.0, 6.0, 0.0, -6.0]], alpha=0.5).explain()[0])
    assert text.splitlines()[:3] == ["Set         3 combinations", "Certain     b", "Possible    a, c"]
    assert "Not both    a | c" in text and "credibility" in text


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda s: s.score(LOGITS[:, :3], TRAIN[:2]),
            r"preds has shape \(2, 3\), but the score was fitted on 4 labels",
        ),
        (lambda s: s.score(LOGITS, TRAIN), r"target has shape \(3, 4\), but preds has shape \(2, 4\)"),
        (lambda s: s.score(LOGITS[0], TRAIN[0]), r"must have shape \(rows, 4\)"),
        (lambda s: s.score(LOGITS.to_sparse(), TRAIN[:2]), "must be dense"),
        (lambda s: s.score(LOGITS, scipy.sparse.coo_array((10**7, 10**7))), "fitted on 4 labels"),
        (lambda s: s.score(LOGITS.log(), TRAIN[:2]), "preds has NaN"),
        (lambda s: s.score(LOGITS, TRAIN[:2] * 2), "other than 0 and 1"),
        (lambda s: s.fit(target=scipy.sparse.csr_array(TRAIN * 0.5)), "other than 0 and 1"),
        (lambda s: s.fit(target=TRAIN[:, :3]), "4 names, but there are 3 labels"),
        (lambda s: s.region(LOGITS, 1.0).members(-1), "limit must be a whole number"),
        (lambda s: s.region(LOGITS, 1.0).members(algorithm="fast"), "algorithm must be one of"),
        (lambda s: s.region(LOGITS, 1.0).count(workers=0), "workers must be a whole number"),
        (lambda s: s.region(LOGITS, 1.0).explain(10**6), "top must be a whole number from 0 to 1000"),
        (lambda s: s.region(LOGITS, 1.0).label_p_values(), "p-values need a calibration"),
        (lambda s: ct.InteractionScore().score(LOGITS, TRAIN[:2]), "not fitted"),
        (lambda s: ct.InteractionScore(mu=MU, inputs="probabilities").region(LOGITS, 1.0), r"outside \[0, 1\]"),
        (lambda s: ct.InteractionScore(mu=[[0, -1], [-1, 0]]), r"not be negative, but mu\[0, 1\] is -1"),
        (lambda s: ct.InteractionScore(mu=[[0, 1], [0, 0]]), r"symmetric, but mu\[0, 1\] is 1 and mu\[1, 0\] is 0"),
        (lambda s: ct.InteractionScore(mu=scipy.sparse.eye(3, k=-1)), r"mu\[0, 1\] is 0 and mu\[1, 0\] is 1"),
        (lambda s: ct.InteractionScore(mu=[[1, 1], [0, 1]]), r"mu\[0, 1\] is 1 and mu\[1, 0\] is 0"),
        (lambda s: ct.InteractionScore(mu=[[0, 1]]), "must be square"),
        (lambda s: ct.InteractionScore(mu=[[np.nan]]), "must be finite"),
        (lambda s: ct.InteractionScore(phi=-2.0), "phi must be"),
        (lambda s: ct.InteractionScore(phi=math.sqrt), "numpy.vectorize"),
        (lambda s: ct.InteractionScore(phi=torch.neg), "increasing"),
        (lambda s: ct.InteractionScore(weight=-1), "weight must be"),
        (lambda s: ct.InteractionScore(inputs="auto"), "inputs must be"),
        (lambda s: ct.InteractionScore(label_names=["a", "a"]), "more than once"),
    ],
)
def test_mistakes_are_named(mistake, message, score):
    with pytest.raises(ValueError, match=message):
        mistake(score)
