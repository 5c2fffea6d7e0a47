"""What `calibrate` chooses when no flag names a score."""

import numpy as np
import pandas as pd
import pytest

import conformal_torch as ct


def stored():
    return ct.load("conformal.safetensors")


def write_errors(rows, **more):
    errors = np.random.default_rng(0).normal(size=rows)
    pd.DataFrame({"pred_a": 0.0, "target_a": errors, **more}).to_csv("t.csv", index=False)


def test_enough_rows_get_the_automatic_score(run):
    write_errors(200, feature_size=[None, *range(199)], feature_colour="red")
    assert "AutoScore chose" in run("calibrate --data t.csv").err
    assert (type(stored().score), stored().n_calibration) == (ct.AutoScore, 100)
    assert len(run("predict --data t.csv").rows) == 200


@pytest.mark.parametrize(
    ("rows", "flags"), [(150, ""), (220, "--density"), (220, "--alpha 0.01"), (220, "--group-column site")]
)
def test_too_few_rows_or_another_scores_flag_get_the_plain_one(run, rows, flags):
    write_errors(rows, site=np.where(np.arange(rows) % 5, "north", "south"))
    run(f"calibrate --data t.csv {flags}")
    assert type(stored().score) is ct.EllipsoidScore


def test_one_label_a_row_gets_the_single_label_score(run):
    logits = np.random.default_rng(0).normal(size=(80, 3)) * 3
    table = pd.DataFrame(logits, columns=["logit_a", "logit_b", "logit_c"])
    table.assign(label=np.array(list("abc"))[logits.argmax(axis=1)]).to_csv("t.csv", index=False)
    assert "the true labels show one label a row" in run("calibrate --data t.csv").err
    assert (type(stored().score), stored().n_calibration) == (ct.SingleLabelScore, 80)


def test_lower_and_upper_columns_get_quantile_boxes(run):
    truth = np.random.default_rng(0).normal(size=99)
    pd.DataFrame({"lower_a": -1.0, "upper_a": 1.0, "target_a": truth}).to_csv("t.csv", index=False)
    run("calibrate --data t.csv --score quantile")
    assert run("predict --data t.csv").rows[0]["upper"]["a"] == pytest.approx(np.sort(abs(truth))[89])
