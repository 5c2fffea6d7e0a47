"""`torch.set_default_device` changes nothing. The meta device stands in for a GPU: its tensors have no values."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._device import _device_constructors

import conformal_torch as ct
from tests.methods import FOLDS, METHODS

PACKAGE = Path(ct.__file__).parent


@pytest.mark.parametrize("name", METHODS)
def test_fitting_calibrating_storing_and_predicting_ignore_the_default_device(name, tmp_path):
    method = METHODS[name]
    calibration, new = method.rows(99, 2), method.rows(20, 3)
    expected = method.results(method.calibrated(calibration), new)
    score = method.make_score and method.make_score()
    options = {"folds": torch.arange(99) % FOLDS} if method.is_cross else {}

    def rows_on_the_cpu(n, seed):
        with torch.device("cpu"):
            return method.rows(n, seed)

    with torch.device("meta"):
        if score is not None:
            replace(method, rows=rows_on_the_cpu).fit(score, rows_on_the_cpu(80, 0))
        method.calibrated(calibration, score, **options).save(tmp_path / "saved", store_rows=True)
        found = method.results(ct.load(tmp_path / "saved"), new)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_every_new_tensor_names_its_device():
    factories = {f"torch.{function.__name__}" for function in _device_constructors()}
    without = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in factories
        and not any(keyword.arg in ("device", None) for keyword in node.keywords)
    ]
    assert not without
