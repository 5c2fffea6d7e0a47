import pytest
import torch

from train.splits import Splits


def test_splits_are_disjoint_and_hold_every_row():
    rows = Splits(validation=0.1, calibration=30, test=0.25).deal(200)
    assert [len(rows[name]) for name in ("train", "validation", "calibration", "test")] == [100, 20, 30, 50]
    assert sorted(torch.cat(list(rows.values())).tolist()) == list(range(200))


def test_an_ordered_file_is_shuffled():
    for rows in Splits().deal(10_000).values():
        assert rows.double().mean() == pytest.approx(5000, abs=250)


def test_fewer_training_rows_leave_the_other_splits_alone():
    whole, cut = Splits().deal(100), Splits(max_train_rows=7).deal(100)
    assert cut.pop("train").equal(whole["train"][:7])
    assert all(rows.equal(whole[name]) for name, rows in cut.items())


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        (Splits(test=0), "splits.test must be a share"),
        (Splits(calibration=2.5), "splits.calibration must be a share"),
        (Splits(validation=float("nan")), "splits.validation must be a share"),
        (Splits(50, 25, 25), "none is left for training"),
        (Splits(max_train_rows=0), "at least 1"),
    ],
)
def test_bad_splits_are_named(splits, message):
    with pytest.raises(ValueError, match=message):
        splits.deal(100)
