"""The command splits a table by time or by key, and never splits dependent rows at random unasked."""

import numpy as np
import pandas as pd
import pytest

import conformal_torch as ct

ERRORS = np.random.default_rng(0).normal(size=400).cumsum()


@pytest.fixture
def series(run):
    table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=400), "pred_a": 0.0, "target_a": ERRORS})
    table.to_csv("series.csv", index=False)
    return table


def half_width(errors):
    return np.sort(abs(errors))[int(np.ceil((len(errors) + 1) * 0.9)) - 1]


def test_dependent_rows_need_an_order(run, series):
    error = run("calibrate --data series.csv", status=1).err
    assert "--order time" in error and "--order random" in error
    run("calibrate --data series.csv --order random")
    series.sample(frac=1, random_state=0).to_csv("shuffled.csv", index=False)
    run("calibrate --data shuffled.csv --start-over")


@pytest.mark.parametrize("by_column", [False, True])
def test_the_first_rows_fit_the_next_calibrate_and_the_last_are_held_out(run, series, by_column):
    (series.sample(frac=1, random_state=0) if by_column else series).to_csv("t.csv", index=False)
    run(f"calibrate --data t.csv --hold-out 0.2 --gap 10 {'--time-column day' if by_column else '--order time'}")
    reach = half_width(ERRORS[162:314])
    assert run("predict --data t.csv").rows[0]["upper"]["a"] == pytest.approx(reach)
    found = run("evaluate --data t.csv --json").json
    assert (found["rows"], found["coverage"]) == (76, pytest.approx((abs(ERRORS[324:]) <= reach).mean()))


def test_related_rows_stay_together(run):
    patients = np.arange(400) // 10
    pd.DataFrame({"patient": patients, "pred_a": 0.0, "target_a": ERRORS[patients]}).to_csv("t.csv", index=False)
    run("calibrate --data t.csv --split-by patient --hold-out 0.25")
    _, rows_of_each = ct.load("conformal.safetensors")._calibration[None].unique(return_counts=True)
    assert rows_of_each.tolist() == [10] * 15
    assert run("evaluate --data t.csv --json").json["rows"] == 100


def test_groups_that_stand_together_are_not_taken_for_dependence(run):
    errors = np.random.default_rng(0).normal(size=400) * np.repeat([1, 30], 200)
    pd.DataFrame({"site": np.repeat(["a", "b"], 200), "pred_a": 0.0, "target_a": errors}).to_csv("t.csv", index=False)
    run("calibrate --data t.csv --group-column site")


@pytest.mark.parametrize(
    ("flags", "cause"), [("--gap 5", "give --order time"), ("--time-column day --order random", "does not go with")]
)
def test_flags_that_contradict_are_refused(run, series, flags, cause):
    assert cause in run(f"calibrate --data series.csv {flags}", status=1).err


@pytest.mark.parametrize(
    "flags", ["--time-column day --gap 10", "--order time --gap 10", "--order random", "--split-by week"]
)
def test_calibrating_again_splits_a_grown_table_as_before(run, series, flags):
    series = series.assign(week=series.index // 7, day=series.day.dt.strftime("%d%m%Y"))
    flags += " --date-format %d%m%Y" * ("day" in flags)
    for rows, name in (300, "first.csv"), (400, "grown.csv"):
        (series[:rows].sample(frac=1, random_state=0) if "day" in flags else series[:rows]).to_csv(name, index=False)
    run(f"calibrate --data grown.csv --hold-out 0.2 {flags} --calibration expected.safetensors")
    run(f"calibrate --data first.csv --hold-out 0.2 {flags}")
    assert flags.split(" --")[0] in run("calibrate --data grown.csv").err
    found, expected = (
        run(f"evaluate --data grown.csv --json --calibration {name}.safetensors").json
        for name in ("conformal", "expected")
    )
    assert all(found[field] == expected[field] for field in ("rows", "calibration_rows", "coverage"))
    assert found["rows"] < 100


def test_flags_replace_the_earlier_split_and_its_column_is_needed_only_to_split(run, series):
    run("calibrate --data series.csv --time-column day --gap 10 --hold-out 0.2")
    new = pd.DataFrame({"pred_a": 1.0, "target_a": np.random.default_rng(1).normal(size=200)})
    new.to_csv("new.csv", index=False)
    assert "on 200 rows" in run("calibrate --data new.csv").err
    assert "split by 'day', which new.csv lacks" in run("calibrate --data new.csv --hold-out 0.2", status=1).err
    assert "held out 40 of the 200" in run("calibrate --data new.csv --hold-out 0.2 --order random").err
    assert "on 200 rows" in run("calibrate --data new.csv --hold-out 0").err
