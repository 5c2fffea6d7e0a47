"""Without a limit, a set is listed whole or not at all, in Python and in the output fields."""

import math

import numpy as np
import pyarrow as pa
import pytest
import torch

import conformal_torch as ct
from conformal_torch.core.columns import AnswerOptions, records

NAMES = [f"n{label}" for label in range(14)]


def sets_of_sizes(*sizes):
    """Label k costs 2^k / 1024 more on than off, so a set of any size is the first so many binary numbers."""
    score = ct.InteractionScore(mu=np.zeros((14, 14)), label_names=NAMES)
    logits = np.tile(-(2.0 ** np.arange(14)) / 1024, (len(sizes), 1))
    thresholds = score.lowest(logits) + (torch.tensor(sizes) - 0.5) / 1024
    sets = ct.ConformalPredictor(score).calibrate_scores(torch.linspace(0, 30, 99)).predict(logits)
    sets.threshold = thresholds
    return sets


def binary(count):
    return [[name for bit, name in enumerate(NAMES) if number >> bit & 1] for number in range(count)]


@pytest.mark.parametrize("algorithm", ["auto", "pbecp"])
def test_members_are_whole_or_absent(algorithm):
    members = sets_of_sizes(0, 3, 10_000, 10_001).members(algorithm=algorithm)
    assert members.counts.tolist() == [0, 3, 10_000, 0]
    assert members.complete.tolist() == [True, True, True, False]
    assert members.names(0) == [] and members.names(2) == binary(10_000)
    for unpack in (members.__getitem__, members.indices, members.names, members.scores, members.p_values):
        with pytest.raises(ValueError, match=r"row 3 has more than 10,000 members.*limit="):
            unpack(3)


def test_a_search_that_ran_out_of_work_lists_no_part():
    members = sets_of_sizes(5000).members(max_steps=500)
    assert members.counts.item() == 0 and not members.complete.item()
    with pytest.raises(ValueError, match="max_steps"):
        members.names(0)


@pytest.mark.parametrize("labels", [3, 20])
def test_the_whole_space_is_listed_only_if_it_is_small(labels):
    members = ct.InteractionScore(mu=np.zeros((labels, labels))).region(np.zeros((1, labels)), math.inf).members()
    assert members.counts.item() == (8 if labels == 3 else 0)


def test_many_rows_that_are_too_large_take_no_memory():
    score = ct.InteractionScore(mu=np.zeros((14, 14)))
    assert score.region(np.zeros((7000, 14)), 100.0).members().counts.sum() == 0


@pytest.mark.parametrize(
    ("options", "listed"),
    [({}, [0, 3, 1200, None]), ({"whole_sets": False}, [None] * 4), ({"limit": 7}, [0, 3, 7, 7])],
)
def test_the_output_fields_are_whole_unless_a_limit_was_given(options, listed):
    sizes = [0, 3, 1200, 10_001]
    sets = sets_of_sizes(*sizes)
    columns = sets.columns(AnswerOptions(NAMES, **{"limit": None} | options))
    for row, (answer, count, size) in enumerate(zip(records(columns), listed, sizes, strict=True)):
        assert answer["size"] == size and answer["size_exact"] and not answer["cut_short"]
        assert answer["certain"] == [] and answer["possible"] == NAMES[: max(size - 1, 0).bit_length()]
        if count is None:
            assert answer["sets"] is None
        else:
            assert [member["labels"] for member in answer["sets"]] == binary(count)
            assert [member["p_value"] for member in answer["sets"]] == sets.members(count).p_values(row).tolist()
        if "limit" not in options:
            assert [member["labels"] for member in answer["best_sets"]] == binary(min(size, 5))
        assert answer["complete"] == (len(answer["sets"] or answer.get("best_sets", [])) == size)
    for field in ("sets", "certain", "possible"):
        assert pa.array(columns[field].values).to_pylist() == list(columns[field].values)


def test_the_bounds_of_listed_rows_are_those_of_the_search():
    rng = np.random.default_rng(0)
    logits = rng.normal(-2, 3, (200, 14))
    labels = rng.logistic(logits) > 0
    predictor = ct.ConformalPredictor(ct.InteractionScore().fit(target=labels[:20]))
    sets = predictor.calibrate(logits[20:], labels[20:]).predict(logits, alpha=0.5)
    columns = sets.columns(AnswerOptions(NAMES, limit=25))
    assert 20 < sum(columns["complete"].values) < 180
    for field, expected in zip(("certain", "possible"), sets.bounds(), strict=True):
        assert list(columns[field].values) == [np.array(NAMES)[row].tolist() for row in expected.numpy()]


def test_tied_members_are_chosen_in_the_order_of_the_search():
    """The choice must not be left to the standard library, whose selection differs between platforms."""
    sets = ct.InteractionScore(mu=np.zeros((12, 12))).region(np.full((1, 12), -1.0), 7.0)
    everything = sets.members().indices(0)
    for limit in (5, 20, 50, 100):
        assert sets.members(limit).indices(0) == everything[:limit]
