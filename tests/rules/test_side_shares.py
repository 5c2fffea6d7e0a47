"""The shares beside a rule's main promise reach the evaluation, the report and the callback."""

import pytest
import torch

import conformal_torch as ct
from conformal_torch.callback import ConformalCallback
from tests.callback.models import logged, trainer
from tests.methods import Rows
from tests.rules.test_selective import SCORE, rows
from tests.test_front_ends import Replay, batches


def of_selective(answer, target):
    right, covered = answer.right(target)[answer.accepted], answer.contains(target)[~answer.accepted]
    return {"coverage": right, "accepted": answer.accepted, "deferred_coverage": covered}


def of_precision(answer, target):
    return {"coverage": target[answer.certain], "asserted": answer.certain[target], "recall": answer.recall(target)}


def of_recall(answer, target):
    return {"coverage": answer.recall(target), "recall_of_a": answer.possible[target[:, 0], 0]}


@pytest.mark.parametrize(
    ("make", "shares"),
    [
        (lambda: ct.SelectivePredictor(SCORE), of_selective),
        (lambda: ct.PrecisionPredictor(SCORE), of_precision),
        (lambda: ct.RecallPredictor(SCORE, label_groups=["a"]), of_recall),
    ],
)
def test_the_evaluation_and_the_callback_measure_what_the_answers_show(make, shares):
    calibration, test = (Rows(x, y.bool(), x) for x, y in (rows(400, spread=4), rows(150, 1, spread=4)))
    predictor = make().calibrate(calibration.preds, calibration.target)
    found = shares(predictor.predict(test.preds), test.target)
    expected = {name: float(values.double().mean()) for name, values in found.items()}
    assert all(0.2 < share < 1 for share in expected.values())

    result = ct.evaluate(predictor, test.preds, test.target)
    measured = {"coverage": result.coverage} | {share.name: share.value for share in result.side_shares}
    assert measured == pytest.approx(expected) and not result.warnings
    assert all(share.title in result.summary() for share in result.side_shares)

    runner = trainer(ConformalCallback(make()))
    runner.validate(Replay(), batches(calibration), verbose=False)
    runner.test(Replay(), batches(test), verbose=False)
    assert {name: logged(runner)[f"conformal/{name}"] for name in expected} == pytest.approx(expected)


def test_the_rules_work_under_another_default_device():
    (logits, target), new = rows(400, spread=4), rows(20, 1)[0]
    for rule in (
        ct.SelectivePredictor,
        ct.PrecisionPredictor,
        lambda score: ct.RecallPredictor(score, label_groups=["a"]),
    ):
        expected = rule(SCORE).calibrate(logits, target).predict(new)[3:].bounds()
        with torch.device("meta"):
            found = rule(SCORE).calibrate(logits, target).predict(new)[3:].bounds()
        torch.testing.assert_close(found, expected)
