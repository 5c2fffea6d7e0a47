"""Copies of fitting rows are refused, and rows that merely have equal values are not."""

import numpy as np
import pytest
import scipy.sparse
import torch

import conformal_torch as ct
from conformal_torch.core.copies import SeenRows, digests_of

RNG = np.random.default_rng(0)
PREDS = RNG.normal(size=(3000, 2))
TARGET = PREDS + RNG.normal(size=(3000, 2))
LABELS = RNG.uniform(size=(3000, 30)) < 0.1


@pytest.mark.parametrize("rows", [np.arange(2000), np.arange(2000)[::-3], np.arange(1900, 3000)])
def test_fitting_rows_are_refused_in_any_order_in_part_and_after_loading(rows, tmp_path):
    predictor = ct.ConformalPredictor(ct.EllipsoidScore().fit(preds=PREDS[:2000], target=TARGET[:2000]))
    predictor.calibrate(PREDS[2000:], TARGET[2000:]).save(tmp_path / "c.safetensors")
    for each in (predictor, ct.load(tmp_path / "c.safetensors")):
        with pytest.raises(ValueError, match="rows that fitted the score"):
            each.calibrate(torch.tensor(PREDS[rows]).float(), TARGET[rows])
        assert each.n_calibration == 1000


def test_fitting_rows_are_known_by_their_targets_when_the_model_has_changed():
    score = ct.EllipsoidScore().fit(preds=PREDS[:500], target=TARGET[:500])
    with pytest.raises(ValueError, match="rows that fitted the score"):
        ct.ConformalPredictor(score).calibrate(PREDS[:500] + 0.3, TARGET[:500])


@pytest.mark.parametrize("change", [lambda rows: rows.round(3), lambda rows: np.tile(rows, (2, 1))])
def test_fitting_rows_are_known_when_rounded_or_repeated(change):
    score = ct.EllipsoidScore().fit(preds=PREDS[:500], target=TARGET[:500])
    with pytest.raises(ValueError, match="rows that fitted the score"):
        ct.ConformalPredictor(score).calibrate(change(PREDS[:500]), change(TARGET[:500]))


def test_every_second_row_of_a_sorted_table_calibrates():
    preds = np.sort(PREDS[:, 0])
    target = preds + (TARGET - PREDS)[:, 0]
    score = ct.EllipsoidScore().fit(preds=preds[::2], target=target[::2])
    assert ct.ConformalPredictor(score).calibrate(preds[1::2], target[1::2]).n_calibration == 1500


def test_training_labels_are_refused_and_other_labels_are_not():
    predictor = ct.ConformalPredictor(ct.InteractionScore().fit(target=scipy.sparse.csr_matrix(LABELS[:2000])))
    logits = RNG.normal(size=(1000, 30))
    assert predictor.calibrate(logits, LABELS[2000:]).n_calibration == 1000
    with pytest.raises(ValueError, match="rows that fitted the score"):
        predictor.calibrate(logits, LABELS[:2000:2])


def test_a_few_rows_are_refused_when_they_are_all_the_same():
    score = ct.EllipsoidScore().fit(preds=PREDS[:9], target=TARGET[:9])
    with pytest.raises(ValueError, match="rows that fitted the score"):
        ct.ConformalPredictor(score).calibrate(PREDS[:9], TARGET[:9])
    assert ct.ConformalPredictor(score).calibrate(PREDS[:1], TARGET[:1]).n_calibration == 1


def test_equal_values_are_taken_for_copies_less_than_once_in_10_000_times():
    rng, found = np.random.default_rng(1), 0
    for _ in range(20_000):
        sizes = rng.choice([8, 20, 60, 200], 2)
        values = rng.integers(sizes.sum() * rng.choice([0.3, 1, 3]), size=sizes.sum())
        found += SeenRows.of(values[: sizes[0]]).copied_share(values[sizes[0] :]) > 0
    assert found <= 1


def test_digests_do_not_depend_on_how_rows_are_held():
    expected = digests_of(LABELS[:50])
    dense = torch.tensor(LABELS[:50])
    for other in (dense.double() * 1.0, dense.to_sparse(), np.pad(LABELS[:50], ((0, 0), (0, 7)))):
        assert np.array_equal(digests_of(other), expected)
    assert len(set(expected)) == len(np.unique(LABELS[:50], axis=0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounded_targets_are_refused(dtype):
    predictor = ct.ConformalPredictor(ct.EllipsoidScore().fit(preds=PREDS[:99], target=TARGET[:99]))
    with pytest.raises(ValueError, match="rounded"):
        predictor.calibrate(PREDS[99:], torch.tensor(TARGET[99:]).to(dtype))
