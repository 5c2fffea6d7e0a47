"""Every rule for labels has the checks of the label scores."""

import math

import pytest
import torch

import conformal_torch as ct
from conformal_torch.metrics import Coverage
from tests.rules.test_selective import NAMES, rows


def score(**arguments):
    return ct.InteractionScore(mu=torch.zeros(4, 4), **arguments)


RULES = {
    "recall": ct.RecallPredictor,
    "label_groups": lambda **arguments: ct.RecallPredictor(label_names=NAMES, label_groups=["a"], **arguments),
    "binary_relevance": ct.BinaryRelevancePredictor,
    "selective": lambda **arguments: ct.SelectivePredictor(score(**arguments)),
    "precision": lambda **arguments: ct.PrecisionPredictor(score(**arguments)),
}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=list(RULES))


@every_rule
def test_unknown_labels_are_refused_or_their_rows_left_out(rule, tmp_path):
    logits, target = rows(400, spread=5)
    gappy = target.clone()
    gappy[0, 1], gappy[1, 3], gappy[2] = math.nan, -100, -1
    with pytest.raises(ValueError, match="drop_missing=True"):
        rule().calibrate(logits, gappy)
    rule(drop_missing=True).calibrate(logits, gappy).save(tmp_path / "file")
    dropping, plain = ct.load(tmp_path / "file"), rule().calibrate(logits[3:], target[3:])
    assert (dropping.n_calibration, dropping.threshold()) == (397, plain.threshold())
    assert Coverage()(dropping.predict(logits), gappy) == Coverage()(plain.predict(logits[3:]), target[3:])
    assert dropping.scores(logits[2:3], gappy[2:3]).isnan().any()

    def outcomes(predictor, scores):
        return [predictor.outcomes(scores), *(share.outcomes for share in predictor.side_shares(scores).values())]

    expected = outcomes(plain, plain.scores(logits[3:], target[3:]))
    for (value, weight), others in zip(outcomes(dropping, dropping.scores(logits, gappy)), expected, strict=True):
        assert not weight[:3].any() and torch.equal(value[3:] * weight[3:], others.value * others.weight)


@every_rule
def test_probabilities_are_not_taken_for_logits(rule):
    logits, target = rows(400, spread=5)
    with pytest.raises(ValueError, match="look like probabilities"):
        rule().calibrate(logits.sigmoid(), target)
    with pytest.raises(ValueError, match="look like probabilities"):
        rule().calibrate(logits, target).predict(logits.sigmoid())
    assert rule(inputs="logits").calibrate(logits.sigmoid(), target).n_calibration == 400


def test_cross_conformal_prediction_leaves_unknown_rows_out():
    logits, target = rows(100)
    target[0, 0] = -1
    predictor = ct.CrossConformalPredictor(score(drop_missing=True))
    regions = predictor.calibrate(logits, target, folds=torch.arange(100) % 2).predict([logits, logits])
    assert predictor.n_calibration == 99 and regions.known(target).tolist() == [False] + [True] * 99


def test_cross_conformal_bounds_do_not_take_two_mild_logits_for_probabilities():
    logits, target = (each[:, :1] for each in rows(2000))
    predictor = ct.CrossConformalPredictor(ct.InteractionScore(mu=torch.zeros(1, 1)))
    regions = predictor.calibrate(logits, target, folds=torch.arange(2000) % 2).predict([[[0.1], [0.9]]] * 2)
    assert torch.equal(regions.bounds()[1][:, 0], regions.contains([[1], [1]]))
