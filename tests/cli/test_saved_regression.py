"""The command on saved regression predictions, and on one table that it splits itself."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import conformal_torch as ct
from conformal_torch.cli.arguments import parse
from conformal_torch.regression.predicted_covariance import FORMS
from conformal_torch.splitting import Split
from tests.cli.support import regression, regression_rows, write_csv, write_jsonl

FIT, CALIBRATION, TEST = regression(150, 0), regression(99, 1), regression(60, 2)
SCORES = {
    "ellipsoid": lambda: ct.EllipsoidScore(),
    "ellipsoid --density": lambda: ct.EllipsoidScore(density=True),
    "local-ellipsoid --neighbors 20 --local-weight 0.8": lambda: ct.EllipsoidScore(ct.LocalCovariance(20, 0.8)),
    "learned-ellipsoid --density": lambda: ct.EllipsoidScore(ct.LearnedCovariance(), density=True),
    "predicted-ellipsoid --covariance-form std": lambda: ct.EllipsoidScore(ct.PredictedCovariance("std")),
    "box": lambda: ct.CopulaScore(),
    "normalized-box": lambda: ct.CopulaScore(normalized=True),
}


@pytest.fixture(autouse=True)
def tables(run, tmp_path):
    for name, arrays in {"fit": FIT, "calibration": CALIBRATION, "test": TEST, "all": regression(400, 3)}.items():
        write_csv(tmp_path / f"{name}.csv", regression_rows(*arrays))


@pytest.mark.parametrize("flags", SCORES)
def test_every_score_equals_the_library(run, flags):
    score = SCORES[flags]().fit(preds=FIT[0], target=FIT[1], features=FIT[2])
    predictor = ct.ConformalPredictor(score).calibrate(*CALIBRATION[:2], features=CALIBRATION[2])
    region = predictor.predict(TEST[0], features=TEST[2])

    run(f"calibrate --fit fit.csv --data calibration.csv --device cpu --store-rows --score {flags}")
    rows = run("predict --data test.csv").rows
    for end, expected in zip(("lower", "upper"), region.bounds(), strict=True):
        found = np.array([[row[end]["heat"], row[end]["cool"]] for row in rows], dtype=float)
        np.testing.assert_allclose(found, expected.nan_to_num(posinf=np.nan, neginf=np.nan))
    found = run("evaluate --data test.csv --json").json
    assert found["coverage"] == region.contains(TEST[1]).double().mean()
    assert found["size"]["mean"] == pytest.approx(region.log_size().exp().mean().item())


def test_the_flag_offers_the_librarys_covariance_forms(capsys):
    with pytest.raises(SystemExit):
        parse(["calibrate", "--help"])
    assert f"holds: {', '.join(FORMS)} (default" in " ".join(capsys.readouterr().out.split())


def test_a_row_describes_its_whole_ellipsoid(run):
    run("calibrate --train fit.csv --data calibration.csv")
    inside = []
    for row, truth in zip(run("predict --data test.csv").rows, TEST[1], strict=True):
        offset = truth - list(row["center"].values())
        inside.append(offset @ np.linalg.solve(row["covariance"], offset) <= row["radius"] ** 2)
        assert np.exp(row["log_volume"]) == pytest.approx(
            np.pi * row["radius"] ** 2 * np.linalg.det(row["covariance"]) ** 0.5
        )
    assert run("evaluate --data test.csv --json").json["coverage"] == np.mean(inside)
    assert (
        run("predict --data test.csv --format text")
        .out.splitlines()[1]
        .startswith(f"  heat  {TEST[0][0, 0]:.6g}, from")
    )


def test_one_table_is_split_three_ways_without_overlap(run):
    preds, target, _ = regression(400, 3)
    split, positions = Split(hold_out=0.25, fit_share=0.6), np.arange(400)
    held_out, fits = split.held_out(positions), split.fits(torch.from_numpy(positions)).numpy()
    calibrates = ~held_out & ~fits
    assert (held_out.sum(), fits.sum(), calibrates.sum()) == (100, 180, 120)
    score = ct.EllipsoidScore().fit(preds=preds[fits], target=target[fits])
    predictor = ct.ConformalPredictor(score).calibrate(preds[calibrates], target[calibrates])
    expected = predictor.predict(preds[held_out]).contains(target[held_out]).double().mean()

    run("calibrate --data all.csv --hold-out 0.25 --fit-share 0.6 --shard-rows 37")
    assert ct.load("conformal.safetensors").threshold(0.1) == pytest.approx(predictor.threshold(0.1))
    pd.read_csv("all.csv").to_parquet("all.parquet")
    for name in ("all.csv", "all.parquet"):
        found = run(f"evaluate --data {name} --json").json
        assert (found["rows"], found["coverage"], found["warnings"]) == (100, expected, [])
    assert run("evaluate --data test.csv --json").json["rows"] == 60


def test_the_split_is_part_of_the_file_format():
    assert np.flatnonzero(Split(hold_out=0.05, seed=0).held_out(np.arange(100))).tolist() == [18, 21, 76, 90, 94]


def test_rows_added_to_the_table_later_are_evaluated(run):
    run("calibrate --data all.csv --hold-out 0.25")
    with open("all.csv", "a") as file:
        file.writelines(Path("test.csv").read_text().splitlines(keepends=True)[1:])
    assert run("evaluate --data all.csv --json").json["rows"] == 160


def test_fitting_rows_never_calibrate_and_evaluating_used_rows_is_flagged(run):
    assert "are one file" in run("calibrate --fit all.csv --data ./all.csv", status=1).err
    pd.concat([pd.read_csv("all.csv"), pd.read_csv("fit.csv")[:60]]).sample(frac=1).to_parquet(
        "mixed.parquet", index=False
    )
    assert "copies of the rows that fitted" in run("calibrate --fit fit.csv --data mixed.parquet", status=1).err
    assert not Path("conformal.safetensors").exists()
    run("calibrate --data all.csv")
    (warning, *_) = run("evaluate --data all.csv --json").json["warnings"]
    assert "These rows were used to train, fit or calibrate" in warning


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.sort_values("pred_heat"),
        lambda table: table.drop(index=200),
        lambda table: table.round(1),
        lambda table: table.round(5).sort_values("target_cool"),
    ],
    ids=["sorted", "one row deleted", "rounded", "rounded and sorted"],
)
def test_held_out_rows_are_found_in_a_table_that_was_changed(run, change, with_ids):
    table = pd.read_csv("all.csv").drop(columns="id", errors="ignore")
    table = table.assign(id=table.index + 1000) if with_ids else table
    table.to_csv("all.csv", index=False)
    run("calibrate --data all.csv --hold-out 0.25")
    held_out = table[Split(hold_out=0.25).held_out(np.arange(400))]
    changed = change(table)
    changed.to_parquet("all.parquet", index=False)
    changed[changed.index.isin(held_out.index)].to_parquet("held_out.parquet", index=False)
    found, expected = (run(f"evaluate --data {name}.parquet --json").json for name in ("all", "held_out"))
    assert (found["rows"], found["coverage"]) == (changed.index.isin(held_out.index).sum(), expected["coverage"])


def test_a_table_whose_held_out_rows_cannot_be_told_is_refused(run):
    run("calibrate --data all.csv --hold-out 0.25")
    pd.read_csv("all.csv").round(2)[::-1].to_csv("all.csv", index=False)
    assert "both rounded and reordered" in run("evaluate --data all.csv", status=1).err


def test_another_table_with_the_same_ids_is_evaluated_whole(run):
    for name in ("all.csv", "test.csv"):
        pd.read_csv(name).assign(id=lambda table: table.index).to_csv(name, index=False)
    run("calibrate --data all.csv --hold-out 0.25")
    assert run("evaluate --data test.csv --json").json["rows"] == 60


def test_new_rows_that_merely_equal_old_ones_are_not_warned_of(run, tmp_path):
    for seed, name in enumerate(("old", "new")):
        grades = np.random.default_rng(seed).integers(1, 6, (300, 2)).tolist()
        write_csv(tmp_path / f"{name}.csv", [{"prediction": guess, "actual": grade} for guess, grade in grades])
    run("calibrate --data old.csv")
    assert run("evaluate --data new.csv --json").json["warnings"] == []


def test_the_level_given_to_calibrate_is_the_default_later(run):
    run("calibrate --data all.csv --alpha 0.25")
    assert run("evaluate --data test.csv --json").json["alpha"] == 0.25
    assert run("predict --data test.csv").out == run("predict --data test.csv --alpha 0.25").out
    assert run("evaluate --data test.csv --json --alpha 0.1").json["alpha"] == 0.1


def test_one_table_becomes_a_report_in_two_commands(run):
    run("calibrate --data all.csv --hold-out 0.25")
    found = run("evaluate --data all.csv --report report.html --json").json
    assert f"{found['coverage']:.1%}" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("columns", "flags"),
    [
        (
            {
                "pred_heat": "Heat predicted",
                "pred_cool": "Cool predicted",
                "target_heat": "Heat",
                "target_cool": "Cool",
            },
            "",
        ),
        ({"target_heat": "actual_heat", "target_cool": "actual_cool"}, ""),
        (
            {"pred_heat": "p", "pred_cool": "q", "target_heat": "y", "target_cool": "z"},
            "--predictions p,q --targets y,z",
        ),
        ({"target_heat": "seen_heat", "target_cool": "seen_cool"}, "--targets seen_*"),
        ({"target_heat": "seen_Heat", "target_cool": "seen_Cool"}, "--targets seen_*"),
        (
            {
                f"{a}_{name}": f"y_{b}_{name}"
                for a, b in (("pred", "pred"), ("target", "true"))
                for name in ("heat", "cool")
            },
            "",
        ),
        ({}, "--predictions pred_heat,pred_cool"),
        ({}, "--targets target_cool,target_heat"),
    ],
)
def test_columns_as_people_name_and_order_them(run, columns, flags):
    run("calibrate --data all.csv")
    expected = run("evaluate --data test.csv").out
    order = ["target_cool", "feature_b", "pred_heat", "target_heat", "pred_cool"]
    pd.read_csv("all.csv")[order].rename(columns=columns).to_csv("all.csv", index=False)
    pd.read_csv("test.csv")[order[::-1]].rename(columns=columns).to_csv("test.csv", index=False)
    run(f"calibrate --data all.csv {flags}")
    assert run("evaluate --data test.csv").out == expected


def test_targets_and_predictions_without_a_partner(run):
    table = pd.read_csv("all.csv")
    table.drop(columns="pred_cool").to_csv("fewer.csv", index=False)
    assert "no predictions for 'target_cool'" in run("calibrate --data fewer.csv").err
    table.drop(columns="pred_heat").to_csv("other.csv", index=False)
    assert "lacks 'heat' and adds 'cool'" in run("predict --data other.csv", status=1).err
    table.rename(columns={"target_heat": "seen_cool", "target_cool": "seen_wind"}).to_csv("all.csv", index=False)
    assert "cannot pair the predictions" in run("calibrate --data all.csv --targets seen_*", status=1).err


def test_features_are_matched_by_name(run):
    run("calibrate --data all.csv --score local-ellipsoid --store-rows")
    expected = run("predict --data test.csv").out
    table = pd.read_csv("test.csv", dtype=str)
    table[table.columns[::-1]].to_csv("reversed.csv", index=False)
    assert run("predict --data reversed.csv").out == expected
    assert run("predict --data reversed.csv --features feature_*").out == expected
    table.drop(columns="feature_b").to_csv("fewer.csv", index=False)
    assert "no column 'feature_b'" in run("predict --data fewer.csv", status=1).err


def test_one_target_gives_an_interval(run, tmp_path):
    for name, (preds, target, _) in {"fit": FIT, "calibration": CALIBRATION}.items():
        rows = [{"prediction": p, "actual": y} for p, y in zip(preds[:, 0], target[:, 0], strict=True)]
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    run("calibrate --fit fit.jsonl --data calibration.jsonl")
    row = run("predict --data fit.jsonl").rows[0]
    half_width = np.sort(np.abs(CALIBRATION[1] - CALIBRATION[0])[:, 0])[89]
    assert row["upper"]["prediction"] == pytest.approx(FIT[0][0, 0] + half_width)


def test_missing_targets_are_counted_and_left_out_only_when_asked(run):
    table = pd.read_csv("all.csv")
    table.loc[[4, 9, 300], "target_cool"] = None
    table.to_csv("gaps.csv", index=False)
    run("calibrate --data calibration.csv")
    for command in ("evaluate", "calibrate"):
        error = run(f"{command} --data gaps.csv --shard-rows 100", status=1).err
        assert "3 rows lack a true value, first at gaps.csv, line 6" in error
        assert "--drop-missing-targets" in error
    assert run("evaluate --data gaps.csv --drop-missing-targets --json").json["rows"] == 397
    assert "left out: 3 rows" in run("calibrate --fit fit.csv --data gaps.csv --drop-missing-targets").err
    assert ct.load("conformal.safetensors").n_calibration == 397
    assert len(run("predict --data gaps.csv").rows) == 400


def test_unbounded_regions_are_valid_json(run):
    run("calibrate --fit fit.csv --data calibration.csv")
    result = run("predict --data test.csv --alpha 0.001")
    assert "Infinity" not in result.out
    assert (result.rows[0]["upper"], result.rows[0]["empty"]) == ({"heat": None, "cool": None}, False)
    found = run("evaluate --data test.csv --alpha 0.001 --json").json
    assert (found["coverage"], found["size"]["mean"], found["size"]["whole_space"]) == (1, None, 1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--score learned", "does not apply to predictions"),
        ("--rule recall", "--rule recall does not apply to predictions"),
        ("--neighbors 5", "needs --score local-ellipsoid"),
        ("--score ellipsoid --features feature_a", "does not use --features"),
        ("--fit fit.csv --fit-share 0.5", "not both"),
        ("--score local-ellipsoid --features nothing", "no column 'nothing'"),
        ("--hold-out 0.001", "holds out none of the 400 rows"),
        ("--device nonsense", "cannot use --device"),
    ],
)
def test_flags_that_do_not_fit_are_refused(run, flags, cause):
    assert cause in run(f"calibrate --data all.csv {flags}", status=1).err
    assert not Path("conformal.safetensors").exists()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("score", ["local-ellipsoid", "box"])
def test_regions_on_the_gpu_equal_the_cpus(run, score):
    found = {}
    for device in ("cpu", "cuda"):
        run(f"calibrate --data all.csv --score {score} --device {device} --store-rows")
        found[device] = [row["log_volume"] for row in run(f"predict --data test.csv --device {device}").rows]
        found[device].append(run(f"evaluate --data test.csv --json --device {device}").json["coverage"])
    assert found["cuda"] == pytest.approx(found["cpu"])
