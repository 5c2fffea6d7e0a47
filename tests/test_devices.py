"""The choice of a device, and where results land, without a GPU."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import conformal_torch as ct
from conformal_torch.core.devices import choose_device
from conformal_torch.metrics import Coverage, CoverageByGroup, CoverageBySize, LogVolume, SetSize


@pytest.mark.parametrize(("name", "chosen"), [(None, "cuda:2"), ("cuda", "cuda:2"), ("cpu", "cpu")])
def test_each_rank_takes_its_own_gpu(name, chosen, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert choose_device(name) == torch.device(chosen)


@pytest.mark.parametrize("kind", [Coverage, CoverageByGroup, CoverageBySize, LogVolume, SetSize])
def test_a_metric_gives_results_on_its_device(kind):
    sets = ct.InteractionScore(mu=torch.zeros(2, 2)).region([[3.0, -3.0], [3.0, 3.0]], threshold=1.0)
    metric = kind()
    metric.update(sets, [[1, 0], [0, 1]], *[["new", "old"]] * (kind is CoverageByGroup))
    metric._device = torch.device("meta")  # `to` would move the states too, and they would lose their values.
    assert {result.device.type for result in tree_leaves(metric.compute())} == {"meta"}
