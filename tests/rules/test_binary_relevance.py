import itertools
import math

import numpy as np
import pytest
import torch

import conformal_torch as ct
from tests.rules.test_recall import rows


def test_each_label_is_a_conformal_predictor_at_alpha_over_c():
    (logits, target), (new, _) = rows(199, labels=4), rows(200, labels=4, seed=1)
    probabilities, new = logits.double().sigmoid(), new.double().sigmoid()
    errors = np.abs(probabilities.numpy() - target.numpy())
    # p-values of "absent" and of "present" for each label, times n + 1; alpha / c is 10 / 200.
    absent, present = (1 + (errors[:, None] >= np.abs(new.numpy() - value)).sum(axis=0) for value in (0, 1))
    for boxes in (
        ct.BinaryRelevancePredictor("probabilities").calibrate(probabilities, target).predict(new, alpha=0.2),
        ct.BinaryRelevancePredictor().calibrate(logits, target).predict(new.logit(), alpha=0.2),
    ):
        np.testing.assert_array_equal(boxes.possible, present > 10)
        np.testing.assert_array_equal(boxes.certain, absent <= 10)


def test_it_needs_c_over_alpha_rows():
    logits, target = rows(59)
    assert math.isfinite(ct.BinaryRelevancePredictor().calibrate(logits, target).threshold(0.1))
    with pytest.warns(ct.ConformalWarning, match="at least 59 calibration rows, but there are 58"):
        boxes = ct.BinaryRelevancePredictor().calibrate(logits[1:], target[1:]).predict(logits)
    assert boxes.possible.all() and not boxes.certain.any()


def test_the_size_counts_the_label_sets_in_the_box_also_when_it_is_empty():
    logits, target = rows(100, labels=3)
    logits[:, 0] = 8 * target[:, 0] - 4  # Never in doubt, so a doubtful output fits neither value.
    new = torch.cat([logits[:20], torch.zeros(1, 3)])
    predictor = ct.BinaryRelevancePredictor().calibrate(logits, target)
    boxes = predictor.predict(new, alpha=0.3)
    counts = sum(boxes.contains([list(labels)] * 21).long() for labels in itertools.product([0, 1], repeat=3))
    assert counts[-1] == 0 and counts.max() > 1
    torch.testing.assert_close(boxes.log_size(), counts.double().log())
    filled = predictor.predict(new, alpha=0.3, non_empty=True)
    assert filled.log_size()[-1] >= 0 and torch.equal(filled.log_size()[counts > 0], boxes.log_size()[counts > 0])
    assert torch.equal(boxes[3:7].log_size(), boxes.log_size()[3:7]) and len(boxes[-1]) == 1
