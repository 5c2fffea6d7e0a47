import pytest
import torch
from safetensors.torch import load_file

import conformal_torch as ct
from tests.methods import METHODS, Rows
from tests.stored.others import OTHERS
from tests.stored.write import FOLDER, GROUPS

RESULTS = sorted(FOLDER.parent.glob("format_*/*.results.safetensors"))


def test_every_method_is_stored_in_the_current_format():
    missing = [name for name in METHODS if not (FOLDER / f"{name}.results.safetensors").exists()]
    assert not missing, "run python -m tests.stored.write"


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: f"{path.parent.name}/{path.name.split('.')[0]}")
def test_files_of_earlier_releases_give_the_same_results(path):
    name, expected = path.name.split(".")[0], load_file(path)
    rows = Rows(expected.pop("preds"), expected.pop("target"), expected.pop("features"))
    predictor = ct.load(path.with_name(f"{name}.safetensors"))
    assert (predictor.fingerprint, predictor.metadata) == (["weights"], {"method": name})
    # Another processor or torch release may round the last bits otherwise.
    torch.testing.assert_close(METHODS[name].results(predictor, rows, groups=GROUPS), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", OTHERS)
def test_other_files_give_the_same_results(name):
    (_, load, results), paths = OTHERS[name], list(FOLDER.parent.glob(f"format_*/{name}.safetensors"))
    assert paths, "run python -m tests.stored.write"
    for path in paths:
        expected = load_file(path.with_suffix(".other.safetensors"))
        rows = Rows(expected["preds"], expected["target"], expected["features"])
        torch.testing.assert_close(results(load(path), rows), expected["result"], rtol=1e-9, atol=1e-9)
