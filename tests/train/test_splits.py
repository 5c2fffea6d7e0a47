from itertools import chain, pairwise

import numpy as np
import pytest
import torch

from train.splits import NAMES, Placing, Splits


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
        (Splits(gap=3), "give --order time"),
        (Splits(order="time", gap=20), "and the gaps take 105 rows"),
        (Splits(order="random", time_column="day"), "the order is random"),
        (Splits(split_by="site"), "no column 'site'"),
        (Splits(published=True), "for a hub data set"),
    ],
)
def test_bad_splits_are_named(splits, message):
    with pytest.raises(ValueError, match=message):
        splits.deal(100)


def lists(parts):
    return [parts[name].tolist() for name in NAMES]


def test_the_shuffle_is_that_of_earlier_runs():
    order = torch.randperm(10, generator=torch.Generator().manual_seed(4)).tolist()
    assert lists(Splits(1, 2, 3, seed=4).deal(10)) == [order[6:], order[5:6], order[3:5], order[:3]]


def test_time_order_leaves_gaps_and_keeps_the_latest_training_rows():
    splits = Splits(2, 3, 2, max_train_rows=3, order="time", gap=1)
    assert lists(splits.deal(15)) == [[2, 3, 4], [6, 7], [9, 10, 11], [13, 14]]
    assert lists(splits.deal(15, Placing(times=-np.arange(15.0)))) == [[12, 11, 10], [8, 7], [5, 4, 3], [1, 0]]


@pytest.mark.parametrize("gap", [0, 5])
def test_no_time_is_in_two_splits(gap):
    times = np.random.default_rng(0).integers(30, size=500).astype(float)
    parts = [times[rows] for rows in lists(Splits(time_column="day", gap=gap).deal(500, Placing(times)))]
    for earlier, later in pairwise(parts):
        assert ((earlier.max() < times) & (times < later.min())).sum() >= gap and earlier.max() < later.min()
        assert (np.diff(later) >= 0).all() and 40 < len(later) < 100
    with pytest.raises(ValueError, match="3 different values of their time"):
        Splits(time_column="day").deal(500, Placing(times % 3))


@pytest.mark.parametrize("order", ["time", None])
def test_no_key_is_in_two_splits(order):
    random = np.random.default_rng(0)
    keys = np.sort(random.integers(200, size=1000))
    target = torch.from_numpy(random.normal(size=200)[keys])  # Only the rows of one key are alike.
    parts = lists(Splits(split_by="site", order=order).deal(1000, Placing(keys=keys), target))
    assert sorted(chain(*parts)) == list(range(1000))
    assert sum(len(set(keys[rows])) for rows in parts) == len(set(keys))
    assert list(map(len, parts)) == pytest.approx([550, 150, 150, 150], abs=10)
    assert (max(parts[0]) < min(parts[1])) == (order == "time")


def test_dependent_targets_are_not_shuffled_unasked():
    noise = torch.randn(300, 2, generator=torch.Generator().manual_seed(0))
    assert lists(Splits().deal(300, target=noise)) == lists(Splits(order="random").deal(300, target=noise.cumsum(0)))
    with pytest.raises(ValueError, match=r"--order time.*--order random"):
        Splits().deal(300, target=noise.cumsum(0))


@pytest.mark.parametrize(
    ("counts", "sources", "sizes"),
    [
        ({"train": 4, "dev": 3, "calibration": 2, "test": 1}, ["train", "dev", "calibration", "test"], [4, 3, 2, 1]),
        ({"train": 50, "valid": 20, "test": 30}, ["train", "valid", "valid", "test"], [50, 10, 10, 30]),
        ({"test": 40, "train": 60}, ["train", "train", "train", "test"], [30, 15, 15, 40]),
        ({"train": 70, "validation": 30}, ["train", *["validation"] * 3], [70, 10, 10, 10]),
    ],
)
def test_a_published_split_is_kept_and_completed(counts, sources, sizes):
    published = np.repeat(list(counts), list(counts.values()))
    parts = lists(Splits(column="split").deal(len(published), Placing(published=published)))
    assert [set(published[rows]) for rows in parts] == [{source} for source in sources]
    assert list(map(len, parts)) == sizes
    assert sorted(chain(*parts)) == list(range(len(published)))


def test_a_published_split_that_cannot_be_kept_is_named():
    published = np.repeat(["train", "test"], 20)
    with pytest.raises(ValueError, match="'extra' are none of"):
        Splits(column="split").deal(41, Placing(published=np.append(published, "extra")))
    with pytest.raises(ValueError, match="train and test both hold"):
        Splits(column="split", split_by="site").deal(40, Placing(keys=np.arange(40) % 9, published=published))
