"""Every method with CUDA inputs, against the same on the CPU."""

import pytest
import torch

import conformal_torch as ct
from tests.methods import METHODS

pytestmark = pytest.mark.gpu


def cuda(rows):
    return rows.map(torch.Tensor.cuda)


def assert_close(found, expected, rtol):
    assert all(values.is_cuda for values in found.values())
    torch.testing.assert_close(found, expected, rtol=rtol, atol=rtol, check_device=False)


@pytest.mark.parametrize("name", METHODS)
def test_calibrating_and_predicting_on_the_gpu_give_what_the_cpu_gives(name):
    method = METHODS[name]
    calibration, new = method.rows(99, 2), method.rows(300, 3)
    expected = method.results(method.calibrated(calibration), new)
    assert_close(method.results(method.calibrated(cuda(calibration)), cuda(new)), expected, 1e-12)


@pytest.mark.parametrize("name", [name for name, method in METHODS.items() if method.make_score])
def test_a_score_fitted_on_the_gpu_matches_the_cpus_and_can_be_saved_and_moved(name, tmp_path):
    method = METHODS[name]
    calibration, new = method.rows(99, 2), method.rows(50, 3)
    predictor = method.calibrated(cuda(calibration), method.fit(method.make_score(), cuda(method.fitting_rows)))
    found = method.results(predictor, cuda(new))
    assert_close(found, method.results(method.calibrated(calibration), new), 1e-6)
    predictor.save(tmp_path / "saved")
    assert_close(found, method.results(ct.load(tmp_path / "saved"), new), 1e-12)
    assert_close(method.results(ct.load(tmp_path / "saved").to("cuda"), cuda(new)), found, 0)


@pytest.mark.parametrize("name", METHODS)
def test_a_row_does_not_depend_on_its_batch_autocast_or_tf32(name, request):
    method = METHODS[name]
    predictor, new = method.calibrated(method.rows(99, 2)), cuda(method.rows(300, 3))
    whole = method.results(predictor, new)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    with torch.autocast("cuda", torch.bfloat16):
        for rows in (slice(None), slice(7, 8), slice(100, 133)):
            assert_close(method.results(predictor, new[rows]), {key: whole[key][rows] for key in whole}, 0)


@pytest.mark.parametrize("name", ["interaction", "learned_interaction"])
def test_label_sets_list_and_count_the_same_members(name):
    method = METHODS[name]
    predictor, new = method.calibrated(method.rows(99, 2)), method.rows(20, 3)
    here, there = method.predict(predictor, new), method.predict(predictor, cuda(new))
    assert there.count().value.is_cuda
    assert torch.equal(there.count().value.cpu(), here.count().value)
    expected, found = here.members(), there.members()
    for row in range(len(new)):
        assert found[row].is_cuda
        assert torch.equal(found[row].cpu(), expected[row])
        assert torch.equal(found.scores(row).cpu(), expected.scores(row))
