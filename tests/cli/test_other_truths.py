"""The command with labels that are parents, and with truths that a score rules out."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import conformal_torch as ct

NAMES = np.array(["cs.CV", "cs.LG", "math.PR", "hep"])
FILE = Path("conformal.safetensors")


def table(name, rows, seed, single=False):
    random = np.random.default_rng(seed)
    logits = 3 * random.normal(size=(rows, 4))
    noisy = logits + (random.gumbel if single else random.logistic)(size=logits.shape)
    on = noisy == noisy.max(axis=1, keepdims=True) if single else noisy > 0
    frame = pd.DataFrame(logits, columns=[f"logit_{each}" for each in NAMES])
    frame = frame.assign(labels=["; ".join(NAMES[row]) for row in on])
    frame.to_csv(name, index=False)
    return frame


@pytest.fixture
def parents(run):
    Path("parents.json").write_text(json.dumps({"cs.CV": "cs", "cs.LG": "cs", "math.PR": "math"}))
    for seed, name in enumerate(["calibration", "new"]):
        frame = table(f"{name}.csv", 400, seed)
        frame.assign(labels=frame.labels.str.replace(r"\.\w+", "", regex=True)).to_csv(f"{name}_up.csv", index=False)


def test_true_parents_give_what_their_children_give(run, parents):
    found = []
    for form in "", "_up":
        run(f"calibrate --data calibration{form}.csv --parents parents.json --start-over")
        evaluated = run(f"evaluate --data new{form}.csv --json --check").json
        found.append(
            [ct.load(FILE).threshold(), evaluated["coverage"], run(f"update --data new{form}.csv --json").json]
        )
    assert found[0] == found[1] and found[1][2]["labelled"] == 400
    assert "unknown label" in run("calibrate --data calibration_up.csv --start-over", status=1).err


def test_parents_outlast_another_rule_or_are_said_to_be_dropped(run, parents):
    run("calibrate --data calibration.csv --parents parents.json")
    for flags in "", "--parents parents.json --start-over":
        run(f"calibrate --data calibration.csv --rule recall {flags}")
        assert {label for row in run("predict --data new.csv").rows for label in row["labels"]} == {"cs", "math", "hep"}
    assert "--parents is not kept" in run("calibrate --data calibration.csv --rule binary-relevance").err


def test_repeated_flags_add_up_and_a_level_goes_with_its_group(run):
    table("calibration.csv", 400, 0)
    groups = "--label-groups a=cs.CV --label-groups hep --label-alphas a=0.2 --label-alphas hep=0.3"
    run(f"calibrate --data calibration.csv --rule recall {groups}")
    assert ct.load(FILE).label_groups == {"a": ["cs.CV"], "hep": ["hep"]}
    run("calibrate --data calibration.csv --label-groups hep;math.PR")
    assert ct.load(FILE).label_alphas == {"hep": 0.3}
    answer = run("predict --data calibration.csv --keep logit_hep --keep logit_cs.CV").rows[0]
    assert {"logit_hep", "logit_cs.CV"} <= answer.keys()


@pytest.mark.parametrize("cell", ["", "cs.CV; hep"])
def test_rows_without_a_single_class_are_misses_until_they_are_too_many(run, cell):
    table("calibration.csv", 400, 0, single=True)
    run("calibrate --data calibration.csv")
    for seed in range(1, 6):
        frame = table("new.csv", 400, seed, single=True)
        frame.assign(labels=frame.labels.mask(frame.index >= 384, cell)).to_csv("new.csv", index=False)
        result = run("update --data new.csv --json")
        assert "16 rows" in result.err and result.json["thresholds"][0]["after"] < 5
    assert result.json["coverage_in_all"] == pytest.approx(0.9, abs=0.02)
    frame, before = table("new.csv", 400, 6, single=True), FILE.read_bytes()
    frame.assign(labels=frame.labels.mask(frame.index % 8 == 0, cell)).to_csv("new.csv", index=False)
    assert "no threshold reaches alpha 0.1" in run("update --data new.csv", status=1).err
    assert FILE.read_bytes() == before
    if not cell:
        assert run("update --data new.csv --json --empty-labels unknown --drop-missing-targets").json["labelled"] == 350


def test_a_queue_names_the_likely_classes_of_a_row_whose_set_is_empty(run):
    table("calibration.csv", 400, 0, single=True)
    run("calibrate --data calibration.csv --alpha 0.3")
    Path("new.csv").write_text(",".join(f"logit_{each}" for each in NAMES) + "\n0.1,0.2,0,-5\n9,0,0,0\n")
    assert run("predict --data new.csv").rows[0]["sets"] == []
    queue = run("predict --data new.csv --queue --format jsonl").rows
    assert [row["check"] for row in queue] == [["cs.LG", "cs.CV", "math.PR"], []]


def test_a_report_on_a_rule_that_accepts_nothing_says_what_is_within_reach(run):
    table("calibration.csv", 400, 0), table("new.csv", 200, 1)
    run("calibrate --data calibration.csv --rule selective --alpha 0.02")
    run("evaluate --data new.csv --report report.html")
    page = Path("report.html").read_text()
    assert f"alpha={ct.load(FILE).reachable_alpha():g} is within reach" in page and "Misses" not in page
