import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import torch

import conformal_torch as ct
from conformal_torch.cli import main
from conformal_torch.weights import check_weights
from tests.train.support import covers, evaluated, results
from train.regression.model import Regressor

CALIBRATION = "run/model/conformal.safetensors"
PLAIN_SCORE = "--conformal.score=conformal_torch.CopulaScore"


@pytest.fixture
def table():
    """Writes table.csv, with a time stamp, a constant, missing features, and targets on very different scales."""
    generator = np.random.default_rng(0)
    x, seconds, noise = generator.normal(size=(3, 600))
    target = np.stack([1e6 * (x + 0.1 * noise), 1e-6 * (seconds + 0.1 * noise + 0.02 * generator.normal(size=600))], 1)
    features = np.stack([x, 1.7e9 + seconds, np.ones(600)], axis=1)
    features[::100, 0] = np.nan

    def write():
        lines = [",".join(map(str, row)).replace("nan", "") for row in np.hstack([features, target])]
        Path("table.csv").write_text("\n".join(["x,time,one,target_big,target_small", *lines]))

    write()
    return features, target, write


def test_the_synthetic_config_covers_and_logs_with_the_callback(fit):
    sizes = ("--data.splits.validation=500", "--data.splits.calibration=999", "--data.splits.test=2000")
    fit("synthetic", "--data.rows=6000", *sizes, "--checkpoint.filename={conformal/coverage:.2f}")

    assert covers(results())
    assert list(Path("run/checkpoints").glob("conformal/coverage=0.[89]*.ckpt"))


def test_the_export_of_a_table_reproduces_the_calibrated_predictions(fit, table, capsys):
    assert "AutoScore chose" in fit("table", "--data.path=table.csv", "--trainer.max_epochs=10")

    assert results()["standardized_rmse"] < 0.25
    model, predictor = Regressor.load("run/model"), ct.load(CALIBRATION)
    check_weights(predictor, model)
    saved = pyarrow.parquet.read_table("run/splits/test.parquet").to_pydict()
    rows = [int(number) - 1 for number in saved["id"]]
    features, target = torch.from_numpy(table[0][rows]), table[1][rows]
    np.testing.assert_allclose(model(features)[:, 0], saved["pred_big"], atol=10)
    regions = predictor.predict(model(features), features=model.standardize(features))
    assert regions.contains(target).double().mean() == pytest.approx(results()["coverage"])
    for flag in f"--calibration={CALIBRATION}", "--model=run/model":
        command = evaluated(capsys, flag, "--data=run/splits/test.parquet")
        assert command["coverage"] == pytest.approx(results()["coverage"])
    pd.read_csv("table.csv").round({"x": 3, "time": 3, "target_big": 0}).to_csv("rounded.csv", index=False)
    for data, file in itertools.product(("table.csv", "rounded.csv"), (CALIBRATION, "other.safetensors")):
        assert main(["calibrate", "--model=run/model", f"--data={data}", f"--calibration={file}"]) == 1
        assert "copies of the model's training rows" in capsys.readouterr().err
    assert main(["update", "--model=run/model", "--data=rounded.csv"]) == 1
    assert "rows that trained" in capsys.readouterr().err
    assert predictor.output_names == ["big", "small"]
    answer = ct.pipeline("run/model")
    lower = [list(row["lower"].values()) for row in answer(features)]
    np.testing.assert_allclose(lower, regions.bounds()[0], rtol=1e-4)
    assert answer.drift.alarm_row is None
    with pytest.warns(ct.ConformalWarning, match="Drift alarm") as warned:
        for shifted in (features + torch.tensor([3, 0, 0])).repeat(2, 1).split(10):
            answer(shifted)
    assert len(warned) == 1 and answer.drift.alarm_row > len(features) and answer.drift.moved[0].name == "big"


def test_a_forecast_is_split_by_time_and_keeps_its_columns(fit, capsys):
    random = np.random.default_rng(0)
    heat, days = random.normal(size=301).cumsum(), pd.date_range("2024-01-01", periods=300)
    frame = pd.DataFrame({"day": days.strftime("%d/%m/%Y"), "note": "calm", "heat": heat[:-1], "pred_heat": 1.5})
    frame.assign(target_heat=heat[1:]).to_csv("table.csv", index=False)
    flags = ("table", "--data.path=table.csv", PLAIN_SCORE)
    assert "--order time" in fit(*flags, "--data.ignored_columns=[day,note]", status=1)
    frame.assign(target_heat=heat[1:]).sample(frac=1, random_state=0).to_csv("table.csv", index=False)
    fit(*flags, "--data.ignored_columns=note", "--time-column", "day", "--gap=2")

    assert results()["rows"] == {"train": 159, "validation": 45, "calibration": 45, "test": 45}
    test = pd.read_parquet("run/splits/test.parquet")
    kept = test[["day", "note", "input_heat", "input_pred_heat"]]
    pd.testing.assert_frame_equal(kept.set_axis(frame.columns, axis=1), frame[-45:].reset_index(drop=True))
    command = evaluated(capsys, "--model=run/model", "--data=run/splits/test.parquet")
    assert command["size"]["mean"] == pytest.approx(results()["mean_size"])
    assert command["coverage"] == pytest.approx(results()["coverage"])


