"""Device handling without a GPU. Meta tensors have no values, so code that reads one, or mixes devices, raises."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import conformal_torch as ct
from tests.regression.noisy_rows import noisy_rows, on, region_of

SCORES = {
    "global": ct.EllipsoidScore(),
    "local": ct.EllipsoidScore(ct.LocalCovariance(10)),
    "local density": ct.EllipsoidScore(ct.LocalCovariance(10), density=True, drop_missing=True),
    "learned": ct.EllipsoidScore(ct.LearnedCovariance(shift=True, max_steps=0)),
    "box": ct.CopulaScore(),
    "normalized box": ct.CopulaScore(normalized=True, max_steps=5),
}


class Operations(TorchDispatchMode):
    """Counts torch's operations, and fails on one that mixes devices: meta tensors alone let some of those pass."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        devices = {each.device for each in tree_leaves((args, kwargs)) if torch.is_tensor(each) and each.ndim}
        assert len(devices) <= 1, function
        return function(*args, **kwargs or {})


def all_results(score, rows):
    region = region_of(score, rows, 2.0)
    many = rows["target"][:, None].expand(-1, 5, -1)
    return [score.score(**rows), region.contains(many), region.log_size(), *region.bounds(), region[1:3].log_size()]


@pytest.mark.parametrize("name", SCORES)
def test_results_stay_on_the_device_with_no_wait_and_no_loop_over_rows(name):
    score, counts = SCORES[name].fit(**noisy_rows(19)), []
    for rows in (noisy_rows(10), noisy_rows(200)):
        there = on(rows, "meta")
        with Operations() as operations:
            results = all_results(score, there)
        counts.append(operations.count)
        assert all(result.is_meta for result in results)
        assert [(each.shape, each.dtype) for each in results] == [(e.shape, e.dtype) for e in all_results(score, rows)]
    assert counts[1] <= counts[0]


@pytest.mark.parametrize("name", ["global", "learned", "box", "normalized box"])
def test_the_default_device_changes_nothing(name):
    score, rows = copy.deepcopy(SCORES[name]), noisy_rows(40)

    def results():
        region = region_of(score.fit(**rows), rows, 0.9).clip(-1, [1, 2, 3])
        return [*all_results(score, rows), *region.project([1, 2, 3]), region.size().log_size, region.empty]

    expected = results()
    with torch.device("meta"):
        found = results()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_score_that_is_moved_leaves_nothing_behind():
    score = ct.EllipsoidScore(ct.LearnedCovariance(max_steps=0)).fit(**noisy_rows(19))
    before = score.covariance
    assert score.to("cpu").covariance is before
    network = score.to("meta").covariance._network
    assert all(each.is_meta for each in (*network.weights, *network.biases, *vars(network.scaling).values()))
    assert before._network.weights[0].is_cpu
