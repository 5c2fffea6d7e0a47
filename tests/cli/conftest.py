import shutil
from types import SimpleNamespace

import pytest

from conformal_torch.cli import main
from conformal_torch.io import choosing
from tests.cli import support


@pytest.fixture
def run(capsys, tmp_path, monkeypatch, request):
    """Runs the command in this process, in an empty folder. Words may be paths; `status` is what it must return.

    The default score is the plain one, which can be checked by hand. test_default_score.py tests the real default.
    """
    monkeypatch.chdir(tmp_path)
    if request.path.name != "test_default_score.py":
        monkeypatch.setattr(choosing, "_MOST_COMPARED_OUTPUTS", 0)

    def run(line, *words, status=0):
        capsys.readouterr()
        try:
            returned = main([*line.split(), *map(str, words)])
        except SystemExit as exit:
            returned = exit.code
        result = support.Result(returned, *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def logits(run, tmp_path):
    """train.csv, calibration.csv and test.csv with saved logits, and the arrays in each."""
    arrays = {}
    for seed, (name, rows) in enumerate({"train": 12, "calibration": 199, "test": 300}.items()):
        arrays[name] = support.labelled_logits(rows, seed)
        support.write_csv(tmp_path / f"{name}.csv", support.logit_rows(*arrays[name]))
    return SimpleNamespace(**arrays)


@pytest.fixture(scope="session")
def _text_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    model, tokenizer = support.save_model(folder / "model")
    arrays = {}
    for seed, (name, rows) in enumerate({"train": 12, "calibration": 199, "test": 150}.items()):
        records, *arrays[name] = support.labelled_texts(model, tokenizer, rows, seed)
        support.write_jsonl(folder / f"{name}.jsonl", records)
    return folder, arrays


@pytest.fixture
def texts(run, _text_files, tmp_path):
    """A calibrated `model` folder, train.jsonl, calibration.jsonl and test.jsonl, and the logits and labels of each."""
    folder, arrays = _text_files
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    run("calibrate --model model --train train.jsonl --data calibration.jsonl")
    return SimpleNamespace(**arrays)