def test_raw_rows_are_stored_only_on_request(fit):
    assert "--conformal.store_rows true" in fit(
        "synthetic", "--data.rows=30000", "--conformal.store_rows=false", status=1
    )
    assert not Path("run").exists()


def test_a_run_replaces_only_what_a_run_wrote(fit, table):
    flags = ("table", "--data.path=table.csv", PLAIN_SCORE, "--trainer.max_epochs=1")
    Path("run/model").mkdir(parents=True)
    for name in "model/model.safetensors", "model/conformal.safetensors", "results.json", "config.yaml":
        Path("run", name).write_text("mine")
        assert f"{Path('run', name)} was not written by a run" in fit(*flags, status=1)
        assert Path("run", name).read_text() == "mine" and not Path("run/checkpoints").exists()
        Path("run", name).unlink()
    Path("run/model/config.json").write_text("mine")
    Path("run/model/README.md").write_text("mine")
    fit(*flags, "--force")
    fit(*flags, "--seed_everything=1")
    Path("run/.run-files.json").unlink()  # As a run of version 0.2 left it.
    fit(*flags)
    assert Path("run/model/README.md").read_text() == "mine"
    own_data = ("--data.path=run/splits/test.parquet", "--data.feature_columns=x")
    assert "would replace its own data" in fit(*flags, *own_data, status=1)
    Path("run/model/config.json").write_text("edited")
    assert "changed since" in fit(*flags, status=1)


def test_missing_targets_are_counted_or_left_out(fit, table):
    _, target, write = table
    target[[4, 9], 1] = np.nan
    write()
    printed = fit("table", "--data.path=table.csv", status=1)
    assert "2 of 600 rows lack a target, the first with id 5, in 'target_small'" in printed
    assert "left out 2 of 600" in fit("table", "--data.path=table.csv", "--data.drop_missing_targets=true", PLAIN_SCORE)
    assert sum(results()["rows"].values()) == 598


def test_too_few_calibration_rows_give_unbounded_regions(fit, table):
    printed = fit("table", "--data.path=table.csv", "--data.splits.calibration=5", PLAIN_SCORE)
    assert "needs at least 9" in printed and "unbounded" in printed
    assert (results()["coverage"], results()["mean_size"]) == (1, None)


def test_a_diverged_run_leaves_the_earlier_export(fit, table):
    fit("table", "--data.path=table.csv", PLAIN_SCORE)
    before = {path: path.read_bytes() for path in Path("run/model").iterdir()}
    assert "diverged" in fit("table", "--data.path=table.csv", PLAIN_SCORE, "--model.learning_rate=1e30", status=1)
    assert {path: path.read_bytes() for path in Path("run/model").iterdir()} == before


def test_a_target_cannot_be_a_feature(fit, table):
    printed = fit("table", "--data.path=table.csv", "--data.feature_columns=[x,target_big]", status=1)
    assert "'target_big' is both a feature and a target" in printed


def test_a_column_of_words_is_named_and_can_be_left_out(fit, table):
    header, *lines = Path("table.csv").read_text().splitlines()
    Path("table.csv").write_text("\n".join([f"{header},Site", *(f"{line},north" for line in lines)]))
    printed = fit("table", "--data.path=table.csv", status=1)
    assert "line 2: column 'Site'" in printed and "--data.ignored_columns" in printed
    fit("table", "--data.path=table.csv", "--data.ignored_columns=site", PLAIN_SCORE)
    assert Regressor.load("run/model").feature_names == ["x", "time", "one"]


def test_two_ranks_calibrate_on_each_row_once(table, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    flags = ["--data.path=table.csv", "--data.splits.calibration=99", "--trainer.default_root_dir=run", PLAIN_SCORE]
    flags += ["--trainer.devices=2", "--trainer.strategy=ddp_fork", "--trainer.max_epochs=2", "--trainer.logger=false"]
    config = pytestconfig.rootpath / "configs" / "table.yaml"
    subprocess.run([sys.executable, "-m", "train", "fit", f"--config={config}", *flags], check=True, timeout=300)

    predictor = ct.load(CALIBRATION)
    assert predictor.n_calibration == 99
    check_weights(predictor, Regressor.load("run/model"))
    assert results()["standardized_rmse"] < 0.9
