"""Calibrating again keeps the score, the level and the earlier file, and nothing of the user's is lost or leaked."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import conformal_torch as ct
from tests.cli.support import logit_rows, regression, regression_rows, write_csv

FILE, PREVIOUS = Path("conformal.safetensors"), Path("conformal.previous.safetensors")


@pytest.fixture(autouse=True)
def months(run, tmp_path):
    for seed, name in enumerate(("march", "june")):
        write_csv(tmp_path / f"{name}.csv", regression_rows(*regression(200, seed)))


def test_the_fitted_score_the_level_and_the_earlier_file_are_kept(run):
    run("calibrate --data march.csv --score box --alpha 0.2")
    march, before = ct.load(FILE), FILE.read_bytes()
    run("calibrate --data june.csv")
    june, (preds, target, _) = ct.load(FILE), regression(200, 1)
    assert (june.alpha, june.n_calibration, PREVIOUS.read_bytes()) == (0.2, 200, before)
    assert june.threshold() == pytest.approx(march.calibrate(preds, target).threshold(0.2))


def test_flags_change_what_they_name_and_start_over_forgets_all(run):
    run("calibrate --data march.csv --density --alpha 0.2 --lower-limit -99")
    run("calibrate --data june.csv --score box")
    box = ct.load(FILE)
    assert (repr(box.score), box.alpha, box.n_calibration) == ("CopulaScore(lower_limit=-99.0)", 0.2, 100)
    run("calibrate --data june.csv --start-over")
    assert (repr(ct.load(FILE).score), ct.load(FILE).alpha) == (repr(ct.EllipsoidScore()), 0.1)


def test_another_rule_keeps_the_fitted_score(run, logits):
    run("calibrate --data calibration.csv --train train.csv")
    mu = ct.load(FILE).score.mu
    run("calibrate --data test.csv --rule selective")
    assert type(ct.load(FILE)) is ct.SelectivePredictor and ct.load(FILE).score.mu.equal(mu) and mu.any()


def test_the_same_table_keeps_its_split_and_a_sorted_one_is_split_again(run):
    run("calibrate --data march.csv --hold-out 0.2")
    first = ct.load(FILE)
    for alpha in (0.3, 0.4):
        assert "fitting on" not in run(f"calibrate --data march.csv --alpha {alpha}").err
        assert (ct.load(FILE).n_calibration, ct.load(FILE).threshold()) == (80, first.threshold(alpha))
    assert run("evaluate --data march.csv --json").json["rows"] == 40
    pd.read_csv("march.csv").round(4)[::-1].to_csv("march.csv", index=False)
    assert "fitted again" in run("calibrate --data march.csv").err


def test_the_fitting_file_of_an_earlier_run_is_refused(run):
    run("calibrate --fit march.csv --data june.csv")
    assert "copies of the rows that fitted" in run("calibrate --data march.csv", status=1).err


def test_a_file_of_format_1_lends_its_score(run):
    shutil.copy(Path(__file__).parents[1] / "stored/format_1/ellipsoid.safetensors", FILE)
    rows = [{"preds": [0, 0, 0], "target": [at / 9, 1, -at / 7], "group": "a"} for at in range(30)]
    pd.DataFrame(rows).to_parquet("new.parquet")
    run("calibrate --data new.parquet")
    assert ct.load(FILE).n_calibration == 30


def test_other_outputs_start_anew(run, logits):
    run("calibrate --data march.csv --alpha 0.2")
    assert "only its alpha is kept" in run("calibrate --data calibration.csv").err
    assert (ct.load(FILE).score.task, ct.load(FILE).alpha, ct.load(PREVIOUS).score.task) == (
        "labels",
        0.2,
        "regression",
    )


def test_training_rows_are_refused_by_their_texts_also_later(run, texts):
    for name in ("calibration.jsonl", "test.jsonl"):
        shutil.copy(name, f"copy_of_{name}")
    run("calibrate --model model --train test.jsonl --data calibration.jsonl")
    for flags in ("--train test.jsonl", "", "--start-over", "--calibration other.safetensors"):
        error = run(f"calibrate --model model --data copy_of_test.jsonl {flags}", status=1).err
        assert "the model's training rows" in error
    assert "rows that trained" in run("update --model model --data copy_of_test.jsonl", status=1).err
    run("calibrate --model model --data calibration.jsonl --calibration other.safetensors")


def test_training_rows_are_refused_by_their_labels(run, logits, tmp_path):
    values, labels = logits.test
    write_csv(tmp_path / "labels.csv", logit_rows(values * 0, labels[::-1]))
    assert "copies of" in run("calibrate --train labels.csv --data test.csv", status=1).err
    run("calibrate --train labels.csv --data calibration.csv --score learned")
    run("calibrate --data calibration.csv --fit-share 0.4")
    assert "the training rows" in run("calibrate --data test.csv", status=1).err


def test_raw_rows_are_stored_only_when_allowed(run):
    assert "--store-rows" in run("calibrate --data march.csv --score local-ellipsoid", status=1).err
    assert not FILE.exists()
    run("calibrate --data march.csv --score local-ellipsoid --store-rows")
    run("calibrate --data june.csv")  # The same rows stay in the file.
    assert "--store-rows" in run("calibrate --data june.csv --fit-share 0.5", status=1).err


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_only_calibrations_are_replaced_unless_forced(run, name):
    Path(name).write_bytes(b'\x10\0\0\0\0\0\0\0{"weights": 1}  ')
    assert "--force" in run(f"calibrate --data march.csv --calibration {name}", status=1).err
    run("calibrate --data march.csv")
    with pytest.raises(ValueError, match="force=True"):
        ct.load(FILE).save(name)
    assert b"weights" in Path(name).read_bytes()
    run(f"calibrate --data march.csv --calibration {name} --force")
    assert ct.load(name).n_calibration == 100


def test_a_damaged_calibration_is_replaced(run):
    run("calibrate --data march.csv")
    FILE.write_bytes(FILE.read_bytes()[:300])
    assert "starting over" in run("calibrate --data june.csv").err
