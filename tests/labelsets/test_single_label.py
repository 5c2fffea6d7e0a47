"""Sets of classes, against a softmax that is computed here."""

import math

import numpy as np
import pytest
import torch

import conformal_torch as ct
from conformal_torch.labelsets.single_label import SingleLabelScore

CLASSES = 6


def class_rows(n, seed):
    """Logits in halves, so that classes tie."""
    random = np.random.default_rng(seed)
    logits = np.round(random.normal(0, 4, (n, CLASSES))) / 2
    return torch.tensor(logits).float(), torch.tensor((logits + random.gumbel(size=logits.shape)).argmax(axis=1))


def one_hot(classes):
    return torch.nn.functional.one_hot(classes, CLASSES)


def test_the_score_is_the_cross_entropy_for_every_form_of_the_inputs():
    logits, classes = class_rows(50, 0)
    expected = torch.nn.functional.cross_entropy(logits.double(), classes, reduction="none")
    for target in (classes, classes[:, None], classes.float(), classes.tolist(), one_hot(classes).to_sparse()):
        torch.testing.assert_close(SingleLabelScore().score(logits, target), expected)
    torch.testing.assert_close(SingleLabelScore("probabilities").score(logits.double().softmax(1), classes), expected)
    extreme = SingleLabelScore().score([[math.inf, 0, -math.inf]] * 3, [0, 1, 2])
    assert extreme[0] == 0 and extreme[1] < extreme[2] < math.inf


@pytest.mark.parametrize("threshold", [-1.0, 0.5, 3.0, math.inf, "tie"])
def test_every_question_agrees_with_trying_each_class(threshold):
    logits, score = class_rows(30, 1)[0], SingleLabelScore()
    scores = torch.stack([score.score(logits, [each] * 30) for each in range(CLASSES)], dim=1)
    sets = score.region(logits, scores[:, 2] if threshold == "tie" else threshold)
    inside = scores <= sets.threshold[:, None]
    counts, members, (certain, possible) = inside.sum(dim=1), sets.members(3), sets.bounds()
    assert torch.stack([sets[:].contains([each] * 30) for each in range(CLASSES)], dim=1).equal(inside)
    assert sets.count().value.equal(counts) and sets.log_size().exp().round().equal(counts.double())
    assert possible.equal(inside) and certain.equal(inside & (counts == 1)[:, None])
    assert members.complete.equal(counts <= 3)
    for row in range(30):
        assert members.scores(row).equal(scores[row][inside[row]].sort().values[:3])
        assert scores[row][members[row].int().argmax(dim=1)].equal(members.scores(row))
    assert not sets.contains(torch.ones(30, CLASSES)).any() and not sets.contains(torch.zeros(30, CLASSES)).any()
    found = sets.label_probabilities(limit=2)
    torch.testing.assert_close(found.probabilities, logits.double().softmax(dim=1))
    assert found.best.int().argmax(dim=1).equal(logits.argmax(dim=1)) and not found.left_out.any()
    assert [len(each.certain + each.possible) for each in sets.explain()] == counts.tolist()


def test_sets_cover_at_their_level_and_are_far_smaller_than_sets_of_combinations():
    (logits, classes), (new, truth) = class_rows(3000, 2), class_rows(3000, 3)
    sets = ct.ConformalPredictor(SingleLabelScore()).calibrate(logits, classes).predict(new)
    assert sets.contains(truth).double().mean() == pytest.approx(0.9, abs=0.02)
    others = ct.ConformalPredictor(ct.InteractionScore(mu=torch.zeros(6, 6))).calibrate(logits, one_hot(classes))
    assert sets.count().value.sum() * 5 < others.predict(new).count().value.sum()


def test_rows_of_an_unknown_class_are_refused_or_left_out():
    logits, classes = class_rows(50, 0)
    holed = classes.clone()
    holed[:2] = torch.tensor([-1, -100])
    with pytest.raises(ValueError, match=r"unknown classes .* in 2 of 50 rows.*drop_missing=True"):
        SingleLabelScore().score(logits, holed)
    predictor = ct.ConformalPredictor(SingleLabelScore(drop_missing=True)).calibrate(logits, holed)
    assert (
        predictor.threshold()
        == ct.ConformalPredictor(SingleLabelScore()).calibrate(logits[2:], classes[2:]).threshold()
    )
    assert predictor.predict(logits).known(holed).equal(holed >= 0)


def test_a_stored_calibration_refuses_another_number_of_classes(tmp_path):
    logits, classes = class_rows(50, 0)
    ct.ConformalPredictor(SingleLabelScore()).calibrate(logits, classes).save(tmp_path / "conformal.safetensors")
    with pytest.raises(ValueError, match=r"preds has shape \(50, 5\), but .* 6 labels"):
        ct.load(tmp_path / "conformal.safetensors").predict(logits[:, :5])


def test_a_lenient_score_counts_rows_of_several_labels_as_misses():
    logits, classes = class_rows(99, 0)
    target = one_hot(classes)
    target[:3], target[3:5] = 1, 0
    predictor = ct.ConformalPredictor(SingleLabelScore(strict=False)).calibrate(logits, target)
    assert predictor.threshold(0.1) == SingleLabelScore().score(logits[5:], classes[5:]).sort().values[89]
    assert not predictor.predict(logits).contains(target)[:5].any()
    with pytest.raises(ValueError, match="too many calibration rows have no label, or several"):
        predictor.predict(logits, alpha=0.05)


@pytest.mark.parametrize(
    ("preds", "target", "message"),
    [
        ([[1.0, -2.0]], [2], "other than the class numbers 0 to 1"),
        ([[1.0, -2.0]], [0.5], "other than the class numbers"),
        ([[1.0, -2.0]], [[1, 1]], "needs one true label a row.*LearnedInteractionScore"),
        ([[1.0, -2.0]], [[0, 0]], "needs one true label a row"),
        ([[1.0, -2.0]], [0, 1], r"target has shape \(2, 2\)"),
        ([[1.0]], [0], "at least 2 classes"),
        ([1.0, -2.0], [0], "at least 2 classes"),
        (class_rows(50, 0)[0].softmax(dim=1), [0] * 50, "look like probabilities"),
    ],
)
def test_bad_input_is_refused(preds, target, message):
    with pytest.raises(ValueError, match=message):
        SingleLabelScore().score(preds, target)
