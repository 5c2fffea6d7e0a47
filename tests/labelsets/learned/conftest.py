from functools import cache

import numpy as np
import pytest

import conformal_torch as ct


@cache
def _fitted_on(path):
    data = dict(np.load(path))
    rows = {"preds": data["tune_logits"], "target": data["tune_labels"], "train_target": data["train_labels"]}
    return data, ct.LearnedInteractionScore().fit(**rows)


@pytest.fixture
def real_scores(real_data):
    """Gives a real set's arrays and the learned score that is fitted to them, once for all tests."""
    return lambda name: _fitted_on(real_data / "logits" / f"{name}.npz")
