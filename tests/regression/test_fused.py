"""The fused kernels without a GPU: interpreted, compiled, and given up when they fail."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import conformal_torch as ct
from conformal_torch.regression import kernels
from conformal_torch.regression.kernels import cuda, plain
from conformal_torch.regression.kernels.estimates import Estimates
from tests.regression.noisy_rows import noisy_rows, region_of

FUSED = "conformal_torch.regression.kernels.fused"
ROOT = Path(__file__).parents[2]


def test_the_kernels_match_the_cpp_in_tritons_interpreter():
    pytest.importorskip("triton")
    # Triton chooses between its interpreter and its compiler when it is imported.
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/gpu/test_gpu_kernels.py"],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_to_exactly_rounded_arithmetic(capability, monkeypatch, tmp_path):
    triton, fused = pytest.importorskip("triton"), pytest.importorskip(FUSED)
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", capability, 32),
    )
    compiled = []

    def compile_instead_of_launching(kernel, grid):
        return lambda *arguments, **options: compiled.append(kernel.warmup(*arguments, grid=grid, **options).asm)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_instead_of_launching)
    ones = torch.ones(3, 100, 8, dtype=torch.float64)
    factor, center = ones[:, :8], ones[:, 0]
    fused.nearest(Estimates(ones[0]), center, 1)
    fused.local_factors(ones[0, :, :3], center.int(), 0.9, factor[0, :3, :3], 0.0)
    fused.squared_distances(factor[:, :3, :3], center[:, :3], ones[:, :1, :3])
    fused.contains(factor[:, :2, :2], center[:, :2], ones[:, :1, :2], center[:, 0], center[:, 0])
    fused.contains(ones.new_ones(1, 17, 17), ones[:, :17, 0], ones.new_ones(3, 1, 17), center[:, 0], None)
    fused.contains(factor, center, ones.float(), center[:, 0], None)
    assert len(compiled) == 6
    for code in compiled:
        assert f".target sm_{capability}" in code["ptx"] and code["cubin"]
        # The assembler may fuse a multiplication or an addition that names no rounding.
        assert not re.findall(r"\b(?:fma\.\w+|mul|add|sub|\w+\.approx\S*)\.f64", code["ptx"])
    # A thread has two candidates of eight floats, and reads each float once, four at a time.
    assert re.findall(r"ld\.global\S*32\b", compiled[-1]["ptx"]) == ["ld.global.v4.b32"] * 4


def fail(*arguments):
    raise RuntimeError("at 3:4\nno C compiler")


def right_kernels():
    """Stands in for the fused kernels, whose own tests run in another process."""

    def contains(factor, center, targets, threshold, lowest):
        scores = torch.from_numpy(plain.squared_distances(factor, center, targets).numpy() ** 0.5)
        return scores <= threshold[:, None], targets.isnan().any()

    return vars(plain) | {"contains": contains, "search_bytes": lambda n, k: 4 * n}


FAULTS = {
    "no Triton": (None, "ModuleNotFoundError"),
    "no compiler": ({"nearest": fail}, r"RuntimeError: no C compiler\)"),
    "a later failure": ({"search_bytes": fail}, "no C compiler"),
    "neighbours": ({"nearest": lambda index, queries, k: plain.nearest(index, queries, k + 1)[:, 1:]}, "differ"),
    "factors": ({"local_factors": lambda *given: plain.local_factors(*given).float().double()}, "differ"),
    "distances": ({"squared_distances": lambda *given: plain.squared_distances(*given) * (1 + 1e-15)}, "differ"),
    "membership": ({"contains": lambda *given: (given[2][..., 0] > 0, torch.tensor(False))}, "differ"),
}


@pytest.fixture
def take_cudas_path(monkeypatch):
    def take(replaced):
        fused = None if replaced is None else SimpleNamespace(**right_kernels() | replaced | {"__spec__": None})
        monkeypatch.setitem(sys.modules, FUSED, fused)
        monkeypatch.setattr(kernels, "_kernels", lambda device: cuda)
        monkeypatch.setattr(cuda, "_passed", set())
        monkeypatch.setattr(cuda, "_failed", set())

    return take


def results(m=3):
    score, rows = ct.EllipsoidScore(ct.LocalCovariance(10)).fit(**noisy_rows(99, m)), noisy_rows(20, m, seed=1)
    return score.score(**rows), region_of(score, rows, 2.0).contains(rows["target"])


@pytest.mark.parametrize("fault", FAULTS)
def test_kernels_that_fail_or_differ_give_way_to_plain_torch_with_one_warning(fault, take_cudas_path):
    expected, (replaced, reason) = results(), FAULTS[fault]
    take_cudas_path(replaced)
    with pytest.warns(ct.ConformalWarning, match=f"cannot be used on cpu.*{reason}") as caught:
        for _ in range(2):
            torch.testing.assert_close(results(), expected, rtol=1e-12, atol=0)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_right_kernels_are_checked_once_and_leave_the_random_state_alone(take_cudas_path):
    sizes, state = [], torch.get_rng_state()
    take_cudas_path({"nearest": lambda *given: sizes.append(len(given[0].points)) or plain.nearest(*given)})
    rows = noisy_rows(99)
    with torch.device("meta"):  # Nor may their samples follow the default device.
        for _ in range(2):
            region_of(ct.EllipsoidScore(ct.LocalCovariance("auto")).fit(**rows), rows, 2.0).contains(rows["target"])
    assert sizes[0] == 2500 and set(sizes[1:]) == {99}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("error")
def test_many_targets_take_plain_torch_without_a_warning(take_cudas_path):
    expected = results(65)
    take_cudas_path(dict.fromkeys(["local_factors", "squared_distances", "contains"], fail))
    torch.testing.assert_close(results(65), expected, rtol=1e-9, atol=0)


def test_running_out_of_memory_is_the_callers_error_and_condemns_nothing(take_cudas_path):
    def too_large(*arguments):
        raise torch.OutOfMemoryError

    take_cudas_path({"nearest": too_large})
    with pytest.raises(torch.OutOfMemoryError):
        results()
    assert not cuda._failed


class Readers(TorchFunctionMode):
    """Names the torch calls that make a new tensor from some values."""

    def __init__(self, values):
        self.storage, self.names = values.untyped_storage().data_ptr(), []

    def shares(self, each):
        return torch.is_tensor(each) and each.untyped_storage().data_ptr() == self.storage

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        made = [each for each in tree_leaves(result) if torch.is_tensor(each) and not self.shares(each)]
        if made and any(map(self.shares, tree_leaves(args))):
            self.names.append(function.__name__)
        return result


def test_nothing_but_the_membership_kernel_reads_the_candidates(take_cudas_path):
    region = region_of(ct.EllipsoidScore().fit(**noisy_rows(30)), noisy_rows(4), 2.0)
    candidates, inside = torch.zeros(4, 9, 3), torch.ones(4, 9, dtype=torch.bool)
    with Readers(candidates) as without_the_kernel:
        region.contains(candidates)
    right = right_kernels()["contains"]
    take_cudas_path({"contains": lambda *given: (inside, False) if len(given[2]) == 4 else right(*given)})
    with Readers(candidates) as with_it:
        assert torch.equal(region.contains(candidates), inside)
    assert without_the_kernel.names and not with_it.names
