import json
import math

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import conformal_torch as ct
from conformal_torch.core import storage
from tests.intervals import AbsoluteError


@pytest.fixture
def predictor():
    return ct.ConformalPredictor(AbsoluteError(2.0)).calibrate_scores([*range(18), math.inf], groups=["a.0"] * 19)


@pytest.fixture
def path(predictor, tmp_path):
    predictor.save(tmp_path / "conformal.safetensors")
    return tmp_path / "conformal.safetensors"


def rewrite_header(path, change):
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata()
    header |= change(header)
    safetensors.torch.save_file(tensors, path, header | {"sha256": storage._checksum(header["predictor"], tensors)})


def test_metadata_and_fingerprint_come_back_as_they_were(predictor, path):
    predictor.fingerprint = ["abc"]
    predictor.metadata = {"kind": "x", "state": {"tensor": "y"}, "größe": [1, None, -math.inf], "seed": np.int64(3)}
    predictor.save(path)
    loaded = ct.load(str(path))
    assert (loaded.metadata, loaded.fingerprint) == (predictor.metadata, ["abc"])
    assert (loaded.threshold(0.1, group="a.0"), loaded.threshold(0.05, group="a.0")) == (17, math.inf)
    with safetensors.safe_open(path, "pt") as file:
        json.loads(file.metadata()["predictor"], parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"when": {1, 2}}, "metadata.when: it is a set"),
        ({1: "one"}, "keys must be strings"),
        ({"hook": print}, "metadata.hook: it is a Python function"),
        ({"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}}, "two tensors"),
    ],
)
def test_what_cannot_be_stored_is_named_and_the_old_file_stays(predictor, path, metadata, message):
    before, predictor.metadata = path.read_bytes(), metadata
    with pytest.raises(ValueError, match=message):
        predictor.save(path)
    assert path.read_bytes() == before


def test_a_subclass_without_a_kind_is_not_saved_as_its_parent(path):
    class Changed(AbsoluteError):
        pass

    with pytest.raises(ValueError, match="Changed cannot be stored"):
        ct.ConformalPredictor(Changed()).calibrate_scores([1.0]).save(path)


def test_any_changed_byte_or_cut_is_noticed(path):
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in [*flipped, *(whole[:length] for length in (0, 7, 100, len(whole) - 1)), whole + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"conformal\.safetensors"):
            ct.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"format_version": "3"}, "newer format version 3.*upgrade"),
        (lambda _: {"format": "pt"}, "not a conformal_torch calibration"),
        (lambda old: {"predictor": old["predictor"].replace("tests_absolute_error", "novel")}, "'novel'.*upgrade"),
        (lambda old: {"predictor": old["predictor"].replace('"groups"', '"other"')}, "lacks the entry 'groups'"),
        (lambda _: {"predictor": "[]"}, "not a predictor"),
    ],
)
def test_newer_and_foreign_files_are_told_apart(path, change, message):
    rewrite_header(path, change)
    with pytest.raises(ValueError, match=message):
        ct.load(path)


def test_a_torch_checkpoint_and_a_missing_file_are_refused(path):
    torch.save({"scores": torch.ones(3)}, path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        ct.load(path)
    with pytest.raises(FileNotFoundError, match="no calibration file"):
        ct.load(path.with_name("missing"))


def test_a_loaded_predictor_outlives_its_file(path):
    loaded = ct.load(path)
    path.write_bytes(b"")
    assert loaded.threshold(group="a.0") == 17


def test_a_setting_that_this_release_lacks_is_named(path):
    ct.ConformalPredictor(ct.EllipsoidScore(ct.PredictedCovariance())).calibrate_scores([1.0]).save(path)
    rewrite_header(path, lambda old: {"predictor": old["predictor"].replace('"form"', '"novel"')})
    with pytest.raises(ValueError, match=r"cannot load .*'novel'"):
        ct.load(path)
