"""`update` knows a row again after it was rounded, renamed or saved in another format, and takes new rows as new."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import conformal_torch as ct
from conformal_torch.core import reuse
from conformal_torch.core.near_copies import holds_copies

FILE = Path("conformal.safetensors")


def month(rows, seed, targets=2):
    random = np.random.default_rng(seed)
    preds = 20 + 3 * random.normal(size=(targets, rows))
    columns = {f"pred_{name}": each for name, each in zip("ab", preds, strict=False)}
    columns |= {f"target_{name}": each + random.normal(size=rows) for name, each in zip("ab", preds, strict=False)}
    return pd.DataFrame({"id": np.arange(1, rows + 1), **columns})


@pytest.fixture
def update(run):
    def update(table, flags="", status=0):
        table.to_csv("new.csv", index=False)
        result = run(f"update --data new.csv --json {flags}", status=status)
        return result.err if status else (result.json["labelled"], result.json["repeated"])

    return update


def calibrate(run, table, flags=""):
    table.to_csv("calibration.csv", index=False)
    run(f"calibrate --data calibration.csv --rule online {flags}")


@pytest.mark.parametrize("targets", [1, 2])
def test_rows_that_are_exported_again_count_once_or_are_refused(run, update, targets):
    calibrate(run, used := month(600, 0, targets))
    size, first = FILE.stat().st_size, month(300, 1, targets)
    assert update(first[:200]) == (200, 0)
    for again in first.round(4), first.round(1), first.astype({"id": float}), first.drop(columns="id"):
        assert update(again[:200]) == (0, 200)
    assert update(first[7:8].round(3)) == (0, 1)
    for again in first.drop(columns="id").round(3), first.assign(id=first.id + 1000):
        assert "copies of rows that were counted" in update(again, status=1)
    for decimals in 4, 2:
        assert "fitted or calibrated" in update(used[::4].round(decimals), status=1)
    assert update(first.round(4)[::-1]) == (100, 200)
    assert "already updated" in run("evaluate --data new.csv --check", status=3).err
    assert update(month(300, 2, targets).round(2)) == (300, 0)  # Its ids start again.
    assert update(month(300, 2, targets)) == (0, 300)
    assert update(first.assign(id=first.id + 1000), "--new-rows") == (300, 0)
    assert abs(FILE.stat().st_size - size) < 100


def test_rounded_logits_count_once(run, update, logits):
    run("calibrate --data calibration.csv")
    test, used = (pd.read_csv(f"{name}.csv", keep_default_na=False) for name in ("test", "calibration"))
    assert update(test) == (300, 0) and update(test.round(2)) == (0, 300)
    assert "fitted or calibrated" in update(used.round(2), status=1)


def test_new_rows_that_often_have_the_values_of_earlier_ones_are_new(run, update):
    calibrate(run, month(600, 0, 1).round(1))
    for seed in range(1, 6):
        assert update((month(900, seed, 1) + np.array([1000 * seed, seed, seed])).round(1)) == (900, 0)


@pytest.mark.parametrize("step", [0.5, 1000])
def test_new_rows_whose_ids_start_again_are_new_although_the_model_has_few_outputs(run, update, step):
    def coarse(rows, seed):
        table = month(rows, seed, 1)
        return table.assign(pred_a=(table.pred_a / step).round() * step)

    calibrate(run, coarse(600, 0))
    assert [update(coarse(100, seed)) for seed in range(1, 6)] == [(100, 0)] * 5
    assert update(coarse(100, 2)) == (0, 100)


@pytest.mark.parametrize(("columns", "decimals"), [(slice(None), 0), (slice("pred_a", None), 1)])
def test_coarse_rows_that_recur_by_chance_are_new_and_a_table_that_is_sent_again_is_not(run, update, columns, decimals):
    tables = [month(60, seed, 1).round(decimals).loc[:, columns].drop_duplicates() for seed in range(1, 31)]
    calibrate(run, month(600, 0, 1).round(decimals))
    assert [update(table) for table in tables] == [(len(table), 0) for table in tables]
    assert update(tables[3]) == (0, len(tables[3]))


def test_a_row_whose_label_was_corrected_counts_once(run, update):
    calibrate(run, month(600, 0))
    first = month(200, 1)
    assert update(first) == (200, 0)
    later = month(200, 2).assign(id=first.id + 200)
    assert update(pd.concat([first[:10].assign(target_a=0.5), later])) == (200, 10)
    assert "correct earlier labels" in update(first[:30].assign(target_a=0.5), status=1)
    assert update(first.assign(target_a=first.target_a.mask(first.id < 10, 0.5)).round(3)) == (0, 200)


def test_stores_with_a_steady_forecast_are_new_each_week_or_are_refused(run, update):
    def week(seed):
        forecast = np.linspace(3, 20, 50).round(2)
        sales = np.random.default_rng(seed).poisson(forecast)
        return pd.DataFrame({"id": range(1, 51), "week": seed, "pred_a": forecast, "target_a": sales})

    calibrate(run, pd.concat(map(week, range(100, 112))).drop(columns="id"), "--order random")
    assert update(week(1)) == (50, 0) and update(week(1)) == (0, 50)
    assert "--id-column date,store" in update(week(2), status=1)
    assert update(week(2), "--new-rows") == (50, 0) and update(week(2), "--new-rows") == (0, 50)
    week(3).to_csv("new.csv", index=False)
    run("predict --data new.csv -o answers.csv")
    assert update(week(3), "--answers answers.csv") == (50, 0)
    assert update(week(4), "--id-column week,id") == (50, 0)
    assert [update(week(seed).drop(columns="id")) for seed in range(5, 12)] == [(50, 0)] * 7


def test_a_growing_export_of_coarse_rows_is_refused_once_it_passes_the_memory(run, update):
    calibrate(run, month(600, 0, 1).round(1))
    online, export = ct.load(FILE), month(1400, 1, 1).round(1)
    online.memory, online.table_rows = 500, None
    online.as_calibrated().save(FILE)
    assert [update(export[:rows]) for rows in (300, 500, 1200)] == [(300, 0), (200, 300), (700, 500)]
    assert "too long ago" in update(export, status=1)


def test_a_table_that_has_grown_at_its_top_is_fitted_again(run):
    table = month(900, 0, 1).round()
    table[300:].to_csv("first.csv", index=False)
    table.to_csv("grown.csv", index=False)
    run("calibrate --data first.csv --hold-out 0.2")
    assert "fitting on 360 rows" in run("calibrate --data grown.csv").err


def test_a_few_rows_that_equal_calibration_rows_by_chance_are_not_taken_for_them():
    random = np.random.default_rng(0)
    sample = reuse.sample_of([random.integers(20_000, size=4000)])
    repeats = np.isin(random.integers(20_000, size=(10_000, 100)), sample["digests"]).sum(axis=1)
    assert repeats.max() > 6 and not any(reuse.used_share(each, 100, sample) for each in repeats)
    assert reuse.used_share(len(sample["digests"]), 4000, sample) > 0.7


def test_single_rows_that_all_have_the_first_id_are_new(run, update):
    calibrate(run, month(600, 0, 1))
    assert [update(month(1, seed, 1)) for seed in range(1, 9)] == [(1, 0)] * 8


def test_drawn_rows_are_taken_for_copies_less_than_once_in_10_000_times_also_after_drift():
    random, found = np.random.default_rng(0), 0
    for _ in range(10_000):
        (old, new), cells = random.choice([20, 60, 300], 2), random.choice([10, 50, 300])
        later = random.normal(random.choice([0, 1]), random.choice([0.3, 1]), new)
        found += holds_copies((cells * random.normal(size=old)).round(), (cells * later).round())
    assert found == 0


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_times_are_the_same_ids_in_every_format(run, zone):
    calibrate(run, month(600, 0))
    new = month(100, 1).assign(id=pd.date_range("2024-05-01", periods=100, freq="h", tz=zone))
    new.to_csv("new.csv", index=False)
    new.to_parquet("new.parquet")
    new.to_json("new.jsonl", orient="records", lines=True, date_format="iso")
    assert [row["id"] for row in run("predict --data new.parquet").rows] == list(map(str, new.id))
    run("predict --data new.csv -o answers.csv")
    assert run("update --data new.jsonl --answers answers.csv --json").json["labelled"] == 100
    for flags in "new.csv", "new.parquet", "new.parquet --answers answers.csv":
        assert run(f"update --json --data {flags}").json["repeated"] == 100


def test_held_out_rows_are_found_by_ids_in_another_spelling(run):
    table = month(400, 0).assign(id=pd.date_range("2024-05-01", periods=400, freq="12h"))
    calibrate(run, table, "--hold-out 0.25")
    table.assign(id=table.id.astype(str).str.removesuffix(" 00:00:00")).to_csv("again.csv", index=False)
    assert run("evaluate --data again.csv --json").json["rows"] == 100
