"""Probabilities given as logits, and labels that are unknown."""

import math

import numpy as np
import pytest
import scipy.sparse
import torch

import conformal_torch as ct
from benchmarks import false_refusals

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(-2, 2, (300, 6))
LABELS = (RNG.logistic(LOGITS) > 0).astype(int)
PROBABILITIES = 1 / (1 + np.exp(-LOGITS))


def calibrated(preds=LOGITS, target=LABELS, **settings):
    return ct.ConformalPredictor(ct.InteractionScore(mu=np.zeros((6, 6)), **settings)).calibrate(preds, target)


def test_probabilities_are_refused_unless_inputs_is_stated(tmp_path):
    with pytest.raises(ValueError, match='inputs="probabilities"'):
        calibrated(PROBABILITIES)
    calibrated().save(tmp_path / "assumed")
    calibrated(inputs="logits").save(tmp_path / "stated")
    for predictor in (calibrated(), ct.load(tmp_path / "assumed")):
        assert predictor.score.inputs == "logits" and repr(predictor.score) == "InteractionScore()"
        with pytest.raises(ValueError, match="look like probabilities"):
            predictor.predict(PROBABILITIES[:32])
    expected = np.logaddexp(0, PROBABILITIES * (1 - 2 * LABELS)).sum(axis=1)
    np.testing.assert_allclose(ct.load(tmp_path / "stated").scores(PROBABILITIES, LABELS), expected)


@pytest.mark.parametrize("shape", [(1, 5000), (500, 1), (500, 30)])
def test_one_row_and_constant_outputs_are_never_refused(shape):
    score = ct.InteractionScore(mu=scipy.sparse.csr_array((shape[1], shape[1])))
    for preds in (np.zeros(shape), np.ones(shape), np.tile(RNG.random(shape[1]) ** 4, (shape[0], 1))):
        assert len(score.region(preds, 1.0)) == shape[0]


@pytest.mark.parametrize("name", ["arxiv", "asrs", "reuters"])
def test_a_few_rows_of_real_probabilities_are_refused(real_data, name):
    logits = np.load(real_data / "logits" / f"{name}.npz")["test_logits"][:200]
    batches = (1 / (1 + np.exp(-logits))).reshape(50, 4, -1)
    assert false_refusals.refused(batches) == 50


def test_logits_of_untrained_models_are_not_refused():
    rng = np.random.default_rng(1)
    # These are the kinds that come closest. At the stated rate, 30,000 batches would have three refusals.
    kinds = [((10, 5), 0.5, 0.2, 0), ((30, 3), 0.5, 0.2, 0), ((4, 12), 0, 0.6, 0.9)]
    assert sum(false_refusals.refused(false_refusals.logits(rng, 10_000, *kind)) for kind in kinds) == 0


@pytest.mark.parametrize("unknown", [math.nan, -1, -100])
@pytest.mark.parametrize("container", [np.array, scipy.sparse.csr_array])
def test_unknown_labels_are_refused_or_left_out(unknown, container, tmp_path):
    gaps = np.arange(300) % 3 == 0
    target = LABELS.astype(type(unknown))
    target[gaps, 2], target[gaps, :2] = unknown, 1
    for call in (lambda: calibrated(target=container(target)), lambda: ct.InteractionScore().fit(target=target)):
        with pytest.raises(ValueError, match=r"unknown labels.* 100 of 300 rows.*drop_missing=True"):
            call()

    fitted = ct.InteractionScore(drop_missing=True).fit(target=container(target[:12]))
    assert torch.equal(fitted.mu, ct.InteractionScore().fit(target=LABELS[:12][~gaps[:12]]).mu)
    calibrated(target=container(target), drop_missing=True).save(tmp_path / "saved")
    predictor, expected = ct.load(tmp_path / "saved"), calibrated(LOGITS[~gaps], LABELS[~gaps])
    assert predictor.n_calibration == 200 and predictor.threshold() == expected.threshold()
    sets = predictor.predict(LOGITS)[:300]
    assert torch.equal(sets.contains(container(target)), sets.contains(LABELS) & torch.from_numpy(~gaps))
    assert sets.known(container(target)).tolist() == (~gaps).tolist()


def test_minus_one_for_no_is_not_taken_for_unknown():
    with pytest.raises(ValueError, match="target > 0"):
        calibrated(target=2 * LABELS - 1, drop_missing=True)


def test_other_values_are_refused_even_with_drop_missing():
    for target in (2 * LABELS, (255 * LABELS).astype(np.uint8)):
        with pytest.raises(ValueError, match="other than 0 and 1"):
            calibrated(target=target, drop_missing=True)


RULES = {
    "learned": lambda **settings: ct.ConformalPredictor(ct.LearnedInteractionScore(**settings)),
    "selective": lambda **settings: ct.SelectivePredictor(ct.InteractionScore(**settings)),
    "precision": lambda **settings: ct.PrecisionPredictor(ct.InteractionScore(**settings)),
    "recall": lambda **settings: ct.RecallPredictor(**settings),
    "binary relevance": lambda **settings: ct.BinaryRelevancePredictor(**settings),
}


@pytest.mark.filterwarnings("ignore::conformal_torch.ConformalWarning")
@pytest.mark.parametrize("make", RULES.values(), ids=RULES)
def test_every_label_rule_has_these_checks(make):
    target = np.where(np.arange(300)[:, None] % 4 == 0, -100, LABELS)
    strict, lenient = make(), make(drop_missing=True)
    strict.score.fit(preds=LOGITS[:100], target=LABELS[:100])
    lenient.score.fit(preds=LOGITS[:100], target=target[:100])
    with pytest.raises(ValueError, match="look like probabilities"):
        strict.calibrate(PROBABILITIES[100:], LABELS[100:])
    with pytest.raises(ValueError, match="drop_missing=True"):
        strict.calibrate(LOGITS[100:], target[100:])
    assert lenient.calibrate(LOGITS[100:], target[100:]).n_calibration == 150
    with pytest.raises(ValueError, match="look like probabilities"):
        lenient.predict(PROBABILITIES)
