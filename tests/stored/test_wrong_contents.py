"""Files whose checksum is right, but whose contents are not. Each was found by `tests.fuzz.calibrations`."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import safetensors
import safetensors.torch

import conformal_torch as ct
from conformal_torch.core.storage import _checksum


def changed(folder, name, place, value):
    """A stored file with `value` at a dotted place in its state, or with a tensor that `value` has changed."""
    source = Path(__file__).parent / "format_1" / f"{name}.safetensors"
    tensors = safetensors.torch.load_file(source)
    with safetensors.safe_open(source, "pt") as file:
        header = file.metadata()
    tree = json.loads(header["predictor"])
    if callable(value):
        tensors[place] = value(tensors[place])
    elif place:
        *steps, last = place.split(".")
        reduce(getitem, steps, tree["state"])[last] = value
    text = json.dumps(tree) if place else value
    safetensors.torch.save_file(tensors, folder / "c", header | {"predictor": text, "sha256": _checksum(text, tensors)})
    return folder / "c"


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        pytest.param("box", "", "[" * 100_000, id="deep"),
        ("box", "score.state", []),
        ("box", "metadata", 1),
        ("box", "calibration_scores", [True, True]),
        ("box", "calibration_scores.0", lambda scores: scores[None]),
        ("recall", "calibration_scores", ["a", "b"]),
        ("learned_interaction", "score", 1),
        ("local_ellipsoid", "score.state.covariance.state.features", "a"),
        ("local_ellipsoid", "score.state.covariance.state.n_neighbors", 10**12),
        pytest.param("interaction", "score.state.weight", 10**400, id="huge"),
        ("cross_interaction", "n_folds", 10**6),
        ("cross_interaction", "calibration_scores.0", lambda scores: scores * 1000),
    ],
)
def test_the_file_is_named_when_it_is_loaded(tmp_path, name, place, value):
    with pytest.raises(ValueError, match="cannot load"):
        ct.load(changed(tmp_path, name, place, value))
